"""These tests check that the proxy retries through an outage, and stops early if retries cannot succeed."""

import asyncio

import pytest

from proxy.mock_provider import HttpError, StreamFault
from tests.support.harness import (
    OVERLOADED_ERROR,
    RESPONSE_TEXT,
    buffered_chat_only,
    build_rate_limit_error,
    each_api_once,
    expect_sdk_error,
    get_loop_time,
    get_request_intervals,
)
from tests.support.processes import find_free_port
from tests.support.provider_errors import MODEL_LOADING_ERROR, MODEL_NOT_FOUND_ERROR, SERVER_ERROR, make_outage
from tests.support.sdk_clients import CLIENT_API_KEY
from tests.support.timing import MAX_RETRY_INTERVAL_S

FALLBACK = {"fallback": "backup"}
LONG_OUTAGE_S = 90
# The proxy stops retrying a failure that is specific to one request within this time.
MAX_REQUEST_SPECIFIC_RETRY_S = 20
MAX_PROBE_BODY_BYTES = 600
PROBE_OUTPUT_LIMIT = 16
# A quota that may reset each minute is retried for longer than this window.
QUOTA_WINDOW_S = 60


def fail_unless_probe(request):
    """Simulate a server error that is specific to the client's request."""
    return None if request.is_probe else SERVER_ERROR


@each_api_once
@pytest.mark.parametrize(
    "fault",
    [MODEL_LOADING_ERROR, OVERLOADED_ERROR, SERVER_ERROR, HttpError(502), StreamFault("reset")],
    ids=["503", "529", "500", "502", "reset"],
)
async def test_request_succeeds_after_90_s_outage(harness, start_proxy, fault):
    client = await start_proxy()
    harness.set_scenario(persistent_fault=make_outage(LONG_OUTAGE_S, fault))
    started_at = get_loop_time()
    assert (await client.send_request()).text == RESPONSE_TEXT
    assert LONG_OUTAGE_S <= get_loop_time() - started_at < LONG_OUTAGE_S + MAX_RETRY_INTERVAL_S


@each_api_once
@pytest.mark.parametrize("outage_s", [5, LONG_OUTAGE_S])
async def test_request_succeeds_after_refused_connections(harness, start_proxy, outage_s):
    port = find_free_port()
    client = await start_proxy(upstream={"base_url": f"http://127.0.0.1:{port}/v1"})
    request_task = asyncio.create_task(client.send_request())
    await asyncio.sleep(outage_s)
    await harness.add_provider(port=port)
    result = await asyncio.wait_for(request_task, MAX_RETRY_INTERVAL_S)
    assert result.text == RESPONSE_TEXT


@pytest.mark.parametrize("latency_s", [0, 2])
async def test_request_specific_500_stops_within_20_s(harness, start_proxy, latency_s):
    scenario = harness.set_scenario(persistent_fault=fail_unless_probe, latency_s=latency_s)
    client = await start_proxy(retry={"jitter_ratio": 0})
    started_at = get_loop_time()
    error = await expect_sdk_error(client.send_request(store=False))
    assert error.status_code == 500
    assert client.get_recovery_header("stop") == "fails_alone"
    assert get_loop_time() - started_at <= MAX_REQUEST_SPECIFIC_RETRY_S

    [probe] = scenario.probes
    assert len(probe.raw_body) < MAX_PROBE_BODY_BYTES
    assert probe.output_limit == PROBE_OUTPUT_LIMIT
    assert probe.model == "primary"
    assert probe.body["store"] is False
    assert CLIENT_API_KEY in str(probe.headers)

    trace = await harness.get_json(f"/recovery/requests/{client.get_recovery_header('id')}")
    [probe_record] = [step["call"] for step in trace["steps"] if step["decision"] == "probe"]
    assert trace["extra_tokens"] == probe_record["input_tokens"] + probe_record["output_tokens"]
    assert trace["extra_tokens"] > 0


@buffered_chat_only
async def test_request_specific_500_from_every_model_stops_within_20_s(harness, start_proxy):
    harness.set_scenario(persistent_fault=fail_unless_probe)
    harness.fallback_scenario.persistent_fault = fail_unless_probe
    client = await start_proxy(model=FALLBACK)
    started_at = get_loop_time()
    error = await expect_sdk_error(client.send_request())
    assert error.status_code == 500
    assert get_loop_time() - started_at <= MAX_REQUEST_SPECIFIC_RETRY_S


@buffered_chat_only
async def test_probe_is_skipped_when_other_requests_succeed(harness, start_proxy):
    def select_fault(request):
        return SERVER_ERROR if "core dump" in request.text else None

    scenario = harness.set_scenario(persistent_fault=select_fault)
    client = await start_proxy()
    failing_request = harness.create_client().send_request([client.build_user_message("Read this core dump.")])
    failing_task = asyncio.create_task(expect_sdk_error(failing_request))
    while not failing_task.done():
        await client.send_request()
        await asyncio.sleep(0.5)
    assert failing_task.result().response.headers["x-recovery-stop"] == "fails_alone"
    assert scenario.probes == []


