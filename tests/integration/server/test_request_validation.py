"""The proxy rejects invalid recovery headers, unsupported upgrades and requests that loop back to it."""

import json

import pytest

from proxy.core.errors import StartupError
from tests.integration.server.raw_http import CHAT_POST_PREFIX, parse_status, send_raw_request
from tests.support.harness import CHAT_REQUEST
from tests.support.processes import find_free_port
from tests.support.proxy_output import parse_error


@pytest.mark.parametrize(
    ("name", "value"),
    [("x-recovery-disable", "retyr"), ("x-recovery-max-wait-s", "nan"), ("x-recovery-max-wait-s", "-1")],
)
async def test_invalid_recovery_header_is_named_in_error(harness, name, value):
    await harness.start_proxy()
    response = await harness.post(headers={name: value})
    assert parse_error(response) == (400, "invalid_recovery_header")
    assert name.encode() in response.data


async def test_websocket_upgrade_is_rejected_with_426(harness):
    await harness.start_proxy()
    response = await harness.request("GET", "/v1/responses", headers={"connection": "upgrade", "upgrade": "websocket"})
    assert parse_error(response) == (426, "websocket_not_supported")


async def test_http2_upgrade_is_ignored_and_request_is_served(harness):
    await harness.start_proxy()
    body = json.dumps(CHAT_REQUEST).encode()
    upgrade_headers = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAA\r\n"
    request = CHAT_POST_PREFIX + upgrade_headers + b"content-length: %d\r\n\r\n%b" % (len(body), body)
    assert parse_status(await send_raw_request(harness, request)) == 200
    assert harness.provider.requests[0].raw_body == body


async def test_upstream_url_of_proxy_itself_fails_startup(harness):
    port = find_free_port()
    with pytest.raises(StartupError, match="the proxy itself"):
        await harness.start_proxy(upstream={"base_url": f"http://localhost:{port}/v1"}, server={"port": port})


async def test_request_loop_between_two_proxies_is_detected(harness):
    second_port = find_free_port()
    first_proxy = await harness.start_proxy(upstream={"base_url": f"http://127.0.0.1:{second_port}/v1"})
    await harness.start_proxy(upstream={"base_url": first_proxy.url}, server={"port": second_port})
    assert parse_error(await harness.post()) == (508, "loop_detected")
