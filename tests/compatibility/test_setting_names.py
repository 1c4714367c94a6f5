"""Every released settings key and every released choice of value still exists."""

import pytest

from proxy.config import Settings
from tests.compatibility.names import find_missing_names

PROVIDER_KEYS = "base_url api_key_env api_key_file apis local"
FALLBACK_KEYS = "model base_url api_key_env apis local"
RELEASED_KEYS = {
    "upstream": PROVIDER_KEYS,
    "providers": f"{PROVIDER_KEYS} models",
    "retry": "max_retries base_delay_ms max_delay_ms jitter_ratio total_wait_budget_s max_attempts max_extra_tokens",
    "output": "default_max_tokens escalated_max_tokens escalation_factor max_continuations deliberate_below",
    "compact": "keep_tail_messages max_reactive_compact summary_model report_original_size",
    "repair": "max_recovery",
    "model": "primary fallback switch_after_consecutive_529 fallback_on",
    "model.fallback": FALLBACK_KEYS,
    "models": """
        fallback context_window max_output_tokens continue_with disable first_output_s idle_s hedge_after_s set drop
        input_price output_price cache_read_price cache_write_price
    """,
    "models.fallback": FALLBACK_KEYS,
    "errors": "status contains category",
    "timeout": "connect_s first_output_s idle_s",
    "hedge": "after_s to share",
    "stream": "hold_tool_calls",
    "server": "host port auth_token allowed_origins drain_s",
    "server.limits": "max_body_mb max_buffered_mb max_in_flight max_megapixels caller_idle_s",
    "state": "redis_url",
    "log": "level format provider_messages",
}
RELEASED_PRESETS = "openai anthropic gemini deepseek mistral xai groq openrouter together ollama"
UPSTREAM = {"base_url": "http://127.0.0.1:1/v1"}


@pytest.fixture(scope="module")
def settings_dump():
    """Return settings that contain one instance of every optional table, as `recovery-proxy check` dumps them."""
    settings = Settings(
        upstream=UPSTREAM,
        providers={"example": UPSTREAM},
        model={"fallback": ["backup"]},
        models={"example": {"fallback": ["backup"]}},
        errors=[{"contains": "is busy", "category": "overloaded"}],
    )
    return settings.model_dump(mode="json")


@pytest.mark.parametrize("section", RELEASED_KEYS)
def test_released_settings_keys_exist(settings_dump, section):
    table = settings_dump
    for name in section.split("."):
        table = table[name]
        table = table[0] if isinstance(table, list) else table.get("example", table)
    assert not find_missing_names(RELEASED_KEYS[section], table)


def test_released_choices_are_accepted():
    Settings(upstream=UPSTREAM | {"apis": ["chat", "responses", "messages"]})
    for hedge_target in ("same", "fallback"):
        Settings(upstream=UPSTREAM, hedge={"to": hedge_target})
    for level in ("debug", "info", "warning", "error"):
        Settings(upstream=UPSTREAM, log={"level": level})
    for log_format in ("auto", "json", "console"):
        Settings(upstream=UPSTREAM, log={"format": log_format})


def test_released_presets_exist():
    for name in RELEASED_PRESETS.split():
        settings = Settings(providers={name: UPSTREAM})
        assert settings.providers[name].apis, name
