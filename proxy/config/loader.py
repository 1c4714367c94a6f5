"""Load the settings from the file, the environment and the command line, in increasing order of precedence."""

import os
import tomllib
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource, SettingsError

from proxy.config.diagnostics import (
    NO_UPSTREAM_MESSAGE,
    format_suggestion,
    format_syntax_error,
    format_validation_error,
)
from proxy.config.schema import Settings, iter_setting_names
from proxy.core.errors import StartupError
from proxy.core.jsonio import Json

_VARIABLE_PREFIX = "RECOVERY_"


def load_settings(file: Path | None, flags: Json) -> Settings:
    """Return the validated settings. `flags` holds the command-line values, nested like the file.

    Raises `StartupError` with a one-line message that names the source and the key of an invalid value.
    """
    file_values = _read_file(file) if file else {}
    # The sample file has an empty `[upstream]` table, which is valid if providers are configured.
    if file_values.get("upstream") == {}:
        del file_values["upstream"]
    values_by_source = {str(file): file_values, "environment": _read_environment(), "command line": flags}
    merged_values = reduce(_merge_values, values_by_source.values())
    try:
        settings = Settings.model_validate(merged_values)
    except ValidationError as error:
        raise StartupError(format_validation_error(error, values_by_source)) from None
    if not settings.upstreams:
        raise StartupError(NO_UPSTREAM_MESSAGE)
    return settings


def _read_file(file: Path) -> Json:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StartupError(f"{file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{file}: not UTF-8 text; save it with the UTF-8 encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{file}: {format_syntax_error(error)}") from None


def _read_environment() -> Json:
    _check_variable_names()
    try:
        return EnvSettingsSource(Settings, case_sensitive=False)()
    except SettingsError as error:
        raise StartupError(f"environment: {error}; a variable that sets a complete section must be JSON") from None


def _check_variable_names() -> None:
    """Raise `StartupError` for a variable that names an unknown section, or has `_` where `__` is required.

    Any other `RECOVERY_*` variable is ignored, because Kubernetes sets variables such as
    `RECOVERY_PROXY_PORT=tcp://...` for each service.
    """
    nested_names = [f"{_VARIABLE_PREFIX}{name.upper()}" for name in iter_setting_names() if "." in name]
    corrections = {name.replace(".", "_"): name.replace(".", "__") for name in nested_names}
    for variable, value in os.environ.items():
        if not variable.startswith(_VARIABLE_PREFIX):
            continue
        section, delimiter, _ = variable.removeprefix(_VARIABLE_PREFIX).lower().partition("__")
        if delimiter and section not in Settings.model_fields:
            suggestion = format_suggestion(section, Settings.model_fields)
            raise StartupError(f"environment: {variable}: unknown section{suggestion}")
        if variable in corrections and not value.startswith("tcp://"):
            raise StartupError(f"environment: {variable}: unknown setting; did you mean {corrections[variable]}?")


def _merge_values(base: Any, override: Any) -> Any:
    """Merge two tables recursively. If either value is not a table, `override` replaces `base`."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    merged = dict(base)
    for key, value in override.items():
        merged[key] = _merge_values(base.get(key), value)
    return merged
