"""Read API keys from environment variables and files. A missing or invalid key raises `StartupError`."""

import os
from pathlib import Path

from proxy.core.errors import StartupError
from proxy.routing.targets import ApiKey

_MAX_KEY_FILE_CHARS = 1 << 14


def read_key_variable(name: str) -> ApiKey:
    value = os.environ.get(name, "").strip()
    if not value:
        raise StartupError(f"api_key_env names {name}, but that environment variable is not set")
    return _build_key(name, value)


def read_key_file(path: Path) -> ApiKey:
    try:
        with path.expanduser().open(encoding="utf-8-sig", errors="replace") as file:
            value = file.read(_MAX_KEY_FILE_CHARS).strip()
    except OSError as error:
        raise StartupError(f"api_key_file names {path}: {error.strerror}") from None
    if not value:
        raise StartupError(f"api_key_file names {path}, but that file is empty")
    return _build_key(str(path), value)


def _build_key(name: str, value: str) -> ApiKey:
    if not (value.isascii() and value.isprintable()):
        raise StartupError(f"the key in {name} contains a character that is invalid in an HTTP header")
    return ApiKey(name, value.encode())
