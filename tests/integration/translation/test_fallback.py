"""These tests check that a request can fall back to a provider that does not support the client's API."""

import json
import re

import pytest

from proxy.mock_provider import ModelOutput, StreamFault
from tests.support.harness import (
    OVERLOADED_ERROR,
    RESPONSE_TEXT,
    TOOL_ARGUMENTS,
    TOOL_CALL,
    buffered_only,
    expect_sdk_error,
    streaming_only,
)
from tests.support.proxy_output import filter_events
from tests.support.sdk_clients import SDK_CLIENTS, TASK_PROMPT
from tests.support.translation import TOOLS_BY_API, all_translation_directions, parametrize_target_api

# The primary receives this many overloaded attempts before the request falls back.
ATTEMPTS_BEFORE_FALLBACK = 3
# Every API accepts a tool call id of this form.
PORTABLE_CALL_ID = re.compile(r"\w{9,40}")


@pytest.fixture
async def fallback_provider(harness):
    return await harness.add_provider()


@pytest.fixture
def fallback(fallback_provider, target, monkeypatch):
    """Return a `model.fallback` entry for `fallback_provider`, which has its own key and supports only `target`."""
    monkeypatch.setenv("OTHER_KEY", "sk-other")
    return {"model": "translated", "base_url": fallback_provider.url, "api_key_env": "OTHER_KEY", "apis": [target]}


def parse_assistant_turn(client):
    """Return the history items and the tool call ids of the client's most recent buffered response."""
    body = json.loads(client.response_body)
    if client.api == "chat":
        message = body["choices"][0]["message"]
        return [message], [call["id"] for call in message["tool_calls"]]
    if client.api == "responses":
        return body["output"], [item["call_id"] for item in body["output"]]
    return [client.build_assistant_message(body["content"])], [block["id"] for block in body["content"]]


@all_translation_directions
async def test_translated_fallback_receives_only_its_own_key(harness, start_proxy, fallback, fallback_provider, target):
    harness.set_scenario(persistent_fault=OVERLOADED_ERROR)
    client = await start_proxy(model={"fallback": [fallback]})
    result = await client.send_request()
    assert result.text == RESPONSE_TEXT
    assert result.model == "translated"
    [request] = fallback_provider.requests
    assert request.target == SDK_CLIENTS[target].path
    key_header = "x-api-key" if target == "messages" else "authorization"
    assert "sk-other" in request.headers[key_header]
    assert client.sdk.api_key not in str(request.headers)


@buffered_only
@all_translation_directions
async def test_primary_accepts_history_that_contains_translated_turn(
    harness, start_proxy, fallback, fallback_provider, api
):
    primary_scenario = harness.set_scenario(faults=[OVERLOADED_ERROR] * ATTEMPTS_BEFORE_FALLBACK)
    tool_calls = (TOOL_CALL, TOOL_CALL)
    fallback_provider.default_scenario.output = ModelOutput("\n", tool_calls, reasoning="Let me think.")
    client = await start_proxy(model={"fallback": [fallback]})
    await client.send_request(tools=TOOLS_BY_API[api])
    assistant_items, call_ids = parse_assistant_turn(client)
    assert len(set(call_ids)) == len(tool_calls)
    assert all(map(PORTABLE_CALL_ID.fullmatch, call_ids))

    tool_exchange = client.build_tool_exchange(dict.fromkeys(call_ids, "Written."))
    tool_results = tool_exchange[len(assistant_items) :]
    result = await client.send_request([client.build_user_message(TASK_PROMPT), *assistant_items, *tool_results])
    assert result.model == "primary"
    assert client.get_recovery_header("outcome") == "clean"
    request = primary_scenario.requests[-1]
    assert [turn.result_call_id for turn in request.turns if turn.result_call_id] == call_ids
    assert not re.search(rb'"(thinking|reasoning|signature|encrypted_content)"', request.raw_body)


@streaming_only
@all_translation_directions
async def test_interrupted_stream_resumes_on_translated_fallback(
    harness, start_proxy, fallback, fallback_provider, api
):
    output = ModelOutput(RESPONSE_TEXT, (TOOL_CALL,))
    harness.set_scenario(output, faults=[StreamFault("reset", after_tokens=50)], persistent_fault=OVERLOADED_ERROR)
    fallback_provider.default_scenario.output = ModelOutput(RESPONSE_TEXT, (TOOL_CALL,), reasoning="Where was I?")
    client = await start_proxy(model={"fallback": [fallback]})
    result = await client.send_request(tools=TOOLS_BY_API[api])
    assert result.text == RESPONSE_TEXT
    assert result.tool_calls == [TOOL_ARGUMENTS]
    assert result.is_complete
    [target] = fallback["apis"]
    assert client.get_recovery_header("translated") == f"{api}->{target}"


@buffered_only
@parametrize_target_api("responses", "chat")
async def test_fallback_is_skipped_if_request_is_untranslatable(
    harness, start_proxy, fallback, fallback_provider, log_events
):
    harness.set_scenario(persistent_fault=OVERLOADED_ERROR)
    del fallback["model"]
    client = await start_proxy(model={"fallback": [fallback, "backup"]})
    result = await client.send_request(n=2)
    assert result.model == "backup"
    assert fallback_provider.requests == []
    [event] = filter_events(log_events, "not_translatable")
    assert "several choices" in event["reason"]


@buffered_only
@parametrize_target_api("responses", "chat")
async def test_primary_keeps_retries_and_error_if_all_fallbacks_are_skipped(harness, start_proxy, fallback):
    scenario = harness.set_scenario(persistent_fault=OVERLOADED_ERROR)
    max_retries = 5
    client = await start_proxy(model={"fallback": [fallback]}, retry={"max_retries": max_retries})
    error = await expect_sdk_error(client.send_request(n=2))
    assert error.status_code == 529
    assert len(scenario.requests) == 1 + max_retries
