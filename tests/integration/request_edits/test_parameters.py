"""These tests cover renaming, dropping and clamping top-level parameters, and caching those edits."""

import asyncio

import pytest

from proxy.mock_provider import HttpError
from tests.support.harness import RESPONSE_TEXT, buffered_only, each_api_once, expect_sdk_error, parametrize_apis


@parametrize_apis("chat")
@pytest.mark.parametrize(
    ("rejected_field", "supported_field"),
    [("max_tokens", "max_completion_tokens"), ("max_completion_tokens", "max_tokens")],
)
async def test_output_limit_field_is_renamed_after_one_rejection(harness, start_proxy, rejected_field, supported_field):
    scenario = harness.set_scenario(unsupported_parameters=(rejected_field,))
    client = await start_proxy()
    for _ in range(2):
        await client.send_request(**{rejected_field: 500})
        assert client.get_recovery_header("actions") == "repair"
    assert [request.body.get(supported_field) for request in scenario.requests] == [None, 500, 500]


@parametrize_apis("chat")
async def test_output_limit_added_by_proxy_is_renamed(harness, start_proxy):
    scenario = harness.set_scenario(unsupported_parameters=("max_completion_tokens",), max_output_tokens=150)
    client = await start_proxy()
    result = await client.send_request()
    assert result.text == RESPONSE_TEXT
    assert scenario.requests[2].body["max_tokens"] == 64_000


@each_api_once
async def test_rejected_tuning_parameters_are_dropped_for_one_hour(harness, start_proxy):
    scenario = harness.set_scenario(unsupported_parameters=("top_k", "seed"))
    client = await start_proxy()
    for delay_s in (0, 0, 3700):
        await asyncio.sleep(delay_s)
        await client.send_request(top_k=3, seed=1, min_p=0.1)
    assert [request.was_accepted for request in scenario.requests] == [False, False, True, True, False, False, True]
    assert scenario.requests[-1].body["min_p"] == 0.1
    await client.send_request(model="backup", top_k=3)
    assert harness.fallback_scenario.requests[0].body["top_k"] == 3


@each_api_once
@pytest.mark.parametrize(("name", "value"), [("tools", []), ("response_format", []), ("n", 1), ("stop", [])])
async def test_non_tuning_parameter_is_never_dropped(harness, start_proxy, name, value):
    scenario = harness.set_scenario(unsupported_parameters=(name,))
    client = await start_proxy()
    await expect_sdk_error(client.send_request(**{name: value}))
    assert len(scenario.requests) == 1


@each_api_once
async def test_conflicting_parameter_is_not_dropped_when_sent_alone(harness, start_proxy):
    scenario = harness.set_scenario(faults=[HttpError(400, "`temperature` and `top_p` cannot both be specified.")])
    client = await start_proxy()
    await client.send_request(temperature=0, top_p=1)
    await client.send_request(temperature=0)
    assert ["temperature" in request.body for request in scenario.requests] == [True, False, True]


@parametrize_apis("chat")
async def test_rejected_effort_does_not_affect_other_efforts(harness, start_proxy):
    message = "Unsupported value: 'reasoning_effort' does not support 'none' with this model."
    scenario = harness.set_scenario(faults=[HttpError(400, message, "unsupported_value")])
    client = await start_proxy()
    for effort in ("none", "high", "none"):
        await client.send_request(reasoning_effort=effort)
    assert [request.body.get("reasoning_effort") for request in scenario.requests] == ["none", "low", "high", "low"]


@each_api_once
async def test_output_limit_is_clamped_to_cached_or_configured_maximum(harness, start_proxy):
    scenario = harness.set_scenario(max_output_tokens=4096)
    client = await start_proxy(models={"backup": {"max_output_tokens": 500}})
    for model, output_limit in (("primary", 9000), ("primary", 8000), ("primary", 300), ("backup", 9000)):
        await client.send_request(model=model, limit=output_limit)
    assert [request.output_limit for request in scenario.requests] == [9000, 4096, 4096, 300]
    assert [request.output_limit for request in harness.fallback_scenario.requests] == [500]


