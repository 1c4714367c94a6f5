"""A reload applies new settings to new requests, while requests in flight finish with the old settings."""

import asyncio
import gc
import signal
import weakref

import pytest

from proxy.config import Settings
from proxy.core.errors import StartupError
from tests.support.harness import (
    REMOTE_UPSTREAM,
    RESPONSE_TEXT,
    streaming_only,
)
from tests.support.metrics import get_metric
from tests.support.processes import run_proxy_process

UNREACHABLE_URL = "http://127.0.0.1:1/v1"


async def reload_settings(harness, upstream=None, **sections):
    """Reload with the settings `sections`. `upstream` overrides keys of the default `[upstream]` table."""
    sections["upstream"] = {"base_url": harness.provider.url} | (upstream or {})
    sections.setdefault("server", {"port": 0})
    await harness.proxy.reload(lambda: Settings(**sections))


def read_invalid_settings():
    raise StartupError("config.toml: line 1 is not TOML")


@streaming_only
async def test_open_stream_finishes_with_old_key_while_new_request_uses_new_key(harness, start_proxy, tmp_path):
    scenario = harness.set_scenario(token_interval_s=0.1)
    key_path = tmp_path / "key"
    key_path.write_text("sk-old")
    upstream = {"api_key_file": str(key_path)}
    client = await start_proxy(upstream=upstream)
    stream_task = asyncio.create_task(client.send_request())
    await asyncio.sleep(2)
    old_upstream_client = harness.proxy.services.client

    key_path.write_text("sk-new")
    await reload_settings(harness, upstream)
    await harness.post()
    assert (await stream_task).text == RESPONSE_TEXT
    old_headers, new_headers = [str(request.headers) for request in scenario.requests]
    assert "sk-old" in old_headers
    assert "sk-new" not in old_headers
    assert "sk-new" in new_headers
    assert "sk-old" not in new_headers

    await asyncio.sleep(2)
    assert [transport._connector.closed for transport in old_upstream_client._pooled_transports.values()] == [True]
    assert harness.proxy.services.tasks == set()


async def test_metric_reports_whether_last_reload_failed(harness):
    await harness.start_proxy()
    assert await get_metric(harness, "recovery_reload_failed") == 0
    await harness.proxy.reload(read_invalid_settings)
    assert await get_metric(harness, "recovery_reload_failed") == 1
    await reload_settings(harness)
    assert await get_metric(harness, "recovery_reload_failed") == 0


async def test_probe_started_by_old_request_after_reload_finishes(harness):
    sections = {"upstream": REMOTE_UPSTREAM, "model": {"fallback": "backup"}}
    scenario = harness.set_scenario(latency_s=18)
    await harness.start_proxy(**sections)
    slow_request = asyncio.create_task(harness.post())
    await asyncio.sleep(1)
    await reload_settings(harness, **sections)
    await asyncio.sleep(15)
    slow_request.cancel()
    await asyncio.sleep(20)
    [probe] = scenario.probes
    assert (await harness.post()).headers["x-recovery-model"] == "primary"
    assert not probe.was_disconnected


async def test_replaced_upstream_clients_are_freed(harness):
    await harness.start_proxy()
    upstream_clients = weakref.WeakSet()
    for _ in range(5):
        await reload_settings(harness)
        upstream_clients.add(harness.proxy.services.client)
        # Promote live objects to the oldest generation, which is rarely collected. Real traffic has the same effect.
        gc.collect(1)
        await asyncio.sleep(2)
    assert len(upstream_clients) <= 2


@pytest.mark.parametrize("changed_setting", ["key", "api_key_file", "base_url"])
async def test_response_id_from_before_reload_is_routed_with_new_settings(harness, tmp_path, changed_setting):
    def configure_providers(provider, file_name, key):
        key_path = tmp_path / file_name
        key_path.write_text(key)
        return {"lab": {"base_url": provider.url, "api_key_file": str(key_path)}}

    await harness.start_proxy(providers=configure_providers(harness.provider, "key", "sk-old"))
    client = harness.create_client("responses")
    first_result = await client.send_request(model="lab:primary")

    provider = await harness.add_provider() if changed_setting == "base_url" else harness.provider
    file_name = "other" if changed_setting == "api_key_file" else "key"
    providers = configure_providers(provider, file_name, "sk-new")
    await reload_settings(harness, {"base_url": UNREACHABLE_URL}, providers=providers)
    await client.send_request(model="lab:primary", previous_response_id=first_result.id)
    assert provider.requests[-1].headers["authorization"] == "Bearer sk-new"


@pytest.mark.parametrize(
    ("run_reload", "expected_reason"),
    [
        (lambda harness: harness.proxy.reload(read_invalid_settings), "not TOML"),
        (lambda harness: reload_settings(harness, {"api_key_file": "missing.key"}), "missing.key"),
        (lambda harness: reload_settings(harness, {"api_key_file": "no\0name"}), "an unexpected ValueError"),
        (
            lambda harness: reload_settings(harness, server={"port": 0, "host": "0.0.0.0"}),
            "server.host needs a restart",
        ),
        (lambda harness: reload_settings(harness, {"base_url": harness.url}), "the proxy itself"),
    ],
    ids=["invalid_file", "missing_key_file", "unexpected_error", "changed_host", "upstream_is_proxy"],
)
async def test_failed_reload_is_logged_and_keeps_old_settings(harness, log_events, run_reload, expected_reason):
    proxy = await harness.start_proxy()
    old_services = proxy.services
    await run_reload(harness)
    [event] = log_events
    assert event["event"] == "reload_failed"
    assert expected_reason in event["reason"]
    assert proxy.services is old_services
    assert (await harness.post()).status == 200


@pytest.mark.real_time
async def test_sighup_reloads_config_file(harness, tmp_path):
    async def fetch_error_code():
        return (await harness.get_json("/v1/models"))["error"]["code"]

    config_path = tmp_path / "config.toml"
    config_path.write_text("[retry]\nmax_retries = 0\n")
    with run_proxy_process("--upstream", UNREACHABLE_URL, "--config", str(config_path)) as process:
        harness.url = process.url
        assert await fetch_error_code() == "upstream_network"
        config_path.write_text('[retry]\nmax_retries = 0\n[server]\nauth_token = "new"\n')
        process.send_signal(signal.SIGHUP)
        async with asyncio.timeout(30):
            while await fetch_error_code() != "invalid_proxy_token":
                assert process.poll() is None
                await asyncio.sleep(0.05)
