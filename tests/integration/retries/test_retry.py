"""These tests check which failures are retried, after what delay, and within which limits."""

import asyncio
import json

import pytest

from proxy.mock_provider import HttpError, ModelOutput, RawResponse, StreamFault
from tests.support.harness import (
    CHAT_REQUEST,
    OVERLOADED_ERROR,
    buffered_chat_only,
    build_rate_limit_error,
    each_api_once,
    expect_sdk_error,
    get_request_intervals,
)
from tests.support.processes import find_free_port
from tests.support.timing import JITTER_RATIO

NO_JITTER = {"jitter_ratio": 0}
DEFAULT_BASE_DELAY_S = 0.5
CLOCK_TOLERANCE_S = 0.01
UNAVAILABLE_ERROR = HttpError(503, "Service Unavailable")
JSON_HEADERS = {"content-type": "application/json"}
EMPTY_RESPONSE = RawResponse([b'{"choices": []}'], 200, JSON_HEADERS)


@pytest.mark.parametrize(
    ("fault", "expected_cause"),
    [
        pytest.param(build_rate_limit_error(), "rate_limit", id="429"),
        pytest.param(OVERLOADED_ERROR, "overloaded", id="529"),
        pytest.param(
            RawResponse([b"<h1>502 Bad Gateway</h1>"], 502, {"content-type": "text/html"}),
            "server_error",
            id="HTML 502",
        ),
        pytest.param(StreamFault("reset"), "network", id="reset"),
        pytest.param(StreamFault("error"), "server_error", id="error event"),
        pytest.param(StreamFault("stall"), "timeout", id="stall"),
        pytest.param(EMPTY_RESPONSE, "server_error", id="empty 200"),
        pytest.param(RawResponse([b'{"id": "x", "cho'], 200, JSON_HEADERS), "server_error", id="truncated 200"),
        pytest.param(
            RawResponse([b'{"error": {"code": 429, "message": "Slow down"}}'], 200, JSON_HEADERS),
            "rate_limit",
            id="error in 200",
        ),
    ],
)
async def test_transient_failure_is_retried_with_same_bytes(harness, start_proxy, fault, expected_cause):
    output = ModelOutput("The retry succeeded.")
    scenario = harness.set_scenario(output, faults=[fault])
    client = await start_proxy()
    result = await client.send_request()
    assert result.text == output.text
    assert [request.raw_body for request in scenario.requests] == client.request_bodies * 2
    assert client.get_recovery_header("outcome") == "recovered"
    assert client.get_recovery_header("attempts") == "2"
    assert client.get_recovery_header("causes") == expected_cause
    assert client.get_recovery_header("actions") == "retry"


@each_api_once
async def test_backoff_doubles_from_base_delay_ms_up_to_max_delay_ms(harness, start_proxy):
    scenario = harness.set_scenario(faults=[UNAVAILABLE_ERROR] * 5)
    client = await start_proxy(retry=NO_JITTER | {"base_delay_ms": 1000, "max_delay_ms": 5000})
    await client.send_request()
    expected_delays_s = [1, 2, 4, 5, 5]
    assert get_request_intervals(scenario) == expected_delays_s
    assert client.get_recovery_header("wait-ms") == str(1000 * sum(expected_delays_s))


@buffered_chat_only
async def test_jitter_ratio_lengthens_delays_up_to_max_delay_ms(harness, start_proxy):
    scenario = harness.set_scenario(faults=[UNAVAILABLE_ERROR] * 12)
    retry_settings = {"max_retries": 12, "base_delay_ms": 1000, "max_delay_ms": 9000, "jitter_ratio": 1}
    client = await start_proxy(retry=retry_settings)
    await client.send_request()
    intervals_s = get_request_intervals(scenario)
    base_delays_s = [1, 2, 4]
    for base_delay_s, interval_s in zip(base_delays_s, intervals_s[:3], strict=True):
        assert base_delay_s <= interval_s <= 2 * base_delay_s
    assert intervals_s[:3] != base_delays_s
    assert set(intervals_s[4:]) == {retry_settings["max_delay_ms"] / 1000}


@each_api_once
async def test_rate_limit_without_retry_after_is_retried_for_over_one_minute(harness, start_proxy):
    scenario = harness.set_scenario(faults=[build_rate_limit_error()] * 10)
    client = await start_proxy(retry=NO_JITTER)
    await client.send_request()
    # The backoff for a rate limit starts at 2 s, and doubles up to the default `retry.max_delay_ms`.
    assert get_request_intervals(scenario) == [2, 4] + [8] * 8


