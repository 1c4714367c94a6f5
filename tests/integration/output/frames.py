"""Handwritten stream frames that several test modules in this package use."""

from proxy.mock_provider import RawResponse
from tests.support.frames import build_chat_chunk, build_event_frame
from tests.support.harness import CHAT_REQUEST

CHAT_PATH = "/v1/chat/completions"
RESPONSES_PATH = "/v1/responses"
MESSAGES_PATH = "/v1/messages"

# This body has both `messages` and `input`, so all three APIs accept it.
STREAM_REQUEST = CHAT_REQUEST | {"stream": True, "input": "Hello"}

# These chunks contain the first two words of `RESPONSE_TEXT`, so the mock provider can continue them.
FIRST_CHAT_CHUNKS = build_chat_chunk(role="assistant", content="wörd0 ") + build_chat_chunk(content="wörd1 ")
RESPONSE_CREATED = build_event_frame("response.created", response={"id": "resp_0", "status": "in_progress"})


def build_tool_call_delta(arguments):
    """Return the `tool_calls` value of a Chat delta that opens one call to `write`."""
    return [{"index": 0, "id": "x", "type": "function", "function": {"name": "write", "arguments": arguments}}]


def build_message_start(**fields):
    message = {"id": "m", "content": [], "usage": {"input_tokens": 1}} | fields
    return build_event_frame("message_start", message=message)


def build_open_block(index, content_block, *deltas):
    """Return the Messages frames of a content block, without its `content_block_stop`."""
    frames = [build_event_frame("content_block_start", index=index, content_block=content_block)]
    frames += [build_event_frame("content_block_delta", index=index, delta=delta) for delta in deltas]
    return frames


def build_block_stop(index, **fields):
    return build_event_frame("content_block_stop", index=index, **fields)


def build_block(index, content_block, *deltas, **stop_fields):
    """Return the Messages frames of a complete content block."""
    return [*build_open_block(index, content_block, *deltas), build_block_stop(index, **stop_fields)]


def build_message_end(stop_reason, **delta_fields):
    """Return the `message_delta` and `message_stop` frames that end a Messages stream."""
    message_delta = build_event_frame("message_delta", delta={"stop_reason": stop_reason} | delta_fields)
    return [message_delta, build_event_frame("message_stop")]


def join_chat_text(chunks):
    """Return the text of the first choice in parsed Chat `chunks`."""
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


async def relay_streams(harness, path, *frames_by_attempt):
    """Start the proxy, send one streaming request, and return the response body.

    Each argument in `frames_by_attempt` is the upstream response to one attempt. Later attempts get `RESPONSE_TEXT`.
    """
    harness.set_scenario(faults=[RawResponse(frames) for frames in frames_by_attempt])
    await harness.start_proxy()
    response = await harness.post(STREAM_REQUEST, path)
    return response.data
