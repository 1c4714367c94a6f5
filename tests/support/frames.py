"""This module builds and parses SSE frames, for streams that the mock provider does not generate."""

import json

DONE_FRAME = b"data: [DONE]\n\n"


def build_chat_chunk(finish=None, index=0, **delta):
    """Return a Chat Completions frame with one choice, which has `index`, `delta` and the finish reason `finish`."""
    choices = [{"index": index, "delta": delta, "finish_reason": finish}]
    data = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "primary", "choices": choices}
    return b"data: %b\n\n" % json.dumps(data, ensure_ascii=False).encode()


def build_event_frame(event_type, **fields):
    """Return a frame with an `event:` line, as the Responses and Messages APIs send."""
    data = {"type": event_type} | fields
    return b"event: %b\ndata: %b\n\n" % (event_type.encode(), json.dumps(data).encode())


def parse_events(body):
    """Return the JSON object of each `data:` line in the bytes `body`."""
    return [json.loads(line.removeprefix(b"data: ")) for line in body.split(b"\n") if line.startswith(b"data: {")]
