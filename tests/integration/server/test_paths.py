"""The proxy maps the request path to a path below the upstream base URL."""

import pytest
from yarl import URL

from proxy.mock_provider import HttpError, StreamFault
from tests.integration.server.raw_http import parse_status, send_raw_request
from tests.support.frames import parse_events
from tests.support.harness import CHAT_REQUEST, RESPONSE_TEXT


@pytest.mark.parametrize(
    ("base_path", "path", "expected_target"),
    [
        ("/v1", "/v1/chat/completions", "/v1/chat/completions"),
        ("/v1", "/chat/completions", "/v1/chat/completions"),
        ("", "/v1/models", "/models"),
        ("/v1beta/openai/", "/v1/files/a%2Fb%20c?x=%26&y=", "/v1beta/openai/files/a%2Fb%20c?x=%26&y="),
        ("/api?version=7", "/v1/models?after=x", "/api/models?version=7&after=x"),
        ("/v1", "/v1beta/models", "/v1/v1beta/models"),
        ("", "//example.test/models", "//example.test/models"),
    ],
)
async def test_path_and_query_are_joined_to_base_url(harness, base_path, path, expected_target):
    await harness.start_proxy(upstream={"base_url": harness.provider.url.removesuffix("/v1") + base_path})
    async with harness.http.post(URL(harness.url + path, encoded=True), json=CHAT_REQUEST):
        assert harness.provider.requests[0].target == expected_target


@pytest.mark.parametrize(
    "target_template",
    ["/v1/../admin", "/v1/%2e%2E/admin", "/v1/a/%252e%252e/b", "/v1/..%5cadmin", "/v1/./a", "{provider_url}/models"],
)
async def test_dot_segments_and_absolute_targets_are_rejected(harness, target_template):
    await harness.start_proxy()
    target = target_template.format(provider_url=harness.provider.url)
    request = f"GET {target} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n"
    response = await send_raw_request(harness, request.encode())
    assert parse_status(response) == 400
    assert b"invalid_path" in response
    assert harness.provider.requests == []


@pytest.mark.parametrize("prefix", ["/openai/deployments/primary", "/openai/v1", "/openai", "/api/v1"])
async def test_path_with_provider_prefix_is_retried_and_resumed(harness, prefix):
    scenario = harness.set_scenario(faults=[HttpError(500), StreamFault("eof", after_tokens=50)])
    await harness.start_proxy()
    path = f"{prefix}/chat/completions?api-version=7"
    response = await harness.post(CHAT_REQUEST | {"stream": True}, path)
    deltas = [chunk["choices"][0]["delta"] for chunk in parse_events(response.data)]
    assert "".join(delta.get("content") or "" for delta in deltas) == RESPONSE_TEXT
    assert {request.target for request in scenario.requests} == {f"/v1{path}"}


async def test_azure_fallback_replaces_deployment_in_path(harness):
    other_provider = await harness.add_provider()
    for provider in (harness.provider, other_provider):
        provider.default_scenario.persistent_fault = HttpError(429, "Out of credits.")
    await harness.start_proxy(model={"fallback": [{"model": "other", "base_url": other_provider.url}, "backup"]})
    response = await harness.post(CHAT_REQUEST | {"model": "ignored"}, "/openai/deployments/main/chat/completions")
    assert [request.target for request in harness.provider.requests] == [
        "/v1/openai/deployments/main/chat/completions",
        "/v1/openai/deployments/backup/chat/completions",
    ]
    assert [request.target for request in other_provider.requests] == ["/v1/chat/completions"]
    assert response.headers["x-recovery-model"] == "backup"


async def test_browser_paths_are_not_forwarded(harness):
    await harness.start_proxy()
    root_response = await harness.request("GET", "/", headers={"accept": "text/html"})
    assert root_response.url.path == "/recovery/"
    assert (await harness.request("GET", "/favicon.ico")).status == 404
    assert harness.provider.requests == []
