"""A continuation reaches the client only if its position is verified."""

import pytest

from proxy.mock_provider import ModelOutput, StreamFault
from tests.integration.output.outputs import generate_in_sequence
from tests.support.harness import (
    RESPONSE_TEXT,
    TOOL_ARGUMENTS,
    TOOL_CALL,
    each_api_once,
    expect_sdk_error,
    streaming_only,
)

NO_ESCALATION = {"escalation_factor": 1}
WORDS = RESPONSE_TEXT.split(" ")
PARTIAL_TEXT = " ".join(WORDS[:50]) + " "
ANCHOR = " ".join(WORDS[44:50])
REMAINDER = " ".join(WORDS[50:])
UNVERIFIED_OUTPUT = ModelOutput(f"Sure, continuing:\n\n{REMAINDER}")


def interrupt_first_response(harness, fault_kind, *continuations):
    outputs = generate_in_sequence(ModelOutput(RESPONSE_TEXT), *continuations)
    return harness.set_scenario(outputs, faults=[StreamFault(fault_kind, after_tokens=50)])


async def test_unverified_continuation_is_requested_again(harness, start_proxy):
    verified_output = ModelOutput(f"Sure, continuing:\n\n{ANCHOR} {REMAINDER}")
    scenario = interrupt_first_response(harness, "length", UNVERIFIED_OUTPUT, verified_output)
    client = await start_proxy(output=NO_ESCALATION)
    result = await client.send_request(limit=500)
    assert result.text == RESPONSE_TEXT
    assert result.is_complete
    assert len(scenario.requests) == 3


@each_api_once
@pytest.mark.parametrize(
    "continuation",
    [UNVERIFIED_OUTPUT, ModelOutput(ANCHOR), ModelOutput(ANCHOR, (TOOL_CALL,)), ModelOutput("", (TOOL_CALL,))],
    ids=["no overlap", "overlap alone", "overlap and tool call", "tool call alone"],
)
async def test_truncated_response_without_usable_continuation_stays_truncated(harness, start_proxy, continuation):
    interrupt_first_response(harness, "length", continuation)
    client = await start_proxy(output=NO_ESCALATION)
    result = await client.send_request(limit=500)
    assert result.text == PARTIAL_TEXT
    assert result.tool_calls == []
    assert not result.is_complete


@streaming_only
async def test_interrupted_stream_without_verified_continuation_ends_in_error(harness, start_proxy):
    interrupt_first_response(harness, "reset", UNVERIFIED_OUTPUT)
    client = await start_proxy()
    error = await expect_sdk_error(client.send_request())
    assert "no verified overlap" in error.message
    assert b"Sure" not in client.response_body


@streaming_only
async def test_regenerated_tool_call_is_used_without_unverified_text(harness, start_proxy):
    apology = "Sorry about that, I will make the same call again. " * 5
    outputs = generate_in_sequence(ModelOutput("I will write it.", (TOOL_CALL,)), ModelOutput(apology, (TOOL_CALL,)))
    harness.set_scenario(outputs, faults=[StreamFault("eof", after_tokens=50)])
    client = await start_proxy()
    result = await client.send_request()
    assert result.texts == ["I will write it."]
    assert result.tool_calls == [TOOL_ARGUMENTS]
    assert b"Sorry" not in client.response_body


@streaming_only
async def test_stream_interrupted_in_first_cells_is_regenerated(harness, start_proxy):
    table = "true, true, true, false\nfalse, true, true, true\n"
    scenario = harness.set_scenario(
        ModelOutput(table), faults=[StreamFault("reset", after_tokens=1)], repeated_tokens=0
    )
    client = await start_proxy()
    result = await client.send_request()
    assert result.text == table
    assert scenario.requests[1].body == scenario.requests[0].body
