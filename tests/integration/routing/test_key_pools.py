"""These tests check how requests are distributed over a pool of API keys, and how a rejected key is avoided."""

import asyncio
from collections import Counter

import pytest

from proxy.mock_provider import HttpError, ModelOutput
from tests.support.harness import (
    buffered_chat_only,
    buffered_only,
    build_rate_limit_error,
    each_api_once,
    expect_sdk_error,
    get_loop_time,
    parametrize_apis,
)
from tests.support.provider_errors import QUOTA_ERROR

KEY_VARIABLES = ["KEY_A", "KEY_B", "KEY_C"]
KEY_POOL = {"api_key_env": KEY_VARIABLES}
REVOKED_KEY_ERROR = HttpError(401, "Incorrect API key provided.", "invalid_api_key")
# Each test sends many requests, so a short response saves CPU time.
SHORT_OUTPUT = ModelOutput("Task completed.")


@pytest.fixture(autouse=True)
def _set_key_variables(monkeypatch):
    for name in KEY_VARIABLES:
        monkeypatch.setenv(name, f"sk-{name[-1]}")


def get_key_letter(request):
    """Return the last letter of the key that `request` used: "A", "B" or "C"."""
    credential = request.headers.get("authorization") or request.headers["x-api-key"]
    return credential[-1]


def make_key_a_fault(fault):
    """Return a `persistent_fault` function that fails only the requests that use key A."""
    return lambda request: fault if get_key_letter(request) == "A" else None


async def start_conversations(client, count):
    """Send the first turn of `count` different conversations in sequence, and return the results."""
    return [await client.send_request([client.build_user_message(f"Task {index}")]) for index in range(count)]


@buffered_only
async def test_conversations_are_spread_over_keys_and_keep_their_key(harness, start_proxy):
    conversation_count = 30
    client = await start_proxy(upstream=KEY_POOL)
    await start_conversations(client, conversation_count)
    later_turns = [client.build_assistant_message("Done."), client.build_user_message("Go on.")]
    for index in range(conversation_count):
        await client.send_request([client.build_user_message(f"Task {index}"), *later_turns])

    letters = [get_key_letter(request) for request in harness.provider.requests]
    first_turn_letters = letters[:conversation_count]
    assert letters[conversation_count:] == first_turn_letters
    for letter in "ABC":
        assert first_turn_letters.count(letter) >= 4


@each_api_once
@pytest.mark.parametrize(
    "fault", [REVOKED_KEY_ERROR, QUOTA_ERROR, build_rate_limit_error(retry_after="30")], ids=["auth", "quota", "429"]
)
async def test_rejected_key_costs_one_attempt_and_no_delay_or_fallback(harness, start_proxy, fault):
    harness.set_scenario(SHORT_OUTPUT, persistent_fault=make_key_a_fault(fault))
    client = await start_proxy(upstream=KEY_POOL, model={"fallback": "backup"})
    started_at = get_loop_time()
    results = await start_conversations(client, 12)
    assert {result.text for result in results} == {SHORT_OUTPUT.text}
    assert {result.model for result in results} == {"primary"}
    assert [get_key_letter(request) for request in harness.provider.requests].count("A") == 1
    assert get_loop_time() - started_at < 1


@each_api_once
async def test_429_with_very_short_retry_after_switches_key(harness, start_proxy):
    fault = build_rate_limit_error(retry_after_ms="20")
    scenario = harness.set_scenario(SHORT_OUTPUT, persistent_fault=make_key_a_fault(fault))
    client = await start_proxy(upstream=KEY_POOL)
    results = await start_conversations(client, 12)
    assert {result.text for result in results} == {SHORT_OUTPUT.text}
    rejections_by_prompt = Counter(request.text for request in scenario.requests if get_key_letter(request) == "A")
    assert set(rejections_by_prompt.values()) == {1}


@buffered_chat_only
async def test_suspended_key_is_logged_by_name_and_retried_later(harness, start_proxy, log_events):
    scenario = harness.set_scenario(persistent_fault=make_key_a_fault(REVOKED_KEY_ERROR))
    client = await start_proxy(upstream=KEY_POOL)
    await start_conversations(client, 12)
    assert [event["key"] for event in log_events if event["event"] == "key_set_aside"] == ["KEY_A"]
    assert "sk-A" not in str(log_events)

    scenario.persistent_fault = None
    scenario.requests.clear()
    await asyncio.sleep(61)
    await start_conversations(client, 12)
    assert "A" in map(get_key_letter, scenario.requests)


@each_api_once
async def test_auth_error_is_returned_when_every_key_is_rejected(harness, start_proxy):
    harness.set_scenario(persistent_fault=REVOKED_KEY_ERROR)
    client = await start_proxy(upstream=KEY_POOL)
    error = await expect_sdk_error(client.send_request())
    assert error.status_code == 401
    assert sorted(map(get_key_letter, harness.provider.requests)) == ["A", "B", "C"]


@parametrize_apis("responses")
async def test_previous_response_id_selects_key_that_created_response(harness, start_proxy):
    conversation_count = 9
    harness.set_scenario(SHORT_OUTPUT)
    client = await start_proxy(upstream=KEY_POOL)
    for result in await start_conversations(client, conversation_count):
        await client.send_request([client.build_user_message("Go on.")], previous_response_id=result.id)
    letters = [get_key_letter(request) for request in harness.provider.requests]
    assert letters[conversation_count:] == letters[:conversation_count]
    assert len(set(letters)) > 1


@buffered_chat_only
async def test_three_keys_triple_throughput(harness, start_proxy):
    request_counts = Counter()

    def limit_to_five_per_second(request):
        window = (get_key_letter(request), int(request.timestamp))
        request_counts[window] += 1
        return build_rate_limit_error(retry_after="1") if request_counts[window] > 5 else None

    harness.set_scenario(persistent_fault=limit_to_five_per_second)
    client = await start_proxy(upstream=KEY_POOL)
    started_at = get_loop_time()
    histories = [[client.build_user_message(f"Task {index}")] for index in range(150)]
    await asyncio.gather(*(client.send_request(history) for history in histories))
    single_key_duration_s = len(histories) / 5
    assert get_loop_time() - started_at < single_key_duration_s / 2
