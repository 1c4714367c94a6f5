"""These tests check that the client gets a valid response when one recovery strategy cannot be applied."""

import json

import pytest

from proxy.mock_provider import HttpError, RawResponse, StreamFault
from tests.support.frames import DONE_FRAME, build_chat_chunk, parse_events
from tests.support.harness import (
    CHAT_REQUEST,
    OVERLOADED_ERROR,
    RESPONSE_TEXT,
    RESPONSE_WORDS,
    each_api_once,
    streaming_only,
)

FALLBACK = {"fallback": "backup"}


@pytest.mark.parametrize("is_fallback_streamed", [False, True], ids=["buffered fallback", "streamed fallback"])
async def test_buffered_response_is_never_continued_by_stream(harness, is_fallback_streamed):
    split_index = RESPONSE_TEXT.index(RESPONSE_WORDS[100])
    partial_text = RESPONSE_TEXT[:split_index]
    body = {"choices": [{"message": {"role": "assistant", "content": partial_text}, "finish_reason": "length"}]}
    truncated_response = RawResponse([json.dumps(body).encode()], headers={"content-type": "application/json"})
    harness.set_scenario(faults=[truncated_response] * 2, persistent_fault=OVERLOADED_ERROR)
    if is_fallback_streamed:
        last_frame = build_chat_chunk("stop", role="assistant", content=RESPONSE_TEXT[split_index:])
        harness.fallback_scenario.persistent_fault = RawResponse([last_frame, DONE_FRAME])
    await harness.start_proxy(model=FALLBACK, retry={"total_wait_budget_s": 2})

    response = await harness.post(CHAT_REQUEST | {"stream": True, "max_tokens": 100})
    [choice] = json.loads(response.data)["choices"]
    if is_fallback_streamed:
        assert choice["message"]["content"] == partial_text
        assert choice["finish_reason"] == "length"
    else:
        assert choice["message"]["content"] == RESPONSE_TEXT
        assert choice["finish_reason"] == "stop"


async def test_stream_has_role_when_its_only_tool_call_is_omitted(harness):
    function = {"name": "write", "arguments": '{"text": "ha'}
    partial_call = {"index": 0, "id": "x", "type": "function", "function": function}
    frames = [build_chat_chunk(role="assistant", tool_calls=[partial_call]), build_chat_chunk("length"), DONE_FRAME]
    harness.set_scenario(persistent_fault=RawResponse(frames))
    await harness.start_proxy()
    response = await harness.post(CHAT_REQUEST | {"stream": True, "max_tokens": 200})
    [event] = parse_events(response.data)
    assert event["choices"][0] == {"index": 0, "delta": {"role": "assistant"}, "finish_reason": "length"}


@each_api_once
async def test_malformed_history_item_prevents_compaction_but_not_fallback(harness, start_proxy):
    harness.set_scenario(persistent_fault=HttpError(400, "Too many tokens.", "context_length_exceeded"))
    client = await start_proxy(model=FALLBACK)
    malformed_item = {"role": "user", "content": "Go on.", "tool_calls": [], "name": 7}
    history = [*client.build_tool_history(5), malformed_item, client.build_user_message("Well?")]
    assert (await client.send_request(history)).model == "backup"
    assert harness.fallback_scenario.requests[0].body == json.loads(client.request_bodies[0]) | {"model": "backup"}


@streaming_only
async def test_malformed_history_item_does_not_prevent_stream_resumption(harness, start_proxy):
    harness.set_scenario(faults=[StreamFault("eof", after_tokens=50)])
    client = await start_proxy()
    malformed_item = client.build_user_message("Hi.") | {"name": 7}
    result = await client.send_request([malformed_item, client.build_user_message("Well?")])
    assert result.text == RESPONSE_TEXT
