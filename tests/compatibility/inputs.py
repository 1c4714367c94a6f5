"""Settings, request fields and provider errors that several compatibility test modules use."""

import tomllib
from pathlib import Path

from proxy.mock_provider import HttpError

RELEASED_CONFIG = Path(__file__).with_name("config-0.1.0.toml")

QUOTA_ERROR = HttpError(402, "Your credit balance is too low.", "insufficient_quota")
AUTH_ERROR = HttpError(401, "Incorrect API key provided.", "invalid_api_key")

STREAM = {"stream": True}
LOW_OUTPUT_LIMIT = {"max_tokens": 100}
LONG_HISTORY = {
    "messages": [
        {"role": "user", "content": "Begin."},
        *[{"role": "assistant", "content": "Some words. " * 200}, {"role": "user", "content": "Go on."}] * 30,
    ]
}
# The proxy treats a request with this header as coming from another host.
REMOTE_CLIENT_HEADERS = {"x-forwarded-for": "another-host"}


async def start_with_toml(harness, settings_toml=""):
    """Start the proxy with settings in the TOML form that the documentation shows."""
    await harness.start_proxy(**tomllib.loads(settings_toml))
