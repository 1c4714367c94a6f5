"""Match an error against the `[[errors]]` setting, which takes precedence over the built-in rules."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from proxy.classify.parser import ParsedError, remove_quote_marks
from proxy.core import jsonio
from proxy.core.enums import FailureCategory


class CustomRule(Protocol):
    """A custom rule is one `[[errors]]` table. An empty `status` or `contains` matches every error."""

    @property
    def status(self) -> tuple[int, ...]: ...

    @property
    def contains(self) -> str | None: ...

    @property
    def category(self) -> FailureCategory: ...


def find_custom_category(
    rules: Sequence[CustomRule], status: int, error: ParsedError, body: object
) -> FailureCategory | None:
    """Return the category of the first of `rules` that matches, or None.

    A rule may name either `status`, which is the response's HTTP status, or `error.status`. The two differ if the
    body of a 200 response reports an error status.
    """
    if not rules:
        return None
    # The complete body is searched too, because the message may be in a field that the parser does not know.
    text = _normalize_text(f"{error.unquoted_message} | {_serialize_body(body)}")
    for rule in rules:
        is_status_match = not rule.status or status in rule.status or error.status in rule.status
        if is_status_match and _normalize_text(rule.contains or "") in text:
            return rule.category
    return None


def _serialize_body(body: object) -> str:
    """Return `body` as text in which JSON escapes of non-ASCII characters are decoded."""
    if isinstance(body, str):
        with suppress(ValueError, RecursionError):
            body = jsonio.loads(body)
    if isinstance(body, str):
        return body
    return jsonio.dumps(body).decode()


def _normalize_text(text: str) -> str:
    """Normalize case, quotes and Unicode, because a pasted phrase may encode spaces and accents differently."""
    normalized = unicodedata.normalize("NFKC", text)
    return remove_quote_marks(normalized).casefold()
