"""These tests check when the proxy reuses an idle upstream connection."""

import asyncio

from aiohttp import web

from proxy.mock_provider import StreamFault
from tests.support.harness import CHAT_REQUEST, RESPONSE_TEXT, buffered_only, get_loop_time
from tests.support.sockets import serve_upstream


async def test_idle_connection_is_reused_unless_request_has_side_effects(harness):
    peer_addresses = []

    async def handle_request(request):
        peer_addresses.append(request.transport.get_extra_info("peername"))
        return web.json_response({"choices": [{"message": {"content": "Hi"}}]})

    side_effect_request = CHAT_REQUEST | {"tools": [{"type": "mcp"}]}
    async with serve_upstream(handle_request) as url:
        await harness.start_proxy(upstream={"base_url": url})
        for body in (CHAT_REQUEST, CHAT_REQUEST, side_effect_request, CHAT_REQUEST):
            await harness.post(body)
            await asyncio.sleep(35)
    assert [address == peer_addresses[0] for address in peer_addresses] == [True, True, False, True]


@buffered_only
async def test_stale_connection_is_replaced_without_delay_or_recorded_failure(harness, start_proxy):
    scenario = harness.set_scenario(faults=[None, StreamFault("reset")])
    client = await start_proxy()
    await client.send_request()
    started_at = get_loop_time()
    result = await client.send_request()
    assert result.text == RESPONSE_TEXT
    assert result.model == "primary"
    assert round(get_loop_time() - started_at) == 0
    assert client.get_recovery_header("outcome") == "clean"
    assert len(scenario.requests) == 3