@parametrize_apis("messages")
async def test_clamp_keeps_thinking_budget_below_output_limit(harness, start_proxy):
    scenario = harness.set_scenario(max_output_tokens=4096)
    client = await start_proxy()
    await client.send_request(limit=9000, thinking={"type": "enabled", "budget_tokens": 8000})
    assert scenario.requests[1].body["thinking"] == {"type": "enabled", "budget_tokens": 2048}


async def test_max_recovery_stops_with_first_rejection(harness, start_proxy):
    scenario = harness.set_scenario(unsupported_parameters=("top_k", "seed", "min_p"))
    client = await start_proxy(repair={"max_recovery": 2})
    await expect_sdk_error(client.send_request(top_k=3, seed=1, min_p=0.1))
    assert len(scenario.requests) == 3
    assert client.get_recovery_header("stop") == "max_recovery"
    assert client.response_body == scenario.requests[0].response_body


@parametrize_apis("chat")
@buffered_only
async def test_primary_setting_applies_only_to_requests_without_model(harness, start_proxy):
    await start_proxy(model={"primary": "backup"})
    response = await harness.post({"messages": [{"role": "user", "content": "Hello"}]})
    await harness.post()
    assert response.headers["x-recovery-model"] == "backup"
    assert harness.requested_models == ["backup", "primary"]


async def test_cached_constraint_applies_only_to_same_api(harness):
    scenario = harness.set_scenario(faults=[HttpError(400, "Unsupported parameter: 'reasoning_effort'.")])
    await harness.start_proxy()
    for api in ("responses", "chat"):
        await harness.create_client(api).send_request(reasoning_effort="low")
    assert ["reasoning_effort" in request.body for request in scenario.requests] == [True, False, True]


@each_api_once
async def test_rejected_preflight_edit_is_reverted_and_evicted(harness, start_proxy):
    def require_seed(request):
        return None if "seed" in request.body else HttpError(400, "Something is missing.")

    scenario = harness.set_scenario(unsupported_parameters=("seed",))
    client = await start_proxy()
    await client.send_request(seed=1)
    scenario.unsupported_parameters = ()
    scenario.persistent_fault = require_seed
    for _ in range(2):
        await client.send_request(seed=1, headers={"x-recovery-disable": "retry"})
    assert ["seed" in request.body for request in scenario.requests[2:]] == [False, True, True]


@parametrize_apis("chat")
@buffered_only
@pytest.mark.parametrize(
    ("message", "rejected_fields", "accepted_fields"),
    [
        ("temperature: range: 0..1", {"temperature": 1.5}, {"temperature": 0}),
        ("temperature does not support 0.5 with this model.", {"temperature": 0.5}, {"temperature": 1}),
        (
            "Function tools with reasoning_effort are not supported for this model.",
            {"reasoning_effort": "high", "tools": [{"type": "function"}]},
            {"reasoning_effort": "high"},
        ),
        (
            "top_k is not supported in thinking mode.",
            {"top_k": 3, "thinking": {"type": "enabled"}},
            {"top_k": 3, "thinking": {"type": "disabled"}},
        ),
    ],
)
async def test_cached_constraint_applies_only_to_rejected_value_and_co_parameters(
    harness, start_proxy, message, rejected_fields, accepted_fields
):
    def reject_fields(request):
        return HttpError(400, message) if rejected_fields.items() <= request.body.items() else None

    scenario = harness.set_scenario(persistent_fault=reject_fields)
    client = await start_proxy()
    for fields in (rejected_fields, rejected_fields, accepted_fields):
        await client.send_request(**fields)
    assert [request.was_accepted for request in scenario.requests] == [False, True, True, True]
    assert accepted_fields.items() <= scenario.requests[-1].body.items()


@parametrize_apis("chat")
@buffered_only
async def test_unsupported_parameter_is_dropped_for_any_value_after_one_rejection(harness, start_proxy):
    scenario = harness.set_scenario(unsupported_parameters=("temperature",))
    client = await start_proxy()
    await client.send_request(temperature=0)
    await client.send_request(temperature=0.7, tools=[{"type": "function"}])
    assert [request.was_accepted for request in scenario.requests] == [False, True, True]
