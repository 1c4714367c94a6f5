"""Released settings have their documented effect on a running proxy."""

import pytest

from proxy.mock_provider import ModelOutput, StreamFault
from tests.compatibility.inputs import LONG_HISTORY, LOW_OUTPUT_LIMIT, QUOTA_ERROR, STREAM, start_with_toml
from tests.support.harness import CHAT_REQUEST, OVERLOADED_ERROR, RESPONSE_TEXT, TOOL_CALL
from tests.support.proxy_output import parse_recovery_headers


def list_models_and_keys(provider):
    return [(request.model, request.headers["authorization"]) for request in provider.requests]


async def test_example_fallback_chain_tries_key_then_model_then_provider(harness, monkeypatch):
    monkeypatch.setenv("SECOND_OPENAI_KEY", "sk-second")
    monkeypatch.setenv("GROQ_API_KEY", "sk-groq")
    groq = await harness.add_provider()
    harness.provider.default_scenario.persistent_fault = QUOTA_ERROR
    example_settings = f"""
        [model]
        fallback = [
            {{ api_key_env = "SECOND_OPENAI_KEY" }},
            "gpt-4o-mini",
            {{ model = "llama-3.3-70b-versatile", base_url = "{groq.url}", api_key_env = "GROQ_API_KEY" }},
        ]

        [models."llama*"]
        context_window = 8192
        fallback = []
    """
    await start_with_toml(harness, example_settings)
    headers = {"authorization": "Bearer sk-client"}
    assert (await harness.post(CHAT_REQUEST | {"model": "gpt-4o"}, headers=headers)).status == 200
    assert (await harness.post(CHAT_REQUEST | {"model": "llama3"}, headers=headers)).status == 402
    assert list_models_and_keys(harness.provider) == [
        ("gpt-4o", "Bearer sk-client"),
        ("gpt-4o", "Bearer sk-second"),
        ("gpt-4o-mini", "Bearer sk-client"),
        ("llama3", "Bearer sk-client"),
    ]
    assert list_models_and_keys(groq) == [("llama-3.3-70b-versatile", "Bearer sk-groq")]


@pytest.mark.parametrize(
    ("settings", "body", "expected_fields"),
    [
        ('model.primary = "backup"', {"messages": CHAT_REQUEST["messages"]}, {"model": "backup"}),
        ("models.primary.max_output_tokens = 300", CHAT_REQUEST | {"max_tokens": 9000}, {"max_tokens": 300}),
        ("output.default_max_tokens = 300", CHAT_REQUEST, {"max_completion_tokens": 300}),
        ("output.escalation_factor = 3", CHAT_REQUEST | LOW_OUTPUT_LIMIT, {"max_tokens": 300}),
        ("output.escalated_max_tokens = 300", CHAT_REQUEST | LOW_OUTPUT_LIMIT, {"max_tokens": 300}),
    ],
)
async def test_setting_edits_upstream_request(harness, settings, body, expected_fields):
    await start_with_toml(harness, settings)
    await harness.post(body)
    assert harness.provider.requests[-1].body.items() >= expected_fields.items()


@pytest.mark.parametrize(
    ("style", "expected_role", "expected_flag"),
    [
        ("auto", "user", b""),
        ("user", "user", b""),
        ("prefill", "assistant", b""),
        ("prefix", "assistant", b'"prefix":true'),
        ("partial", "assistant", b'"partial":true'),
        ("continue_final_message", "assistant", b'"continue_final_message":true'),
    ],
)
async def test_continue_with_selects_continuation_format(harness, style, expected_role, expected_flag):
    scenario = harness.set_scenario(faults=[StreamFault("eof", after_tokens=50)], prefill="continued")
    await start_with_toml(harness, f'models.primary.continue_with = "{style}"')
    result = await harness.create_client(stream=True).send_request()
    assert result.text == RESPONSE_TEXT
    _, continuation = scenario.requests
    assert continuation.turns[-1].role == expected_role
    assert expected_flag in continuation.raw_body


@pytest.mark.parametrize(
    ("settings", "expected_delays_ms"),
    [
        ("", [500, 1000, 2000]),
        ("retry.base_delay_ms = 100", [100, 200, 400]),
        ("retry.max_delay_ms = 700", [500, 700, 700]),
    ],
)
async def test_backoff_doubles_up_to_max_delay(harness, settings, expected_delays_ms):
    harness.set_scenario(faults=[OVERLOADED_ERROR] * 3)
    await start_with_toml(harness, f"retry.jitter_ratio = 0\n{settings}")
    response = await harness.post()
    assert response.headers["x-recovery-wait-ms"] == str(sum(expected_delays_ms))


async def test_summary_model_output_replaces_removed_history(harness):
    scenario = harness.set_scenario(context_window=8000)
    harness.set_scenario(ModelOutput("The summary."), model="summarizer")
    await start_with_toml(harness, 'compact.summary_model = "summarizer"')
    await harness.post(CHAT_REQUEST | LONG_HISTORY)
    assert "The summary." in scenario.requests[-1].text


@pytest.mark.parametrize(("hold_tool_calls", "expected_outcome"), [("true", "recovered"), ("false", "passed")])
async def test_interrupted_tool_call_is_recovered_only_with_hold_tool_calls(harness, hold_tool_calls, expected_outcome):
    harness.set_scenario(ModelOutput(tool_calls=(TOOL_CALL,)), faults=[StreamFault("eof", after_tokens=20)])
    await start_with_toml(harness, f"stream.hold_tool_calls = {hold_tool_calls}")
    response = await harness.post(CHAT_REQUEST | STREAM)
    assert parse_recovery_headers(response)["outcome"] == expected_outcome
