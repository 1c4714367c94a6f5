"""The proxy reads a stream in any valid framing and encoding, and relays a healthy stream unchanged."""

import gzip
import random
import zlib
from itertools import pairwise

import pytest

from proxy.mock_provider import ModelOutput, RawResponse, StreamFault
from tests.integration.output.frames import CHAT_PATH, FIRST_CHAT_CHUNKS, STREAM_REQUEST, relay_streams
from tests.support.frames import DONE_FRAME, build_chat_chunk
from tests.support.harness import CHAT_REQUEST, RESPONSE_TEXT, TOOL_CALL
from tests.support.proxy_output import fetch_trace
from tests.support.sdk_clients import SDK_CLIENTS

STOP_CHUNK = build_chat_chunk("stop")
UNUSUAL_COMPLETE_STREAMS = {
    "no_done": [FIRST_CHAT_CHUNKS, STOP_CHUNK],
    "stall_after_finish_reason": [FIRST_CHAT_CHUNKS, STOP_CHUNK, 9999.0],
    "stall_after_done": [FIRST_CHAT_CHUNKS, build_chat_chunk("stop", content="end."), DONE_FRAME, 9999.0],
    "unterminated_done": [FIRST_CHAT_CHUNKS, STOP_CHUNK, DONE_FRAME.strip()],
    "unknown_events": [
        FIRST_CHAT_CHUNKS,
        b'event: unknown\nid: 7\ndata: {"new": [1]}\n\n',
        b"data: [1]\n\n",
        build_chat_chunk("content_filter"),
        DONE_FRAME,
    ],
    "byte_order_mark_and_retry_field": [
        b"\xef\xbb\xbf" + FIRST_CHAT_CHUNKS,
        b"retry: 5\n\n",
        build_chat_chunk("stop", content=r"\ud83d"),
        DONE_FRAME,
    ],
}


def build_encoded_stream(body, content_encoding):
    return RawResponse([body], headers={"content-type": "text/event-stream", "content-encoding": content_encoding})


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("seed", range(2))
async def test_healthy_stream_is_unchanged_for_any_framing_and_chunking(harness, api, newline, seed):
    random_generator = random.Random(seed)

    def split_frame(frame):
        """Add a comment, spread the data over two lines, and split the bytes at three random offsets."""
        frame = b": ping\n\n" + frame.replace(b',"', b',\ndata: "', 1)
        frame = frame.replace(b"\n", newline)
        offsets = sorted(random_generator.sample(range(1, len(frame)), 3))
        return [frame[start:end] for start, end in pairwise([0, *offsets, len(frame)])]

    output = ModelOutput("Line\u2028one 好 😀.", (TOOL_CALL,), "Hm.")
    scenario = harness.set_scenario(output, split_frame=split_frame)
    await harness.start_proxy()
    client_class = SDK_CLIENTS[api]
    body = {"model": "primary", client_class.history_key: CHAT_REQUEST["messages"], "stream": True}
    response = await harness.post(body, client_class.path)
    [request] = scenario.requests
    assert response.data == request.response_body


@pytest.mark.parametrize("name", UNUSUAL_COMPLETE_STREAMS)
async def test_unusual_complete_stream_passes_through_unchanged(harness, name):
    frames = UNUSUAL_COMPLETE_STREAMS[name]
    body = await relay_streams(harness, CHAT_PATH, frames)
    assert body == b"".join(frame for frame in frames if isinstance(frame, bytes))
    assert len(harness.provider.requests) == 1


async def test_non_json_frames_are_dropped_and_counted(harness):
    frames = [FIRST_CHAT_CHUNKS, b"data: still here\n\n", b"data:\n\n", STOP_CHUNK, DONE_FRAME]
    harness.set_scenario(faults=[RawResponse(frames)])
    await harness.start_proxy()
    client = harness.create_client(stream=True)
    result = await client.send_request()
    assert result.text == "wörd0 wörd1 "
    trace = await fetch_trace(harness, client)
    assert trace["steps"][0]["call"]["dropped_frames"] == 2


async def test_gzip_stream_is_decoded_and_resumed(harness):
    harness.set_scenario(faults=[build_encoded_stream(gzip.compress(FIRST_CHAT_CHUNKS), "gzip")])
    await harness.start_proxy()
    result = await harness.create_client(stream=True).send_request()
    assert result.text == RESPONSE_TEXT


async def test_deflate_stream_without_zlib_header_is_decoded(harness):
    body = zlib.compress(FIRST_CHAT_CHUNKS + STOP_CHUNK + DONE_FRAME, wbits=-zlib.MAX_WBITS)
    harness.set_scenario(persistent_fault=build_encoded_stream(body, "deflate"))
    await harness.start_proxy()
    result = await harness.create_client(stream=True).send_request()
    assert result.text == "wörd0 wörd1 "


async def test_json_response_to_streaming_request_is_relayed_but_not_spliced(harness):
    body = b'{"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}'
    json_response = RawResponse([body], headers={"content-type": "application/json"})
    harness.set_scenario(faults=[json_response, StreamFault("eof", after_tokens=50), json_response])
    await harness.start_proxy()
    response = await harness.post(STREAM_REQUEST)
    assert response.data == body
    result = await harness.create_client(stream=True).send_request()
    assert result.text == RESPONSE_TEXT
