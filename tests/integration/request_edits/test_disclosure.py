"""These tests check that the headers, the trace and the log name each edit of a request."""

import pytest

from proxy.mock_provider import HttpError
from tests.support.harness import buffered_chat_only, each_api_once
from tests.support.rejections import LONG_TOOL_NAME, REJECTION_CASES

TOOL_NAME_CASE = next(case for case in REJECTION_CASES if case.repair_name == "tool_names")


@each_api_once
async def test_dropped_parameter_is_named_after_rejection_and_from_cache(harness, start_proxy, log_events):
    scenario = harness.set_scenario(unsupported_parameters=("temperature",))
    client = await start_proxy()
    for _ in range(2):
        await client.send_request(temperature=0)
        trace = await harness.get_json(f"/recovery/requests/{client.get_recovery_header('id')}")
        assert client.headers["x-recovery-edits"] == "dropped:temperature"
        assert trace["edits"] == ["dropped:temperature"]
    logged_edits = [event["edits"] for event in log_events if event["event"] == "request_finished"]
    assert logged_edits == [("dropped:temperature",)] * 2
    assert len(scenario.requests) == 3


@buffered_chat_only
@pytest.mark.parametrize(
    ("model_settings", "expected_edits"),
    [
        ({}, "renamed:max_tokens>max_completion_tokens"),
        ({"max_output_tokens": 500}, "renamed:max_tokens>max_completion_tokens,changed:max_completion_tokens"),
    ],
)
async def test_renamed_and_lowered_output_limit_is_named(harness, start_proxy, model_settings, expected_edits):
    harness.set_scenario(unsupported_parameters=("max_tokens",))
    client = await start_proxy(models={"primary": model_settings})
    await client.send_request(limit=1000)
    assert client.get_recovery_header("edits") == expected_edits


@buffered_chat_only
async def test_configured_overrides_are_named(start_proxy):
    client = await start_proxy(models={"primary": {"drop": ["seed", "top_k"], "set": {"top_p": 1, "min_p": 0}}})
    await client.send_request(seed=7, top_p=0.5)
    assert client.get_recovery_header("edits") == "dropped:seed,changed:top_p,added:min_p"


@buffered_chat_only
async def test_repair_and_changed_tool_are_named_after_rejection_and_from_cache(harness, start_proxy):
    harness.set_scenario(persistent_fault=TOOL_NAME_CASE.validate_request)
    client = await start_proxy()
    for _ in range(2):
        await client.send_request(tools=[client.build_tool("read"), client.build_tool(LONG_TOOL_NAME)])
        repair_edit, field_edit, tool_edit = client.get_recovery_header("edits").split(",")
        assert repair_edit.startswith("repair:tool_names:")
        assert field_edit == "changed:tools"
        assert tool_edit.startswith(f"changed:tools.{LONG_TOOL_NAME[:3]}")


@buffered_chat_only
async def test_header_is_bounded_and_has_no_separators_from_tool_names(harness, start_proxy):
    harness.set_scenario(faults=[HttpError(400, "Invalid tool name: it must match the pattern of 64 characters.")])
    client = await start_proxy()
    await client.send_request(tools=[client.build_tool(f"a,b;\r\n{index}{'é' * 200}") for index in range(100)])
    edits = client.get_recovery_header("edits").split(",")
    assert edits[2] == "changed:tools.a_b___0".ljust(96, "_")
    assert edits[24:] == ["more:78"]


@buffered_chat_only
async def test_edits_for_primary_are_not_reported_when_fallback_responds(harness, start_proxy):
    faults = [HttpError(400, "Unsupported parameter: 'seed'"), HttpError(402, "Your balance is too low.")]
    harness.set_scenario(faults=faults)
    client = await start_proxy(model={"fallback": "backup"})
    await client.send_request(seed=7)
    assert client.get_recovery_header("model") == "backup"
    assert client.get_recovery_header("edits") is None


@buffered_chat_only
@pytest.mark.parametrize(
    ("fields", "expected_edits"),
    [
        ({"temperature": 0.5}, None),
        ({"temperature": 1.5, "seed": 7}, "dropped:seed,changed:temperature"),
        ({"top_p": 0.5, "reasoning_effort": "high"}, "dropped:top_p"),
    ],
    ids=["unchanged", "clamped", "omitted_for_thinking"],
)
async def test_parameters_that_translation_omits_or_clamps_are_named(start_proxy, fields, expected_edits):
    client = await start_proxy(upstream={"apis": ["messages"]})
    await client.send_request(**fields)
    assert client.get_recovery_header("edits") == expected_edits
