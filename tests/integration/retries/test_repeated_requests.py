"""These tests check what happens when a client resends a request whose recovery has already failed."""

import asyncio

from proxy.mock_provider import HttpError
from tests.support.harness import (
    CHAT_REQUEST,
    OVERLOADED_ERROR,
    RESPONSE_TEXT,
    buffered_chat_only,
    each_api_once,
    expect_sdk_error,
)
from tests.support.provider_errors import MODEL_LOADING_ERROR, MODEL_NOT_FOUND_ERROR, QUOTA_ERROR, make_outage

FALLBACK = {"fallback": "backup"}
SHORT_WAIT_BUDGET = {"total_wait_budget_s": 2}


async def test_sdk_retries_after_failed_recovery_cost_one_attempt_each(harness, api):
    await harness.start_proxy(retry=SHORT_WAIT_BUDGET)
    scenario = harness.set_scenario(persistent_fault=make_outage(12, OVERLOADED_ERROR))
    client = harness.create_client(api, max_retries=10)
    assert (await client.send_request()).text == RESPONSE_TEXT
    proxy_retry_count = 2
    assert len(scenario.requests) == len(client.request_bodies) + proxy_retry_count


@each_api_once
async def test_permanent_failure_disables_sdk_retries(harness, start_proxy):
    harness.set_scenario(persistent_fault=QUOTA_ERROR)
    harness.fallback_scenario.persistent_fault = MODEL_NOT_FOUND_ERROR
    client = await start_proxy(model=FALLBACK)
    await expect_sdk_error(client.send_request())
    assert client.headers["x-should-retry"] == "false"


@each_api_once
async def test_repeated_request_gets_one_attempt_at_each_target(harness, start_proxy):
    harness.set_scenario(persistent_fault=MODEL_LOADING_ERROR)
    harness.fallback_scenario.persistent_fault = MODEL_LOADING_ERROR
    client = await start_proxy(model=FALLBACK, retry=SHORT_WAIT_BUDGET)
    await expect_sdk_error(client.send_request())

    harness.provider.requests.clear()
    await expect_sdk_error(client.send_request())
    assert sorted(harness.requested_models) == ["backup", "primary"]
    assert client.get_recovery_header("stop") == "repeat"

    harness.fallback_scenario.persistent_fault = None
    assert (await client.send_request()).model == "backup"


@each_api_once
async def test_repeated_request_is_still_compacted(harness, start_proxy):
    scenario = harness.set_scenario(persistent_fault=MODEL_LOADING_ERROR, context_window=8000)
    client = await start_proxy(retry=SHORT_WAIT_BUDGET)
    history = client.build_tool_history(20)
    await expect_sdk_error(client.send_request(history))
    scenario.persistent_fault = None
    assert (await client.send_request(history)).text == RESPONSE_TEXT


@buffered_chat_only
async def test_repeated_request_does_not_extend_failed_request_ttl(harness, start_proxy):
    harness.set_scenario(persistent_fault=MODEL_LOADING_ERROR)
    client = await start_proxy(retry=SHORT_WAIT_BUDGET)
    stop_reasons = []
    for _ in range(6):
        await expect_sdk_error(client.send_request())
        stop_reasons.append(client.get_recovery_header("stop"))
        await asyncio.sleep(25)
    assert stop_reasons == ["wait_budget", "repeat", "repeat"] * 2


async def test_repeat_detection_ignores_key_order_but_not_recovery_headers(harness):
    harness.set_scenario(persistent_fault=HttpError(503, "Service Unavailable"))
    await harness.start_proxy()
    response = await harness.post()
    assert response.headers["x-recovery-stop"] == "wait_budget"

    response = await harness.post(dict(reversed(CHAT_REQUEST.items())))
    assert response.headers["x-recovery-stop"] == "repeat"

    response = await harness.post(headers={"x-recovery-fallback": "backup"})
    assert "x-recovery-stop" not in response.headers
