"""Annotated types validate and convert the values of settings.

A validator's error message is shown after the setting's name. It never contains the value, which may be a secret.
"""

import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, SecretStr
from pydantic_settings import NoDecode

from proxy.core import jsonio
from proxy.core.enums import TRANSIENT_CATEGORIES, Action, FailureCategory

# The provider name under which the `[upstream]` section is listed.
DEFAULT_UPSTREAM_NAME = "upstream"
FALLBACK_CATEGORIES = TRANSIENT_CATEGORIES | {
    FailureCategory.QUOTA,
    FailureCategory.MODEL_UNAVAILABLE,
    FailureCategory.CONTEXT_OVERFLOW,
}

# A longer value is probably an API key that was entered instead of the name of its variable.
_MAX_VARIABLE_NAME_CHARS = 64


def _is_http_url(value: str) -> bool:
    if " " in value or not value.isascii() or not value.isprintable():
        return False
    try:
        url = urlsplit(value)
        port = url.port
    except ValueError:
        return False
    return url.scheme in ("http", "https") and bool(url.hostname) and port != 0


def _validate_http_url(value: str) -> str:
    if not _is_http_url(value):
        raise ValueError("must be an http:// or https:// URL, such as https://api.openai.com/v1")
    url = urlsplit(value)
    if url.username or url.password:
        raise ValueError("must not contain credentials; set api_key_env instead")
    return value


def _validate_variable_name(value: str) -> str:
    if not value.isidentifier() or len(value) > _MAX_VARIABLE_NAME_CHARS:
        raise ValueError("must be the name of an environment variable, not the key itself")
    return value


def _validate_provider_name(value: str) -> str:
    if value == DEFAULT_UPSTREAM_NAME or not re.fullmatch(r"[A-Za-z][\w-]{0,39}", value, re.ASCII):
        raise ValueError(
            "a provider name must start with a letter, have at most 40 letters, digits, - and _, "
            f"and not be {DEFAULT_UPSTREAM_NAME!r}"
        )
    return value


def _validate_editable_fields(fields: Any) -> Any:
    if "model" in fields or "stream" in fields:
        raise ValueError("cannot change model or stream")
    return fields


def _validate_redis_url(value: SecretStr) -> SecretStr:
    if not value.get_secret_value().startswith(("redis://", "rediss://", "unix://")):
        raise ValueError("must start with redis://, rediss:// or unix://")
    return value


def _validate_token(value: SecretStr) -> SecretStr:
    if not value.get_secret_value().strip():
        raise ValueError("must not be blank")
    return value


def _validate_fallback_category(category: FailureCategory) -> FailureCategory:
    if category not in FALLBACK_CATEGORIES:
        raise ValueError(f"must be one of {', '.join(sorted(FALLBACK_CATEGORIES))}")
    return category


def _validate_custom_rule_category(category: FailureCategory) -> FailureCategory:
    if category is FailureCategory.TRUNCATED:
        raise ValueError("must not be 'truncated', which describes incomplete output and not an error")
    return category


def _validate_phrase(text: str) -> str:
    if not any(character.isalnum() for character in text):
        raise ValueError("must contain a letter or a digit")
    return text


def _reject_boolean(value: Any) -> Any:
    """Reject `true` and `false`, which pydantic would convert to 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _parse_list(value: Any) -> Any:
    """Convert JSON text, comma-separated names or a single table to a list.

    The text forms exist because an environment variable can only be a string.
    """
    if isinstance(value, str):
        if not value.lstrip().startswith(("[", "{")):
            return [name.strip() for name in value.split(",") if name.strip()]
        value = jsonio.loads(value)
    return [value] if isinstance(value, dict) else value


def _parse_actions(value: Any) -> Any:
    """Convert `value` to a list of action names, expanding the name `all` to every action."""
    names = _parse_list(value)
    if isinstance(names, list) and "all" in map(_convert_to_lowercase, names):
        return list(Action)
    return names


def _convert_to_lowercase(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _wrap_scalar(value: Any) -> Any:
    return [value] if isinstance(value, int | str) else value


_REJECT_BOOLEAN = BeforeValidator(_reject_boolean)
CASE_INSENSITIVE = BeforeValidator(_convert_to_lowercase)
PARSE_LIST = BeforeValidator(_parse_list)

Count = Annotated[int, Field(ge=0), _REJECT_BOOLEAN]
PositiveInteger = Annotated[int, Field(gt=0), _REJECT_BOOLEAN]
NonNegativeNumber = Annotated[float, Field(ge=0, allow_inf_nan=False), _REJECT_BOOLEAN]
PositiveNumber = Annotated[NonNegativeNumber, Field(gt=0)]
Name = Annotated[str, Field(min_length=1)]
BaseUrl = Annotated[str, AfterValidator(_validate_http_url)]
VariableName = Annotated[str, AfterValidator(_validate_variable_name)]
Names = Annotated[tuple[Name, ...], NoDecode, PARSE_LIST]
# The router checks each API name against the registry of adapters.
ApiName = Annotated[str, CASE_INSENSITIVE]
Apis = Annotated[tuple[ApiName, ...], NoDecode, PARSE_LIST]
ProviderName = Annotated[str, AfterValidator(_validate_provider_name)]
ContinueWith = Literal["auto", "user", "prefill", "prefix", "partial", "continue_final_message"]
FallbackCategory = Annotated[FailureCategory, CASE_INSENSITIVE, AfterValidator(_validate_fallback_category)]
Actions = Annotated[frozenset[Annotated[Action, CASE_INSENSITIVE]], NoDecode, BeforeValidator(_parse_actions)]
HttpStatus = Annotated[int, Field(ge=200, le=599), _REJECT_BOOLEAN]
Statuses = Annotated[tuple[HttpStatus, ...], BeforeValidator(_wrap_scalar)]
Phrase = Annotated[str, AfterValidator(_validate_phrase)]
CustomRuleCategory = Annotated[FailureCategory, CASE_INSENSITIVE, AfterValidator(_validate_custom_rule_category)]
FieldValues = Annotated[dict[str, JsonValue], AfterValidator(_validate_editable_fields)]
FieldNames = Annotated[Names, AfterValidator(_validate_editable_fields)]
RedisUrl = Annotated[SecretStr, AfterValidator(_validate_redis_url)]
Token = Annotated[SecretStr, AfterValidator(_validate_token)]
