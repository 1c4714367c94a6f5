"""These tests check that a bug in the proxy does not cost the client the provider's response."""

from proxy.core.enums import Action, FailureCategory
from proxy.policy import tables
from proxy.policy.decisions import Strategy
from tests.support.harness import OVERLOADED_ERROR, expect_sdk_error


async def test_strategy_bug_is_logged_and_client_gets_provider_error(harness, start_proxy, log_events, monkeypatch):
    broken_strategy = Strategy(Action.RETRY, lambda context: context.missing_attribute)
    monkeypatch.setitem(tables.STRATEGIES, FailureCategory.OVERLOADED, (broken_strategy,))
    scenario = harness.set_scenario(persistent_fault=OVERLOADED_ERROR)
    client = await start_proxy()
    error = await expect_sdk_error(client.send_request())
    assert error.status_code == 529
    assert client.response_body == scenario.requests[0].response_body
    assert client.get_recovery_header("stop") == "proxy_error"
    [event] = [event for event in log_events if event["event"] == "proxy_error"]
    assert event["error"] == "AttributeError"
    log_events.remove(event)  # Any `proxy_error` event that remains fails the test.
