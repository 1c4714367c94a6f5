"""These tests check that a client that compacts its own history can still do so through the proxy."""

import re

import pytest

from proxy.mock_provider import HttpError
from tests.support.harness import RESPONSE_TEXT, each_api_once, expect_sdk_error, parametrize_apis

CONTEXT_WINDOW = 8000
CLAUDE_CODE_HEADERS = {"user-agent": "claude-cli/2.1.358 (external, cli)", "x-claude-code-session-id": "one"}
CODEX_HEADERS = {"originator": "codex_exec"}


@parametrize_apis("messages")
async def test_claude_code_receives_overflow_error_with_message_it_recognizes(harness, start_proxy):
    scenario = harness.set_scenario(context_window=CONTEXT_WINDOW)
    client = await start_proxy(model={"fallback": "backup"})
    error = await expect_sdk_error(client.send_request(client.build_tool_history(10), headers=CLAUDE_CODE_HEADERS))
    assert error.status_code == 400
    assert error.body["error"]["message"].startswith("prompt is too long: Exceeded the context window of 8000")
    assert client.get_recovery_header("stop") == "client_compacts"
    assert len(scenario.requests) == 1


@parametrize_apis("messages")
async def test_overflow_error_with_recognized_message_is_forwarded_unchanged(harness, start_proxy):
    scenario = harness.set_scenario(persistent_fault=HttpError(400, "prompt is too long: 9000 tokens > 8000 maximum"))
    client = await start_proxy()
    await expect_sdk_error(client.send_request(client.build_tool_history(10), headers=CLAUDE_CODE_HEADERS))
    assert client.response_body == scenario.requests[0].response_body


@parametrize_apis("messages")
async def test_configured_window_returns_overflow_error_without_upstream_request(harness, start_proxy):
    client = await start_proxy(models={"primary": {"context_window": CONTEXT_WINDOW}})
    error = await expect_sdk_error(client.send_request(client.build_tool_history(20), headers=CLAUDE_CODE_HEADERS))
    assert "prompt is too long" in error.message
    assert harness.provider.requests == []


@parametrize_apis("messages")
async def test_proxy_compacts_only_when_same_conversation_overflows_twice(harness, start_proxy):
    harness.set_scenario(context_window=CONTEXT_WINDOW)
    client = await start_proxy()
    history = client.build_tool_history(12)
    replaced_history = [client.build_user_message("A summary."), *history[1:]]
    other_session_headers = CLAUDE_CODE_HEADERS | {"x-claude-code-session-id": "two"}
    await expect_sdk_error(client.send_request(history, headers=CLAUDE_CODE_HEADERS))
    await expect_sdk_error(client.send_request(replaced_history, headers=CLAUDE_CODE_HEADERS))
    await expect_sdk_error(client.send_request(history, headers=other_session_headers))
    result = await client.send_request(history, headers=CLAUDE_CODE_HEADERS)
    assert result.text == RESPONSE_TEXT


@parametrize_apis("messages")
async def test_client_summary_request_ignores_cached_plan_and_fills_window(harness, start_proxy):
    scenario = harness.set_scenario(context_window=50_000)
    client = await start_proxy()
    history = client.build_tool_history(60)
    await client.send_request(history)
    scenario.requests.clear()
    history += [client.build_assistant_message("Done."), client.build_user_message("Sum up.")]
    await client.send_request(history, headers=CLAUDE_CODE_HEADERS | {"x-claude-code-request-class": "compaction"})
    assert scenario.requests[0].raw_body == client.request_bodies[-1]
    assert scenario.requests[-1].input_tokens >= 0.85 * 50_000


@pytest.mark.parametrize(
    ("headers", "compact_settings", "reports_original_size"),
    [(CODEX_HEADERS, {}, True), (CODEX_HEADERS, {"report_original_size": False}, False), ({}, {}, False)],
    ids=["codex", "codex_setting_off", "unknown_client"],
)
async def test_usage_reports_original_size_to_client_that_compacts_on_usage(
    harness, start_proxy, headers, compact_settings, reports_original_size
):
    scenario = harness.set_scenario(context_window=CONTEXT_WINDOW)
    client = await start_proxy(compact=compact_settings)
    for step_count in (12, 13):
        result = await client.send_request(client.build_tool_history(step_count), headers=headers)
        assert result.text == RESPONSE_TEXT
        assert result.output_tokens == 200
        billed_tokens = scenario.requests[-1].input_tokens
        if reports_original_size:
            original_tokens = scenario.requests[0].input_tokens * step_count / 12
            assert result.input_tokens == pytest.approx(original_tokens, rel=0.2)
            assert client.get_recovery_header("compacted").endswith(f"->{billed_tokens}")
        else:
            assert result.input_tokens == billed_tokens


async def test_usage_reports_added_tokens_as_cached(harness, start_proxy):
    scenario = harness.set_scenario(context_window=CONTEXT_WINDOW)
    client = await start_proxy()
    result = await client.send_request(client.build_tool_history(12), headers=CODEX_HEADERS)
    added_tokens = result.input_tokens - scenario.requests[-1].input_tokens
    cached_counts = re.findall(rb'"(?:cached_tokens|cache_read_input_tokens)":(\d+)', client.response_body)
    assert added_tokens > 0
    assert int(cached_counts[-1]) == added_tokens


@each_api_once
async def test_opencode_summary_is_kept_by_compaction(harness, start_proxy):
    scenario = harness.set_scenario(context_window=CONTEXT_WINDOW)
    client = await start_proxy()
    summary = "The task is to port the billing module. " * 20
    history = [
        client.build_user_message("What did we do so far?"),
        client.build_assistant_message(summary),
        client.build_user_message("Continue."),
        *client.build_tool_history(60)[1:],
    ]
    await client.send_request(history)
    assert client.get_recovery_header("actions") == "compact"
    assert summary in scenario.requests[-1].text


@parametrize_apis("messages")
@pytest.mark.parametrize(
    "message",
    [
        "Invalid request: Your request exceeded model token limit: 40000 (requested: 42659)",
        "input length and `max_tokens` exceed context limit: 39900 + 1024 > 40000",
    ],
)
async def test_claude_code_receives_overflow_error_when_count_includes_output_limit(harness, start_proxy, message):
    scenario = harness.set_scenario(persistent_fault=HttpError(400, message))
    client = await start_proxy()
    history = client.build_tool_history(10)
    error = await expect_sdk_error(client.send_request(history, limit=1024, headers=CLAUDE_CODE_HEADERS))
    assert error.body["error"]["message"].startswith("prompt is too long")
    assert client.get_recovery_header("stop") == "client_compacts"
    assert len(scenario.requests) == 1


@parametrize_apis("messages")
async def test_proxy_compacts_for_claude_code_when_request_exceeds_token_rate(harness, start_proxy):
    message = "Request too large for model on tokens per min (TPM): Limit 8000, Requested 13000."
    harness.set_scenario(faults=[HttpError(413, message)])
    client = await start_proxy()
    await client.send_request(client.build_tool_history(10), limit=1024, headers=CLAUDE_CODE_HEADERS)
    assert client.get_recovery_header("actions") == "compact"
