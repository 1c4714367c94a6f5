"""These tests check that no edit raises the reasoning effort far above the requested one."""

import pytest

from proxy.mock_provider import HttpError
from tests.support.harness import buffered_chat_only, buffered_only, each_api_once, expect_sdk_error, parametrize_apis
from tests.support.rejections import make_effort_builder


def send_with_effort(client, effort):
    history, fields = make_effort_builder(effort)(client)
    return client.send_request(history, **fields)


def reject_efforts(harness, rejected_efforts, message_template):
    """Set and return a scenario that rejects each of `rejected_efforts`, and accepts a request with no effort."""

    def validate_request(request):
        for effort in rejected_efforts:
            if f'"{effort}"'.encode() in request.raw_body:
                return HttpError(400, message_template.format(effort))
        return None

    return harness.set_scenario(persistent_fault=validate_request)


@each_api_once
async def test_minimal_effort_returns_error_when_only_high_is_supported(harness, start_proxy):
    message = "Unsupported value: 'reasoning_effort' does not support '{}'. Supported values are: 'high'."
    scenario = reject_efforts(harness, ["minimal"], message)
    client = await start_proxy()
    await expect_sdk_error(send_with_effort(client, "minimal"))
    assert len(scenario.requests) == 1


@buffered_chat_only
async def test_successive_rejections_do_not_raise_minimal_effort_above_low(harness, start_proxy):
    scenario = reject_efforts(harness, ["minimal", "low"], "reasoning_effort does not support '{}'.")
    client = await start_proxy()
    await send_with_effort(client, "low")
    assert scenario.requests[-1].body["reasoning_effort"] == "medium"
    scenario.requests.clear()
    await expect_sdk_error(send_with_effort(client, "minimal"))
    assert [request.body["reasoning_effort"] for request in scenario.requests] == ["minimal", "low"]


@buffered_chat_only
async def test_low_effort_is_dropped_when_model_has_no_such_parameter(harness, start_proxy):
    scenario = reject_efforts(harness, ["low"], "Unsupported parameter: 'reasoning_effort'")
    client = await start_proxy()
    await send_with_effort(client, "low")
    assert "reasoning_effort" not in scenario.requests[-1].body


@buffered_only
@parametrize_apis("messages")
@pytest.mark.parametrize("thinking", [{"type": "disabled"}, {"type": "enabled", "budget_tokens": 1024}], ids=str)
async def test_request_for_little_thinking_gets_low_effort_in_adaptive_mode(harness, start_proxy, thinking):
    scenario = harness.set_scenario(faults=[HttpError(400, "thinking.type should be 'adaptive'.")])
    client = await start_proxy()
    await client.send_request(limit=8000, thinking=thinking)
    assert scenario.requests[-1].body["output_config"] == {"effort": "low"}


@buffered_only
@parametrize_apis("messages")
async def test_low_effort_gets_small_budget_when_adaptive_mode_is_rejected(harness, start_proxy):
    scenario = harness.set_scenario(faults=[HttpError(400, "This model doesn't support adaptive thinking.")])
    client = await start_proxy()
    await client.send_request(limit=20_000, thinking={"type": "adaptive"}, output_config={"effort": "low"})
    assert scenario.requests[-1].body["thinking"] == {"type": "enabled", "budget_tokens": 4000}