@each_api_once
async def test_retry_after_overrides_max_delay_ms(harness, start_proxy):
    retry_after_s = 50
    scenario = harness.set_scenario(faults=[build_rate_limit_error(retry_after=str(retry_after_s))])
    client = await start_proxy()
    await client.send_request()
    [interval_s] = get_request_intervals(scenario)
    assert retry_after_s <= interval_s <= retry_after_s * (1 + JITTER_RATIO) + CLOCK_TOLERANCE_S


@each_api_once
async def test_max_retries_applies_to_each_category(harness, start_proxy):
    scenario = harness.set_scenario(
        faults=[OVERLOADED_ERROR, HttpError(500), OVERLOADED_ERROR, HttpError(500)],
        persistent_fault=HttpError(500, "Still down."),
    )
    max_retries = 2
    category_count = 2
    client = await start_proxy(retry={"max_retries": max_retries})
    error = await expect_sdk_error(client.send_request())
    assert len(scenario.requests) == 1 + category_count * max_retries
    assert error.status_code == 500
    assert client.response_body == scenario.requests[-1].response_body
    assert client.get_recovery_header("outcome") == "exhausted"
    assert client.get_recovery_header("stop") == "max_retries"


@each_api_once
async def test_total_wait_budget_s_stops_retries(harness, start_proxy):
    scenario = harness.set_scenario(persistent_fault=UNAVAILABLE_ERROR)
    client = await start_proxy(retry=NO_JITTER | {"total_wait_budget_s": 2})
    await expect_sdk_error(client.send_request())
    assert get_request_intervals(scenario) == [DEFAULT_BASE_DELAY_S, 2 * DEFAULT_BASE_DELAY_S]
    assert client.get_recovery_header("stop") == "wait_budget"


@each_api_once
async def test_max_attempts_limits_retries_and_fallbacks_together(harness, start_proxy):
    harness.set_scenario(persistent_fault=OVERLOADED_ERROR)
    harness.fallback_scenario.persistent_fault = OVERLOADED_ERROR
    client = await start_proxy(retry={"max_attempts": 4}, model={"fallback": "backup"})
    await expect_sdk_error(client.send_request())
    assert len(harness.provider.requests) == 4
    assert client.get_recovery_header("stop") == "max_attempts"


@each_api_once
async def test_delay_beyond_wait_budget_is_returned_in_retry_after(harness, start_proxy):
    scenario = harness.set_scenario(persistent_fault=HttpError(429, "Rate limit reached. Please try again in 3m20s."))
    client = await start_proxy()
    await expect_sdk_error(client.send_request())
    assert len(scenario.requests) == 1
    assert client.headers["retry-after"] == str(3 * 60 + 20)
    assert "x-should-retry" not in client.headers


@each_api_once
async def test_sdk_retries_count_toward_max_retries(harness, start_proxy):
    scenario = harness.set_scenario(persistent_fault=UNAVAILABLE_ERROR)
    max_retries = 5
    sdk_retry_count = 2
    client = await start_proxy(retry={"max_retries": max_retries})
    await expect_sdk_error(client.send_request(headers={"x-stainless-retry-count": str(sdk_retry_count)}))
    assert len(scenario.requests) == 1 + max_retries - sdk_retry_count


@each_api_once
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(HttpError(401, "Incorrect API key.", "invalid_api_key"), id="auth"),
        pytest.param(HttpError(400, "Your prompt was flagged.", "content_filter"), id="content filter"),
        pytest.param(HttpError(400, "Invalid image URL in message 429."), id="429 in message"),
        pytest.param(HttpError(418, "Who knows."), id="unknown status"),
    ],
)
async def test_permanent_error_is_forwarded_unchanged(harness, start_proxy, fault):
    scenario = harness.set_scenario(persistent_fault=fault)
    client = await start_proxy(model={"fallback": "backup"})
    error = await expect_sdk_error(client.send_request())
    assert harness.requested_models == ["primary"]
    assert error.status_code == fault.status
    assert client.response_body == scenario.requests[0].response_body
    assert client.get_recovery_header("outcome") == "passed"
    assert "x-should-retry" not in client.headers


async def test_unreachable_upstream_is_named_in_api_error(start_proxy):
    port = find_free_port()
    client = await start_proxy(upstream={"base_url": f"http://127.0.0.1:{port}/v1"})
    error = await expect_sdk_error(client.send_request())
    assert error.status_code == 502
    assert f"127.0.0.1:{port} could not be reached (ConnectionRefusedError)" in error.message


