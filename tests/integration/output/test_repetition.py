"""Output that repeats itself until the output limit is a failure, and a higher limit does not help."""

import json

import pytest

from proxy.mock_provider import ModelOutput, ToolCall
from tests.integration.output.outputs import generate_in_sequence
from tests.support.harness import RESPONSE_TEXT, buffered_only

REPETITIVE_TEXT = "I will look at the project first. " + "Let me check the file again. " * 2000


@pytest.mark.parametrize(
    "output",
    [
        pytest.param(ModelOutput(REPETITIVE_TEXT), id="text"),
        pytest.param(ModelOutput("Done.", reasoning=REPETITIVE_TEXT), id="reasoning"),
        pytest.param(
            ModelOutput(tool_calls=(ToolCall("write", json.dumps({"text": REPETITIVE_TEXT})),)), id="arguments"
        ),
    ],
)
async def test_repetitive_output_never_gets_higher_limit(harness, start_proxy, api, stream, output):
    if api == "messages" and not stream and output.tool_calls:
        pytest.skip("a buffered Messages response omits truncated tool arguments")
    scenario = harness.set_scenario(output)
    client = await start_proxy(model={"fallback": "backup"})
    result = await client.send_request(limit=500)
    assert not result.is_complete
    assert client.get_recovery_header("causes").split(",")[0] == "bad_reply"
    assert client.get_recovery_header("stop") == "no_progress"
    # The proxy buffers tool calls, so it can retry them. It cannot retry text that the client has received.
    attempt_count = 1 if stream and not output.tool_calls else 2
    assert len(scenario.requests) == attempt_count
    assert [request.raw_body for request in harness.provider.requests] == client.request_bodies * attempt_count


@buffered_only
async def test_repetitive_output_is_retried_with_original_request(harness, start_proxy):
    scenario = harness.set_scenario(generate_in_sequence(ModelOutput(REPETITIVE_TEXT), ModelOutput(RESPONSE_TEXT)))
    client = await start_proxy()
    result = await client.send_request(limit=500)
    assert result.text == RESPONSE_TEXT
    assert [request.raw_body for request in scenario.requests] == client.request_bodies * 2


async def test_repetitive_output_that_finishes_normally_is_delivered(harness, start_proxy):
    harness.set_scenario(ModelOutput("I will not skip the tests.\n" * 100))
    client = await start_proxy()
    result = await client.send_request()
    assert result.is_complete
    assert client.get_recovery_header("outcome") == "clean"
