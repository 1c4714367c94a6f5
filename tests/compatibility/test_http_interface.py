"""The proxy keeps its released paths, request headers and access rules."""

import base64
import re

from tests.compatibility.inputs import REMOTE_CLIENT_HEADERS, start_with_toml


async def test_healthy_sdk_traffic_passes_through_unchanged(harness, start_proxy):
    client = await start_proxy()
    await client.send_request()
    [request] = harness.provider.requests
    assert request.raw_body == client.request_bodies[0]
    assert request.response_body == client.response_body
    assert client.sdk.api_key in str(request.headers)
    assert client.get_recovery_header("outcome") == "clean"
    assert client.get_recovery_header("attempts") == "1"
    assert client.get_recovery_header("model") == "primary"


async def test_paths_with_and_without_v1_use_base_url_and_its_query(harness):
    await start_with_toml(harness, f'upstream.base_url = "{harness.provider.url}/team?version=1"')
    for path in ("/v1/models", "/models", "/v1/files"):
        await harness.request("GET", path)
    targets = [request.target for request in harness.provider.requests]
    assert targets == ["/v1/team/models?version=1", "/v1/team/models?version=1", "/v1/team/files?version=1"]


async def test_token_and_recovery_headers_are_accepted_and_not_forwarded(harness, monkeypatch):
    monkeypatch.setenv("UPSTREAM_API_KEY", "sk-configured")
    await start_with_toml(harness, 'upstream.api_key_env = "UPSTREAM_API_KEY"\nserver.auth_token = "proxy-token"')
    recovery_headers = {
        "x-recovery-token": "proxy-token",
        "x-recovery-disable": "compact",
        "x-recovery-fallback": "backup",
        "x-recovery-max-wait-s": "5",
    }
    await harness.post(headers={"authorization": "Bearer proxy-token"})
    await harness.post(headers={"authorization": "Bearer sk-client"} | recovery_headers)
    upstream_headers = [request.headers for request in harness.provider.requests]
    assert [headers["authorization"] for headers in upstream_headers] == ["Bearer sk-configured"] * 2
    assert not re.search("x-recovery|proxy-token", str(upstream_headers))


async def test_allowed_origin_is_served(harness):
    await start_with_toml(harness, 'server.allowed_origins = ["https://page.test"]')
    response = await harness.post(headers={"origin": "https://page.test"})
    assert response.status == 200
    assert response.headers["access-control-allow-origin"] == "https://page.test"


async def test_only_dashboard_endpoints_require_token_as_password(harness):
    await start_with_toml(harness, 'server.auth_token = "proxy-token"')
    response = await harness.post(headers={"x-recovery-token": "proxy-token"})
    trace_path = f"/recovery/requests/{response.headers['x-recovery-id']}"
    for path in ("/healthz", "/readyz", "/metrics", trace_path):
        assert (await harness.request("GET", path, headers=REMOTE_CLIENT_HEADERS)).status == 200

    basic_auth = {"authorization": f"Basic {base64.b64encode(b'user:proxy-token').decode()}"}
    for path in ("/recovery/", "/recovery/summary", "/recovery/requests"):
        assert (await harness.request("GET", path, headers=REMOTE_CLIENT_HEADERS)).status == 401
        assert (await harness.request("GET", path, headers=REMOTE_CLIENT_HEADERS | basic_auth)).status == 200
