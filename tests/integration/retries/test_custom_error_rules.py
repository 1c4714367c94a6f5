"""Test that a running proxy recovers according to the category that an `[[errors]]` table assigns."""

from proxy.mock_provider import HttpError, StreamFault
from tests.support.harness import RESPONSE_TEXT, expect_sdk_error, streaming_only


async def test_error_matching_custom_rule_is_recovered_as_its_category(harness, start_proxy):
    scenario = harness.set_scenario(faults=[HttpError(400, "The cluster is warming up.")])
    client = await start_proxy(errors=[{"status": 400, "contains": "Cluster is warming up", "category": "overloaded"}])
    result = await client.send_request()
    assert result.text == RESPONSE_TEXT
    assert client.get_recovery_header("causes") == "overloaded"
    assert len(scenario.requests) == 2


async def test_custom_rule_takes_precedence_over_built_in_rules(harness, start_proxy):
    scenario = harness.set_scenario(persistent_fault=HttpError(429, "You exceeded your current quota."))
    client = await start_proxy(errors=[{"contains": "your current quota", "category": "quota"}])
    error = await expect_sdk_error(client.send_request())
    assert error.status_code == 429
    assert len(scenario.requests) == 1


@streaming_only
async def test_custom_rule_matches_error_event_in_stream(harness, start_proxy):
    harness.set_scenario(
        faults=[StreamFault("error", after_tokens=5, error=HttpError(400, "Invalid shard.", "invalid_request_error"))]
    )
    client = await start_proxy(errors=[{"contains": "invalid shard", "category": "server_error"}])
    result = await client.send_request()
    assert result.text == RESPONSE_TEXT
