"""These tests check that a hedged attempt changes nothing about a request unless it wins."""

import asyncio

from proxy.mock_provider import HttpError
from tests.support.harness import REMOTE_UPSTREAM, RESPONSE_TEXT, buffered_chat_only, each_api_once, expect_sdk_error

HEDGE_SETTINGS = {
    "upstream": REMOTE_UPSTREAM,
    "model": {"fallback": "backup"},
    "hedge": {"to": "fallback", "after_s": 2},
}
UNAVAILABLE_ERROR = HttpError(503, "The service is unavailable.", headers={"retry-after": "5"})


@each_api_once
async def test_losing_hedge_keeps_compaction_header(harness, start_proxy):
    def get_latency_s(request):
        return 3 if request.input_tokens <= 8000 else 0

    harness.set_scenario(context_window=8000, latency_s=get_latency_s)
    harness.fallback_scenario.latency_s = 100
    client = await start_proxy(**HEDGE_SETTINGS)
    await client.send_request(client.build_tool_history(40))
    assert len(harness.fallback_scenario.requests) == 1
    assert client.get_recovery_header("model") == "primary"
    assert client.get_recovery_header("compacted") is not None


@buffered_chat_only
async def test_winning_hedge_reports_only_its_own_edits(harness, start_proxy):
    def get_latency_s(request):
        return 100 if request.input_tokens <= 8000 else 0

    harness.set_scenario(context_window=8000, latency_s=get_latency_s)
    client = await start_proxy(**HEDGE_SETTINGS)
    await client.send_request(client.build_tool_history(40))
    assert client.get_recovery_header("model") == "backup"
    assert client.get_recovery_header("compacted") is None


@buffered_chat_only
async def test_shutdown_waits_for_open_attempt_while_hedge_is_in_backoff(harness, start_proxy):
    harness.set_scenario(latency_s=9)
    harness.fallback_scenario.persistent_fault = UNAVAILABLE_ERROR
    client = await start_proxy(**HEDGE_SETTINGS)
    request = asyncio.create_task(client.send_request())
    await asyncio.sleep(4)
    assert len(harness.fallback_scenario.requests) == 1
    await harness.proxy.in_flight.drain(25)
    assert (await request).text == RESPONSE_TEXT


@buffered_chat_only
async def test_shutdown_ends_request_whose_only_activity_is_hedge_backoff(harness, start_proxy):
    harness.set_scenario(latency_s=3, persistent_fault=UNAVAILABLE_ERROR)
    harness.fallback_scenario.persistent_fault = UNAVAILABLE_ERROR
    client = await start_proxy(**HEDGE_SETTINGS)
    request = asyncio.create_task(expect_sdk_error(client.send_request()))
    await asyncio.sleep(4)
    async with asyncio.timeout(1):
        await harness.proxy.in_flight.drain(25)
        await request
    assert client.get_recovery_header("stop") == "shutdown"


@buffered_chat_only
async def test_fallback_with_side_effects_gets_no_hedged_attempt(harness, start_proxy):
    harness.set_scenario(latency_s=9)
    hosted_tool = {"tools": [{"type": "mcp", "server_label": "shop"}]}
    client = await start_proxy(**HEDGE_SETTINGS, models={"backup": {"set": hosted_tool}})
    await client.send_request()
    assert harness.requested_models == ["primary"]
