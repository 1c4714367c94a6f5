"""Errors that the proxy generates keep their released status and code."""

import asyncio

import pytest

from proxy.mock_provider import RawResponse, StreamFault
from tests.compatibility.inputs import LONG_HISTORY, REMOTE_CLIENT_HEADERS, start_with_toml
from tests.compatibility.names import find_missing_names
from tests.support.harness import CHAT_REQUEST
from tests.support.proxy_output import filter_events, parse_error

WEBSOCKET_HEADERS = {"connection": "upgrade", "upgrade": "websocket"}
INCOMPLETE_JSON = RawResponse([b'{"choices": ['], headers={"content-type": "application/json"})


@pytest.mark.parametrize(
    ("path", "headers", "settings", "expected_error"),
    [
        ("/v1/models", {"x-recovery-disable": "nonsense"}, "", (400, "invalid_recovery_header")),
        ("/v1/a/%252e%252e/b", {}, "", (400, "invalid_path")),
        ("/recovery/requests?outcome=fine", {}, "", (400, "invalid_filter")),
        ("/v1/models", {}, 'server.auth_token = "proxy-token"', (401, "invalid_proxy_token")),
        ("/v1/models", {"origin": "https://page.test"}, "", (403, "origin_not_allowed")),
        ("/v1/models", {"host": "page.test"}, "", (403, "host_not_allowed")),
        ("/recovery/summary", REMOTE_CLIENT_HEADERS, "", (403, "token_required")),
        ("/recovery/requests/unknown", {}, "", (404, "trace_not_found")),
        ("/recovery/unknown", {}, "", (404, "unknown_route")),
        ("/v1/responses", WEBSOCKET_HEADERS, "", (426, "websocket_not_supported")),
    ],
)
async def test_rejected_request_returns_released_code(harness, path, headers, settings, expected_error):
    await start_with_toml(harness, settings)
    assert parse_error(await harness.request("GET", path, headers=headers)) == expected_error


@pytest.mark.parametrize(
    ("request_fields", "settings", "expected_error"),
    [
        (LONG_HISTORY, "server.limits.max_body_mb = 0.01", (413, "request_too_large")),
        ({}, "server.limits.max_body_mb = 0.001", (413, "reply_too_large")),
        (LONG_HISTORY, "server.limits.max_buffered_mb = 0.01", (503, "proxy_overloaded")),
    ],
)
async def test_exceeded_limit_returns_released_code(harness, request_fields, settings, expected_error):
    await start_with_toml(harness, settings)
    assert parse_error(await harness.post(CHAT_REQUEST | request_fields)) == expected_error


@pytest.mark.parametrize(
    ("fault", "expected_error"),
    [
        (StreamFault("reset"), (502, "upstream_network")),
        (StreamFault("stall"), (504, "upstream_timeout")),
        (INCOMPLETE_JSON, (502, "upstream_server_error")),
    ],
)
async def test_upstream_failure_without_error_body_returns_released_code(harness, fault, expected_error):
    harness.set_scenario(persistent_fault=fault)
    await start_with_toml(harness, "retry.max_retries = 0")
    assert parse_error(await harness.post()) == expected_error


async def test_unrouted_model_returns_model_not_found(harness):
    providers = {"example": {"base_url": harness.provider.url, "models": ["other"]}}
    await harness.start_proxy(upstream=None, providers=providers)
    assert parse_error(await harness.post()) == (404, "model_not_found")


async def test_stalled_request_body_returns_request_timeout(harness):
    async def generate_stalled_body():
        yield b"{"
        await asyncio.sleep(600)

    await harness.start_proxy()
    response = await harness.request("POST", "/v1/chat/completions", data=generate_stalled_body())
    assert parse_error(response) == (408, "request_timeout")


async def test_internal_error_is_reported_in_response_and_log(harness, log_events, monkeypatch):
    await harness.start_proxy()
    monkeypatch.setattr("proxy.upstream.http.client.UpstreamClient.send", None)
    response = await harness.post()
    assert parse_error(response) == (500, "proxy_error")
    assert response.headers["x-recovery-stop"] == "proxy_error"
    [event] = filter_events(log_events, "proxy_error")
    assert not find_missing_names("request_id error where", event)
    log_events.remove(event)  # The `log_events` fixture fails a test that leaves this event in the log.
