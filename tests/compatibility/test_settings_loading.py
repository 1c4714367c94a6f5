"""Released settings load from a file and from environment variables."""

import json
import re
from operator import attrgetter

import pytest

from proxy.config import load_settings
from tests.compatibility.inputs import RELEASED_CONFIG

UNREACHABLE_URL = "http://127.0.0.1:1/v1"
UPSTREAM_OVERRIDE = {"upstream": {"base_url": UNREACHABLE_URL}}

NON_DEFAULT_VALUES = {
    "upstream": {"base_url": "http://127.0.0.1:2/any/path?query=1", "api_key_env": "KEY"},
    "retry": {
        "max_retries": 3,
        "base_delay_ms": 100,
        "max_delay_ms": 1000,
        "jitter_ratio": 0.5,
        "total_wait_budget_s": 60,
        "max_attempts": 8,
        "max_extra_tokens": 1000,
    },
    "output": {
        "default_max_tokens": 8000,
        "escalated_max_tokens": 9000,
        "escalation_factor": 2,
        "max_continuations": 1,
        "deliberate_below": 8,
    },
    "compact": {"keep_tail_messages": 2, "max_reactive_compact": 1, "summary_model": "summarizer"},
    "repair": {"max_recovery": 1},
    "model": {"primary": "a", "fallback": "a,b", "switch_after_consecutive_529": 1, "fallback_on": "quota"},
    "timeout": {"connect_s": 1, "first_output_s": 2, "idle_s": 3},
    "stream": {"hold_tool_calls": False},
    "server": {"host": "::1", "port": 1, "auth_token": "token", "allowed_origins": "http://page.test", "drain_s": 1},
    "server.limits": {
        "max_body_mb": 1,
        "max_buffered_mb": 2,
        "max_in_flight": 3,
        "max_megapixels": 4,
        "caller_idle_s": 5,
    },
    "state": {"redis_url": "redis://127.0.0.1:1"},
    "log": {"level": "warning", "format": "console"},
}


def load_toml(text, directory):
    config_path = directory / "config.toml"
    config_path.write_text(text, encoding="utf-8")
    return load_settings(config_path, UPSTREAM_OVERRIDE)


@pytest.mark.parametrize("section", NON_DEFAULT_VALUES)
def test_key_is_read_from_file_and_environment(section, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "sk-configured")
    monkeypatch.setenv("RECOVERY_UPSTREAM__BASE_URL", UNREACHABLE_URL)
    values = NON_DEFAULT_VALUES[section]
    defaults = load_settings(None, {})
    lines = [f"{section}.{key} = {json.dumps(value)}" for key, value in values.items()]
    settings_from_file = load_toml("\n".join(lines), tmp_path)

    for key, value in values.items():
        path = f"{section}.{key}"
        monkeypatch.setenv("RECOVERY_" + path.replace(".", "__").upper(), str(value))
        get_value = attrgetter(path)
        assert get_value(load_settings(None, {})) != get_value(defaults), key
    assert load_settings(None, UPSTREAM_OVERRIDE) == settings_from_file


def test_released_config_differs_from_defaults_in_three_keys(monkeypatch):
    released_settings = load_settings(RELEASED_CONFIG, UPSTREAM_OVERRIDE)
    # The changelog tells users to set these values to restore the released behavior.
    monkeypatch.setenv("RECOVERY_RETRY__MAX_RETRIES", "5")
    monkeypatch.setenv("RECOVERY_RETRY__MAX_DELAY_MS", "32000")
    monkeypatch.setenv("RECOVERY_RETRY__MAX_ATTEMPTS", "16")
    assert load_settings(None, UPSTREAM_OVERRIDE) == released_settings


def test_commented_examples_in_released_config_load(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-configured")
    config_text = RELEASED_CONFIG.read_text(encoding="utf-8")
    uncommented_text = re.sub(r"^# (?=\w+ = |\[)", "", config_text, flags=re.MULTILINE)
    assert load_toml(uncommented_text, tmp_path).get_profile("llama3").context_window == 8192


def test_environment_accepts_json_tables_and_ignores_empty_values(monkeypatch):
    monkeypatch.setenv("RECOVERY_MODELS", '{"llama*": {"context_window": 8192}}')
    monkeypatch.setenv("RECOVERY_MODEL__FALLBACK", "")  # deploy/compose.yaml sets this variable to an empty string.
    settings = load_settings(None, UPSTREAM_OVERRIDE)
    assert settings.get_profile("llama3").context_window == 8192
    assert settings.model.fallback == ()
