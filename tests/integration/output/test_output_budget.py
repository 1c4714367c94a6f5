"""These tests check that all further attempts together bill at most 32 times the client's output limit."""

import json

import pytest

from proxy.mock_provider import ModelOutput, StreamFault, ToolCall
from tests.support.harness import buffered_chat_only, each_api_once
from tests.support.rejections import build_tool

CLIENT_LIMIT = 64
OUTPUT_BUDGET = 32 * CLIENT_LIMIT
# The mock provider counts each word as one token. No word repeats, so the text does not look like a loop.
ENDLESS_TEXT = " ".join(f"w{index * 7919 % 100_003}" for index in range(3 * OUTPUT_BUDGET))
ENDLESS_CALL = ToolCall("write", json.dumps({"text": ENDLESS_TEXT}))


def count_extra_output_tokens(scenario):
    return sum(request.output_tokens for request in scenario.requests[1:])


@each_api_once
@pytest.mark.parametrize(
    "output",
    [ModelOutput(ENDLESS_TEXT), ModelOutput("Done.", reasoning=ENDLESS_TEXT), ModelOutput("Writing.", (ENDLESS_CALL,))],
    ids=["text", "reasoning", "tool_call"],
)
async def test_endless_output_is_truncated_within_budget(harness, start_proxy, output):
    scenario = harness.set_scenario(output)
    client = await start_proxy()
    result = await client.send_request(limit=CLIENT_LIMIT, tools=[build_tool(client, "write")])
    assert not result.is_complete
    assert OUTPUT_BUDGET / 2 < count_extra_output_tokens(scenario) <= OUTPUT_BUDGET


@buffered_chat_only
async def test_stop_detail_names_output_budget(harness, start_proxy):
    harness.set_scenario(ModelOutput(tool_calls=(ENDLESS_CALL,)))
    client = await start_proxy()
    await client.send_request(limit=CLIENT_LIMIT, tools=[build_tool(client, "write")])
    assert f"{OUTPUT_BUDGET} extra output tokens" in client.get_recovery_header("stop-detail")


@pytest.mark.parametrize(("api", "stream"), [("chat", True)])
async def test_retry_of_interrupted_escalation_gets_only_remaining_budget(harness, start_proxy):
    faults = [None, StreamFault("reset", after_tokens=OUTPUT_BUDGET // 2)]
    scenario = harness.set_scenario(ModelOutput(tool_calls=(ENDLESS_CALL,)), faults=faults)
    client = await start_proxy()
    await client.send_request(limit=CLIENT_LIMIT, tools=[build_tool(client, "write")])
    assert scenario.requests[1].output_limit == OUTPUT_BUDGET
    assert count_extra_output_tokens(scenario) <= OUTPUT_BUDGET
