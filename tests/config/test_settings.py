"""Test how settings are loaded from each source, and how invalid values are reported."""

import re
import tomllib
from pathlib import Path

import pytest

from proxy.config import Settings, load_settings
from proxy.config.schema import iter_setting_names
from proxy.core.errors import StartupError

ROOT = Path(__file__).parents[2]
SAMPLE_FILE_TEXT = (ROOT / "config.toml").read_text(encoding="utf-8")
UPSTREAM = {"upstream": {"base_url": "http://127.0.0.1:1/v1"}}


@pytest.fixture
def load_file(tmp_path):
    """Return a function that writes text or bytes to `my.toml` and loads the settings from that file."""

    def write_and_load(content, flags=UPSTREAM):
        path = tmp_path / "my.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(path, flags)

    return write_and_load


def test_sample_file_contains_default_values(load_file):
    assert load_file(SAMPLE_FILE_TEXT) == Settings(**UPSTREAM)


def test_sample_file_has_valid_example_of_every_setting():
    uncommented_text = re.sub(r"^# (?=\w+ = |\[)", "", SAMPLE_FILE_TEXT, flags=re.MULTILINE)
    Settings(**tomllib.loads(uncommented_text))
    for name in iter_setting_names():
        key = name.rpartition(".")[2]
        assert re.search(rf"\b{key}(?: =|[].])", uncommented_text), f"{name} has no example"


def test_flags_override_environment_and_environment_overrides_file(load_file, monkeypatch):
    monkeypatch.setenv("RECOVERY_RETRY__MAX_RETRIES", "2")
    monkeypatch.setenv("RECOVERY_SERVER__PORT", "2")
    monkeypatch.setenv("RECOVERY_PROXY_PORT", "tcp://injected-by-kubernetes")
    content = "retry = { max_retries = 1, base_delay_ms = 1 }\nserver.port = 1"
    settings = load_file(content, UPSTREAM | {"server": {"port": 3}})
    assert settings.retry.base_delay_ms == 1
    assert settings.retry.max_retries == 2
    assert settings.server.port == 3


def test_openai_base_url_is_not_used_as_upstream(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:2/v1")
    with pytest.raises(StartupError, match="no upstream"):
        load_settings(None, {})


@pytest.mark.parametrize("value", ["a, b", '["a", {"model": "b"}]'])
def test_environment_sets_lists_and_tables_without_file(monkeypatch, value):
    monkeypatch.setenv("RECOVERY_UPSTREAM__BASE_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("RECOVERY_MODEL__FALLBACK", value)
    monkeypatch.setenv("RECOVERY_MODEL__PRIMARY", "4.1")
    monkeypatch.setenv("RECOVERY_SERVER__AUTH_TOKEN", "12345")
    monkeypatch.setenv("RECOVERY_SERVER__LIMITS__MAX_BODY_MB", "8")
    monkeypatch.setenv("RECOVERY_MODELS", '{"Qwen*": {"context_window": 8192}}')
    settings = load_settings(None, {})
    assert [entry.model for entry in settings.model.fallback] == ["a", "b"]
    assert settings.model.primary == "4.1"
    assert settings.get_profile("Qwen3").context_window == 8192
    assert settings.server.limits.max_body_mb == 8
    assert settings.server.auth_token.get_secret_value() == "12345"


@pytest.mark.parametrize(
    "content",
    [
        b'\xef\xbb\xbf[retry]\r\nmax_retries = 2\r\n[log]\r\nlevel = "error"',
        b'[retry]\nmax_retries = "2"\n[log]\nlevel = "ERROR"\n',
        b'\n  [retry]\n\tmax_retries = 2.0  \n[log]\nlevel = "error"\n\n',
    ],
)
def test_file_formatting_does_not_change_settings(load_file, content):
    assert load_file(content) == Settings(**UPSTREAM, retry={"max_retries": 2}, log={"level": "error"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[retry]\nmax_retrys = 2", "'retry.max_retrys': unknown setting; did you mean retry.max_retries?"),
        ("[Retry]\nmax_retries = 2", "'Retry': unknown setting; did you mean retry?"),
        ("[retry]\nMAX_RETRIES = 2", "did you mean retry.max_retries?"),
        ("max_retries = 2", "did you mean retry.max_retries?"),
        ("[retry]\nmax_retries = -1", "retry.max_retries: must be greater than or equal to 0"),
        ("[retry]\nmax_retries = true", "retry.max_retries: must be a number"),
        ("[retry]\njitter_ratio = nan", "retry.jitter_ratio: must be"),
        ("[model]\ncontext_window = 9", 'did you mean models."NAME".context_window?'),
        ("[models]\ncontext_window = 9", 'go under [models."NAME"]'),
        ("[models.gpt-4.1]\ncontext_window = 9", "with the name in quotes"),
        ("retry = 5", "retry: must be a table"),
        ('[model]\nfallback_on = ["auth"]', "model.fallback_on: must be one of"),
        ('[model]\nfallback = [{base_url = "example.test"}]', "model.fallback.base_url: must be an http"),
        ('[models."a"]\ndisable = ["compat"]', "models.a.disable: must be 'retry'"),
        ('[upstream]\napi_key_env = "sk-secret"', "upstream.api_key_env: must be the name of an environment variable"),
        ("[retry\n", "not valid TOML"),
        ("[retry", "not valid TOML"),
        ("[retry]\nmax_retries =\u00a02", "(at line 2, column 14); found U+00A0 (NO-BREAK SPACE)"),
        ("[log]\nlevel = \u201cinfo\u201d", "found U+201C (LEFT DOUBLE QUOTATION MARK)"),
        ("[retry]".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_file_value_is_reported_with_file_and_key(load_file, content, message):
    with pytest.raises(StartupError, match=r"my\.toml") as exception_info:
        load_file(content)
    assert message in str(exception_info.value)
    assert "sk-secret" not in str(exception_info.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("RECOVERY_RETRY__MAX_RETRIES", "environment: retry.max_retries: must be a valid integer"),
        ("RECOVERY_RETRY__MAXRETRIES", "did you mean retry.max_retries?"),
        ("RECOVERY_RETYR__MAX_RETRIES", "did you mean retry?"),
        ("RECOVERY_RETRY_MAX_RETRIES", "did you mean RECOVERY_RETRY__MAX_RETRIES?"),
        ("RECOVERY_RETRY", "environment: "),
    ],
)
def test_invalid_environment_variable_is_reported(load_file, monkeypatch, name, message):
    monkeypatch.setenv(name, "NOT_SET")
    with pytest.raises(StartupError, match=re.escape(message)):
        load_file(SAMPLE_FILE_TEXT)
