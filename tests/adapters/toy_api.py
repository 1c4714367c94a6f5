"""This module defines a minimal upstream-only API that shares no wire format with the built-in adapters.

A request is posted to `/models/MODEL:generate`, or to `/models/MODEL:stream` for a streamed response. A buffered
response is one JSON object with `text`, `done` and `usage`. A stream spreads those fields over several objects, each
in a frame that starts with the payload's length and CRC-32.
"""

import struct
import zlib
from urllib.parse import quote

from proxy.core import jsonio
from proxy.core.errors import UnexpectedShapeError
from proxy.protocol.api import UpstreamApi
from proxy.protocol.canonical.identifiers import ToolNameMap
from proxy.protocol.canonical.request import join_text_parts
from proxy.protocol.canonical.request_encoder import EncodedRequest
from proxy.protocol.canonical.response import TextType
from proxy.protocol.canonical.response_decoder import ResponseDecoder
from proxy.protocol.framing import FrameSplitter
from proxy.protocol.response import EventType, FinishReason, StreamEvent

FRAME_HEADER = struct.Struct(">II")


def encode_frame(data):
    payload = jsonio.dumps(data)
    return FRAME_HEADER.pack(len(payload), zlib.crc32(payload)) + payload


class LengthPrefixedSplitter(FrameSplitter):
    def feed(self, chunk):
        self.pending += chunk
        frames = []
        while len(self.pending) >= FRAME_HEADER.size:
            payload_bytes, _ = FRAME_HEADER.unpack_from(self.pending)
            frame_bytes = FRAME_HEADER.size + payload_bytes
            if len(self.pending) < frame_bytes:
                break
            frames.append(bytes(self.pending[:frame_bytes]))
            del self.pending[:frame_bytes]
        return frames

    def extract_payload(self, frame):
        _, checksum = FRAME_HEADER.unpack_from(frame)
        payload = frame[FRAME_HEADER.size :]
        if zlib.crc32(payload) != checksum:
            raise UnexpectedShapeError("the frame's checksum does not match its payload")
        return payload


class ToyResponseDecoder(ResponseDecoder):
    def decode_body(self, body):
        self.append_text(TextType.TEXT, body.get("text"))

    def decode_event(self, event):
        self.decode_body(event.data)


class ToyApi(UpstreamApi):
    name = "toy"
    key_header = b"api-key"
    required_headers = ((b"toy-version", b"1"),)

    def build_path(self, model, *, is_streaming):
        method = "stream" if is_streaming else "generate"
        return f"/models/{quote(model, safe='')}:{method}"

    def encode_request(self, request, overrides):
        body = {
            "turns": [join_text_parts(turn.parts) for turn in request.turns],
            "config": {"limit": request.output_limit, "temperature": request.temperature},
        }
        return EncodedRequest(body, ToolNameMap({}, max_length=0))

    def has_side_effects(self, metadata):
        return False

    def record_output(self, body, response):
        if body.get("done"):
            response.record_finish(FinishReason.COMPLETE)

    def create_frame_splitter(self):
        return LengthPrefixedSplitter()

    def parse_event(self, raw, payload, response):
        data = jsonio.loads(payload)
        if not data.get("done"):
            return StreamEvent(EventType.TEXT, raw, payload, data["text"])
        self.parse_response(data, response)
        response.has_terminal_event = True
        return StreamEvent(EventType.END, raw, payload)

    def create_response_decoder(self, encoder):
        return ToyResponseDecoder(encoder)