async def test_timeout_is_retried_once(harness, start_proxy):
    scenario = harness.set_scenario(persistent_fault=StreamFault("stall"))
    timeout_s = 30
    client = await start_proxy(timeout={"first_output_s": timeout_s}, retry=NO_JITTER)
    error = await expect_sdk_error(client.send_request())
    assert "sent no output within the timeout" in error.message
    # A stream has already sent status 200 and its opening events, as it would without the proxy.
    if not client.stream:
        assert error.status_code == 504
    assert get_request_intervals(scenario) == [timeout_s + DEFAULT_BASE_DELAY_S]
    await asyncio.sleep(1)
    assert all(request.was_disconnected for request in scenario.requests)


async def test_persistent_200_without_choices_becomes_502(harness, start_proxy):
    harness.set_scenario(persistent_fault=EMPTY_RESPONSE)
    client = await start_proxy()
    error = await expect_sdk_error(client.send_request())
    assert error.status_code == 502


@pytest.mark.parametrize("fault", [StreamFault("reset"), HttpError(500)], ids=["reset", "500"])
async def test_request_with_side_effects_is_not_replayed_if_possibly_accepted(harness, start_proxy, fault):
    harness.set_scenario(faults=[fault])
    client = await start_proxy(model={"fallback": "backup"})
    await expect_sdk_error(client.send_request(**client.hosted_tool_fields))
    assert client.get_recovery_header("stop") == "not_replayable"
    assert harness.requested_models == ["primary"]


@each_api_once
@pytest.mark.parametrize("fault", [build_rate_limit_error(), OVERLOADED_ERROR], ids=["429", "529"])
async def test_request_with_side_effects_is_replayed_if_rejected(harness, start_proxy, fault):
    harness.set_scenario(faults=[fault])
    client = await start_proxy(model={"fallback": "backup"})
    await client.send_request(**client.hosted_tool_fields)
    assert harness.requested_models == ["primary", "primary"]


@each_api_once
async def test_idempotency_key_is_kept_on_replay_and_changed_on_edit(harness, start_proxy):
    scenario = harness.set_scenario(faults=[OVERLOADED_ERROR], unsupported_parameters=("top_k",))
    client = await start_proxy()
    await client.send_request(top_k=3, headers={"idempotency-key": "once"})
    first_key, replayed_key, edited_key = (request.headers["idempotency-key"] for request in scenario.requests)
    assert first_key == "once"
    assert replayed_key == "once"
    assert edited_key != "once"


@each_api_once
@pytest.mark.parametrize(
    "headers", [{"x-recovery-disable": "all"}, {"x-recovery-disable": "Retry, compact"}, {"x-recovery-max-wait-s": "0"}]
)
async def test_request_header_disables_retries(harness, start_proxy, headers):
    scenario = harness.set_scenario(faults=[OVERLOADED_ERROR])
    client = await start_proxy()
    await expect_sdk_error(client.send_request(headers=headers))
    assert len(scenario.requests) == 1
    assert not any(name.startswith("x-recovery") for name in scenario.requests[0].headers)


@each_api_once
async def test_request_header_cannot_raise_wait_budget(harness, start_proxy):
    scenario = harness.set_scenario(faults=[build_rate_limit_error(retry_after="200")])
    client = await start_proxy()
    await expect_sdk_error(client.send_request(headers={"x-recovery-max-wait-s": "900"}))
    assert len(scenario.requests) == 1


@pytest.mark.parametrize(
    ("fault", "is_attempt_open"),
    [(StreamFault("stall"), True), (build_rate_limit_error(retry_after="20"), False)],
    ids=["during attempt", "during backoff"],
)
async def test_client_disconnect_stops_recovery(harness, start_proxy, log_events, fault, is_attempt_open):
    scenario = harness.set_scenario(persistent_fault=fault)
    client = await start_proxy()
    request_task = asyncio.create_task(client.send_request())
    connected_s = 5
    await asyncio.sleep(connected_s)
    request_task.cancel()
    await asyncio.sleep(0.5)
    assert log_events[-1]["stop"] == "caller_gone"
    assert log_events[-1]["wait_ms"] <= 1000 * connected_s
    assert harness.proxy.in_flight.requests == set()
    await asyncio.sleep(100)
    assert [request.was_disconnected for request in scenario.requests] == [is_attempt_open]


@pytest.mark.parametrize("size_kb", [70, 100, 150, 250, 400, 1000])
async def test_client_disconnect_cancels_attempt_of_large_request(harness, size_kb):
    scenario = harness.set_scenario(persistent_fault=StreamFault("stall"))
    await harness.start_proxy()
    body = CHAT_REQUEST | {"messages": [{"role": "user", "content": "a" * 1000 * size_kb}]}
    request_task = asyncio.create_task(harness.post(json.dumps(body).encode()))
    await asyncio.sleep(2)
    request_task.cancel()
    await asyncio.sleep(0.5)
    assert [request.was_disconnected for request in scenario.requests] == [True]
