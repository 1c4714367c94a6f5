"""These tests check which SDKs `recovery-proxy run` redirects to the proxy."""

import pytest

from proxy.adapters import APIS_BY_NAME
from proxy.cli.run import select_sdk_vendors
from proxy.config import Settings
from proxy.routing.router import Router

LOCAL_UPSTREAM = {"base_url": "http://127.0.0.1:1/v1"}


@pytest.mark.parametrize(
    ("upstream", "program", "has_anthropic_key", "expected_vendors"),
    [
        ({"base_url": "openai"}, "claude", True, ["OPENAI"]),
        ({"base_url": "https://gateway.example/v1", "apis": ["messages"]}, "python", True, ["ANTHROPIC"]),
        ({"base_url": "openai", "api_key_env": "PROXY_KEY"}, "python", True, ["OPENAI", "ANTHROPIC"]),
        (LOCAL_UPSTREAM, "python", False, ["OPENAI", "ANTHROPIC"]),
        (LOCAL_UPSTREAM, "python", True, ["OPENAI"]),
        (LOCAL_UPSTREAM, "/usr/bin/claude", True, ["OPENAI", "ANTHROPIC"]),
    ],
)
def test_sdk_is_redirected_only_when_safe(monkeypatch, upstream, program, has_anthropic_key, expected_vendors):
    monkeypatch.setenv("PROXY_KEY", "sk-proxy")
    if has_anthropic_key:
        monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-anthropic")
    else:
        monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    router = Router(Settings(upstream=upstream), APIS_BY_NAME)
    assert select_sdk_vendors(router, program) == expected_vendors


@pytest.mark.parametrize(
    ("key", "expected_vendors"),
    [("", ["OPENAI", "ANTHROPIC"]), ("sk-ant-1", ["OPENAI", "ANTHROPIC"]), ("sk-proj-1", ["ANTHROPIC"])],
)
def test_openai_sdk_is_redirected_to_anthropic_unless_it_has_openai_key(monkeypatch, key, expected_vendors):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    router = Router(Settings(upstream={"base_url": "anthropic"}), APIS_BY_NAME)
    assert select_sdk_vendors(router, "python") == expected_vendors