@buffered_chat_only
@pytest.mark.parametrize(
    ("settings", "is_probe_sent"),
    [({"models": {"primary": {"disable": ["probe"]}}}, False), ({}, True)],
    ids=["probes disabled", "probes rejected"],
)
async def test_500_without_probe_result_is_retried_as_outage(harness, start_proxy, settings, is_probe_sent):
    client = await start_proxy(**settings)
    select_outage_fault = make_outage(60, SERVER_ERROR)

    def select_fault(request):
        return HttpError(400, "Too short.") if request.is_probe else select_outage_fault(request)

    scenario = harness.set_scenario(persistent_fault=select_fault)
    assert (await client.send_request()).text == RESPONSE_TEXT
    assert bool(scenario.probes) == is_probe_sent


@each_api_once
@pytest.mark.parametrize(
    "message",
    [
        "image input is not supported - hint: if this is unexpected, you may need to provide the mmproj",
        "'messages' is required",
        "tools param requires --jinja flag",
        "This model does not support audio input",
    ],
)
async def test_500_with_permanent_error_message_is_not_retried(harness, start_proxy, message):
    scenario = harness.set_scenario(persistent_fault=HttpError(500, message))
    client = await start_proxy()
    error = await expect_sdk_error(client.send_request())
    assert error.status_code == 500
    assert [request.response_body for request in scenario.requests] == [client.response_body]


@each_api_once
@pytest.mark.parametrize(
    "fault",
    [MODEL_NOT_FOUND_ERROR, HttpError(401), MODEL_LOADING_ERROR, build_rate_limit_error(retry_after="500")],
    ids=["404", "401", "503", "429"],
)
async def test_failing_fallback_does_not_reduce_retries_of_primary(harness, start_proxy, fault):
    client = await start_proxy(model=FALLBACK)
    harness.set_scenario(persistent_fault=make_outage(LONG_OUTAGE_S, MODEL_LOADING_ERROR))
    harness.fallback_scenario.persistent_fault = fault
    started_at = get_loop_time()
    assert (await client.send_request()).model == "primary"
    assert get_loop_time() - started_at < LONG_OUTAGE_S + MAX_RETRY_INTERVAL_S


@each_api_once
async def test_max_retries_applies_to_each_target_when_targets_alternate(harness, start_proxy):
    scenario = harness.set_scenario(persistent_fault=MODEL_LOADING_ERROR)
    harness.fallback_scenario.persistent_fault = MODEL_LOADING_ERROR
    max_retries = 4
    client = await start_proxy(model=FALLBACK, retry={"max_retries": max_retries})
    await expect_sdk_error(client.send_request())
    assert len(scenario.requests) == 1 + max_retries
    assert len(harness.fallback_scenario.requests) == 1 + max_retries


@each_api_once
async def test_deferred_target_keeps_its_request_edits(harness, start_proxy):
    scenario = harness.set_scenario(unsupported_parameters=("top_k",), faults=[None] + [MODEL_LOADING_ERROR] * 3)
    harness.fallback_scenario.persistent_fault = MODEL_NOT_FOUND_ERROR
    client = await start_proxy(model=FALLBACK)
    assert (await client.send_request(top_k=3)).model == "primary"
    assert ["top_k" in request.body for request in scenario.requests] == [True, False, False, False, False]


@each_api_once
@pytest.mark.parametrize(
    "message",
    [
        "Quota exceeded for aiplatform.googleapis.com/generate_content_requests with base model: gemini-pro.",
        "Allocated quota exceeded, please increase your quota limit.",
    ],
)
async def test_possibly_per_minute_quota_is_retried(harness, start_proxy, message):
    client = await start_proxy()
    harness.set_scenario(persistent_fault=make_outage(55, HttpError(429, message, "insufficient_quota")))
    assert (await client.send_request()).text == RESPONSE_TEXT


@buffered_chat_only
async def test_quota_is_retried_for_one_minute_and_not_by_later_requests(harness, start_proxy):
    scenario = harness.set_scenario(persistent_fault=HttpError(429, "Allocated quota exceeded."))
    client = await start_proxy()
    await expect_sdk_error(client.send_request())
    assert QUOTA_WINDOW_S < sum(get_request_intervals(scenario)) < QUOTA_WINDOW_S + 2 * MAX_RETRY_INTERVAL_S

    scenario.requests.clear()
    await expect_sdk_error(client.send_request([client.build_user_message("Another task.")]))
    assert len(scenario.requests) == 1


@each_api_once
@pytest.mark.parametrize(
    "message", ["You exceeded your current quota, please check your plan and billing details.", "Daily quota exceeded."]
)
async def test_billing_or_daily_quota_is_not_retried(harness, start_proxy, message):
    scenario = harness.set_scenario(persistent_fault=HttpError(429, message))
    client = await start_proxy()
    await expect_sdk_error(client.send_request())
    assert len(scenario.requests) == 1
