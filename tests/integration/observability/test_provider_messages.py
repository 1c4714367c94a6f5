"""`log.provider_messages` adds the error messages of providers to logs and traces, with private data redacted."""

import json

import pytest

from proxy.mock_provider import HttpError, RawResponse, StreamFault
from tests.support.harness import (
    CHAT_REQUEST,
    RESPONSE_TEXT,
    each_api_once,
    expect_sdk_error,
    streaming_only,
)
from tests.support.proxy_output import fetch_trace, filter_events

API_KEY = "Zq81mXw0Tn4LbV7c2RkYd9Hs"
LOG_SETTINGS = {"provider_messages": True}


async def fetch_trace_messages(harness, response):
    trace = await fetch_trace(harness, response)
    return [step["call"]["message"] for step in trace["steps"]]


async def record_error_message(harness, request_body, message):
    """Make the provider reject `request_body` with `message`, and return the message as the trace records it."""
    error_body = json.dumps({"error": {"message": message}}).encode()
    scenario = harness.set_scenario(
        persistent_fault=RawResponse([error_body], 400, {"content-type": "application/json"})
    )
    await harness.start_proxy(log=LOG_SETTINGS)
    response = await harness.post(request_body)
    # Redaction applies only to telemetry.
    assert [request.raw_body for request in scenario.requests] == [request_body]
    assert response.data == error_body
    return (await fetch_trace_messages(harness, response))[0]


def encode_json_like_go(value):
    return json.dumps(value).replace("<", "\\u003c").replace(">", "\\u003e")


def encode_json_like_php(value):
    return json.dumps(value).replace("/", "\\/")


def encode_json_twice(value):
    return json.dumps(json.dumps(value))


@each_api_once
async def test_primary_and_fallback_messages_are_recorded_without_keys(harness, start_proxy, log_events, monkeypatch):
    monkeypatch.setenv("FALLBACK_KEY", API_KEY)
    client = await start_proxy(log=LOG_SETTINGS, model={"fallback": {"model": "backup", "api_key_env": "FALLBACK_KEY"}})
    primary_message = f"Pay up, {client.sdk.api_key}."
    harness.set_scenario(persistent_fault=HttpError(402, primary_message))
    harness.set_scenario(model="backup", persistent_fault=HttpError(403, f"The key {API_KEY} may not use 'backup'."))
    error = await expect_sdk_error(client.send_request())
    assert primary_message in str(error)
    expected_messages = ["Pay up, [key].", "The key [key] may not use 'backup'."]
    assert await fetch_trace_messages(harness, client) == expected_messages
    assert [event["provider_message"] for event in filter_events(log_events, "recovery_step")] == expected_messages


@streaming_only
async def test_message_of_stream_error_event_is_recorded(harness, start_proxy):
    harness.set_scenario(faults=[StreamFault("error", after_tokens=5, error=HttpError(500, "Worker 7 crashed."))])
    client = await start_proxy(log=LOG_SETTINGS)
    result = await client.send_request()
    assert result.text == RESPONSE_TEXT
    assert await fetch_trace_messages(harness, client) == ["Worker 7 crashed.", None]


@pytest.mark.parametrize("encode_request", [json.dumps, encode_json_like_go, encode_json_like_php])
@pytest.mark.parametrize("quote_prompt", [str, repr, json.dumps, encode_json_like_go, encode_json_twice])
async def test_quoted_prompt_is_redacted_for_any_escaping(harness, encode_request, quote_prompt):
    prompt = '<b>Zoë</b> owes\n\t"Zed\'s" 🙂\nprint("Z\\n")\n' * 4
    body = encode_request(CHAT_REQUEST | {"messages": [{"role": "user", "content": prompt}]}).encode()
    message = await record_error_message(
        harness, body, f"Flux is low in this input, which reads: {quote_prompt(prompt)}"
    )
    assert message.startswith("Flux is low")
    assert "Z" not in message


async def test_lone_surrogate_and_control_characters_are_replaced(harness):
    message = await record_error_message(harness, json.dumps(CHAT_REQUEST).encode(), "Flux \ud83d is\x1b\nlow.")
    assert message == "Flux \ufffd is  low."
