"""A response with log probabilities is never continued, so that they cover exactly its text."""

import pytest

from proxy.mock_provider import StreamFault
from tests.support.harness import RESPONSE_TEXT, buffered_only, expect_sdk_error, streaming_only

pytestmark = pytest.mark.parametrize(
    ("api", "logprobs_fields"),
    [
        ("chat", {"logprobs": True}),
        ("responses", {"include": ["message.output_text.logprobs"]}),
        ("responses", {"top_logprobs": 2}),
    ],
)


async def test_truncated_response_is_not_continued(harness, start_proxy, logprobs_fields):
    scenario = harness.set_scenario(faults=[StreamFault("length", after_tokens=50)])
    client = await start_proxy(output={"escalation_factor": 1})
    result = await client.send_request(limit=500, **logprobs_fields)
    assert not result.is_complete
    assert len(scenario.requests) == 1
    assert client.get_recovery_header("stop") == "not_spliceable"


@streaming_only
async def test_interrupted_stream_is_not_resumed(harness, start_proxy, logprobs_fields):
    scenario = harness.set_scenario(faults=[StreamFault("reset", after_tokens=50)])
    client = await start_proxy()
    await expect_sdk_error(client.send_request(**logprobs_fields))
    assert len(scenario.requests) == 1
    assert client.get_recovery_header("stop") == "not_spliceable"


@buffered_only
async def test_truncated_response_is_regenerated_with_higher_limit(harness, start_proxy, logprobs_fields):
    harness.set_scenario(faults=[StreamFault("length", after_tokens=50)])
    client = await start_proxy()
    result = await client.send_request(limit=500, **logprobs_fields)
    assert result.text == RESPONSE_TEXT
    assert client.get_recovery_header("actions") == "escalate"
