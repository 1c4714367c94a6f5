"""These tests check streams that pause after their first output, or that spend a long time in a tool call."""

import json

import pytest

from proxy.mock_provider import ModelOutput, RawResponse, StreamFault, ToolCall
from tests.support.frames import DONE_FRAME, build_chat_chunk, parse_events
from tests.support.harness import (
    REMOTE_UPSTREAM,
    RESPONSE_TEXT,
    TOOL_ARGUMENTS,
    TOOL_CALL,
    expect_sdk_error,
    get_loop_time,
    parametrize_apis,
    streaming_only,
)
from tests.support.timing import MARGIN_S, STALL_TIMEOUT_S

REMOTE_SETTINGS = {"upstream": REMOTE_UPSTREAM, "model": {"fallback": "backup"}}

pytestmark = streaming_only


def get_argument_fragments(response_body):
    """Return the nonempty fragments of tool call arguments in a stream of any API."""
    fragments = [get_argument_fragment(event) for event in parse_events(response_body)]
    return [fragment for fragment in fragments if fragment]


def get_argument_fragment(event):
    if event.get("choices"):
        tool_calls = event["choices"][0]["delta"].get("tool_calls", [{}])
        return tool_calls[0].get("function", {}).get("arguments")
    if event.get("type") == "response.function_call_arguments.delta":
        return event["delta"]
    if event.get("type") == "content_block_delta":
        return event["delta"].get("partial_json")
    return None


async def test_stalled_text_is_resumed_once_and_then_falls_back(harness, start_proxy):
    harness.set_scenario(persistent_fault=StreamFault("stall", after_tokens=50))
    client = await start_proxy(**REMOTE_SETTINGS)
    started_at = get_loop_time()
    assert (await client.send_request()).text == RESPONSE_TEXT
    assert harness.requested_models == ["primary", "primary", "backup"]
    assert get_loop_time() - started_at < 2 * (STALL_TIMEOUT_S + 2 * MARGIN_S)  # The primary stalls twice.


@parametrize_apis("chat")
@pytest.mark.parametrize(
    ("pause_chunks", "settings"),
    [
        pytest.param([b": ping\n\n", 5.0] * 20, REMOTE_SETTINGS, id="keepalives"),
        pytest.param([100.0], {}, id="local server"),
        pytest.param([build_chat_chunk(reasoning="Hm."), 100.0], REMOTE_SETTINGS, id="reasoning"),
    ],
)
async def test_expected_pause_is_not_treated_as_stall(harness, start_proxy, pause_chunks, settings):
    first_frame = build_chat_chunk(role="assistant", content="One ")
    last_frame = build_chat_chunk("stop", content="two.")
    harness.set_scenario(persistent_fault=RawResponse([first_frame, *pause_chunks, last_frame, DONE_FRAME]))
    client = await start_proxy(**settings)
    assert (await client.send_request()).text == "One two."
    assert harness.requested_models == ["primary"]


@parametrize_apis("chat")
async def test_pause_before_tool_call_is_not_treated_as_stall(harness, start_proxy):
    tool_call = {"index": 0, "id": "x", "type": "function", "function": {"name": "write", "arguments": "{}"}}
    text_frame = build_chat_chunk(role="assistant", content="I will write it now.")
    tool_call_frame = build_chat_chunk("tool_calls", tool_calls=[tool_call])
    harness.set_scenario(persistent_fault=RawResponse([text_frame, 90.0, tool_call_frame]))
    client = await start_proxy(**REMOTE_SETTINGS)
    result = await client.send_request(tools=[{"type": "function"}])
    assert result.text == "I will write it now."
    assert result.tool_calls == [{}]
    assert harness.fallback_scenario.requests == []


@pytest.mark.parametrize("text", ["", "On it."], ids=["no text", "text"])
@pytest.mark.parametrize(
    "faults",
    [[], [StreamFault("reset", after_tokens=150)], [StreamFault("length", after_tokens=150)]],
    ids=["healthy", "interrupted", "truncated"],
)
async def test_slow_tool_call_is_opened_early_and_arrives_complete(harness, start_proxy, text, faults):
    # Each tool call takes about 40 s. A fault occurs after 30 s.
    discarded_call = ToolCall("write", json.dumps({"draft": RESPONSE_TEXT}))
    discarded_outputs = iter([ModelOutput(text, (discarded_call,))] * len(faults))
    final_output = ModelOutput(text, (TOOL_CALL, TOOL_CALL))
    harness.set_scenario(
        lambda request: next(discarded_outputs, final_output), faults=list(faults), token_interval_s=0.2
    )
    client = await start_proxy()
    result = await client.send_request()
    assert result.text == text
    assert result.tool_calls == [TOOL_ARGUMENTS] * 2
    assert result.is_complete
    assert get_argument_fragments(client.response_body)[:6] == ["{", " ", " ", " ", " ", " "]
    assert b"draft" not in client.response_body


@pytest.mark.parametrize(
    "retry_output",
    [
        pytest.param(ModelOutput(tool_calls=(TOOL_CALL,)), id="truncated again"),
        pytest.param(ModelOutput(tool_calls=(ToolCall("read", "{}"),)), id="other tool"),
        pytest.param(ModelOutput("No."), id="no tool call"),
    ],
)
async def test_preopened_tool_call_that_cannot_be_completed_ends_in_error(harness, start_proxy, retry_output):
    first_outputs = iter([ModelOutput(tool_calls=(TOOL_CALL,))])
    harness.set_scenario(
        lambda request: next(first_outputs, retry_output),
        persistent_fault=StreamFault("length", after_tokens=150),
        token_interval_s=0.2,
    )
    client = await start_proxy()
    await expect_sdk_error(client.send_request())
    assert set(get_argument_fragments(client.response_body)) == {"{", " "}
