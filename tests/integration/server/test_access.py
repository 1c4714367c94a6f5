"""The proxy checks the token, the Origin header and the Host header before it serves a request."""

import base64
import json

import pytest

from proxy.core.errors import StartupError
from proxy.mock_provider import HttpError
from tests.support.harness import (
    expect_sdk_error,
)
from tests.support.processes import find_free_port
from tests.support.proxy_output import parse_error

TOKEN_SETTINGS = {"auth_token": "proxy-token"}
TOKEN_HEADERS = {"x-recovery-token": "proxy-token"}
REMOTE_CLIENT_HEADERS = {"x-forwarded-for": "another-host"}


async def test_configured_key_on_public_address_requires_auth_token(harness, monkeypatch):
    monkeypatch.setenv("FALLBACK_KEY", "sk-fallback")
    with pytest.raises(StartupError, match=r"server\.auth_token"):
        await harness.start_proxy(server={"host": "0.0.0.0"}, model={"fallback": [{"api_key_env": "FALLBACK_KEY"}]})


async def test_token_is_required_and_never_forwarded(harness, api):
    await harness.start_proxy(server=TOKEN_SETTINGS)
    error = await expect_sdk_error(harness.create_client(api, key="wrong").send_request())
    assert error.status_code == 401

    await harness.create_client(api, key="proxy-token").send_request()
    await harness.create_client(api, key="sk-client").send_request(headers=TOKEN_HEADERS)
    token_as_key, token_in_header = harness.provider.requests
    assert "proxy-token" not in str(token_as_key.headers)
    assert "proxy-token" not in str(token_in_header.headers)
    assert "sk-client" in str(token_in_header.headers)


@pytest.mark.parametrize(
    ("headers", "expected_code"),
    [
        ({"origin": "https://page.test"}, "origin_not_allowed"),
        ({"origin": "null"}, "origin_not_allowed"),
        ({"origin": "http://localhost:1"}, "origin_not_allowed"),
        ({"sec-fetch-site": "cross-site"}, "origin_not_allowed"),
        ({"host": "page.test"}, "host_not_allowed"),
        ({"host": "127.0.0.1.page.test:80", "origin": "http://127.0.0.1.page.test:80"}, "host_not_allowed"),
    ],
)
async def test_request_from_other_web_origin_is_rejected(harness, headers, expected_code):
    await harness.start_proxy()
    assert parse_error(await harness.post(headers=headers)) == (403, expected_code)
    assert harness.provider.requests == []
    if "sec-fetch-site" not in headers:
        assert parse_error(await harness.request("GET", "/recovery/requests", headers=headers)) == (403, expected_code)


async def test_same_origin_and_allowed_origins_are_served(harness):
    await harness.start_proxy(server={"allowed_origins": ["https://page.test/"]})
    origin_headers = {"origin": "https://page.test"}
    preflight_headers = origin_headers | {"access-control-request-method": "POST"}
    preflight_response = await harness.request("OPTIONS", "/v1/responses", headers=preflight_headers)
    for response in (preflight_response, await harness.post(headers=origin_headers)):
        assert response.status == 200
        assert response.headers["access-control-allow-origin"] == "https://page.test"
    for headers in ({"origin": harness.url}, {"host": "[::1]:80"}, {"host": "LocalHost"}):
        assert (await harness.post(headers=headers)).status == 200


@pytest.mark.parametrize("path", ["/recovery/", "/recovery/requests", "/recovery/summary"])
async def test_dashboard_endpoint_requires_token_from_remote_client(harness, path):
    await harness.start_proxy(server=TOKEN_SETTINGS)
    basic_auth = {"authorization": f"Basic {base64.b64encode(b'user:proxy-token').decode()}"}
    assert (await harness.request("GET", path)).status == 200
    assert (await harness.request("GET", path, headers=REMOTE_CLIENT_HEADERS)).status == 401
    assert (await harness.request("GET", path, headers=REMOTE_CLIENT_HEADERS | basic_auth)).status == 200


async def test_provider_message_in_trace_requires_dashboard_access(harness):
    harness.set_scenario(persistent_fault=HttpError(400, "A private message."))
    await harness.start_proxy(server=TOKEN_SETTINGS, log={"provider_messages": True})
    response = await harness.post(headers=TOKEN_HEADERS)
    trace_path = f"/recovery/requests/{response.headers['x-recovery-id']}"

    async def fetch_message(headers):
        trace_response = await harness.request("GET", trace_path, headers=headers)
        return json.loads(trace_response.data)["steps"][0]["call"]["message"]

    assert await fetch_message(REMOTE_CLIENT_HEADERS) is None
    assert await fetch_message(REMOTE_CLIENT_HEADERS | TOKEN_HEADERS) == "A private message."
    assert await fetch_message({}) == "A private message."


@pytest.mark.parametrize(("server_settings", "expected_status"), [(TOKEN_SETTINGS, 401), ({}, 403)])
@pytest.mark.parametrize(("accept", "content_type"), [("text/html,*/*", "text/html"), ("*/*", "application/json")])
async def test_dashboard_rejection_explains_password(harness, server_settings, expected_status, accept, content_type):
    await harness.start_proxy(server=server_settings)
    response = await harness.request("GET", "/recovery/", headers=REMOTE_CLIENT_HEADERS | {"accept": accept})
    assert response.status == expected_status
    assert response.content_type == content_type
    assert b"password" in response.data
    assert b"server.auth_token" in response.data
    assert ("www-authenticate" in response.headers) == (expected_status == 401)


async def test_health_endpoints_ignore_upstream_token_and_host(harness):
    await harness.start_proxy(upstream={"base_url": f"http://127.0.0.1:{find_free_port()}"}, server=TOKEN_SETTINGS)
    for path in ("/healthz", "/readyz"):
        assert (await harness.request("GET", path, headers={"host": "a-pod"})).status == 200
