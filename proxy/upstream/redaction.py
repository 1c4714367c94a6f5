"""Redact a provider's error message for logs and traces. A message can quote the request, or all or part of a key."""

import re
from collections.abc import Iterable

# The cost of redaction for each byte of the request, as a multiple of the cost of parsing that byte.
REDACTION_COST_FACTOR = 8

_MAX_MESSAGE_CHARS = 600
_KEY_MASK = "[key]"
_QUOTE_MASK = "[…]"

_MIN_SECRET_BYTES = 4
_TOKEN = re.compile(r"[\w.~+/=%*-]{4,}", re.ASCII)
_KEY_PATTERN = re.compile(
    r"(?<![a-z])(?:sk|gsk|xai|hf|pplx)[-_][\w*-]{12}|AIza[\w-]{20}|eyJ[\w-]{20}"  # common formats, for unknown keys
    r"|\w\*{3,}\w"  # a key that the provider has partly replaced by asterisks
    r"|\*{6}"  # a key that `KeyMask` has replaced
)
# A token that shares a substring of this length with a secret is redacted.
_SECRET_SUBSTRING_CHARS = 8

# Quotations are found by searching the request for overlapping windows of the message.
_WINDOW_CHARS = 20
_WINDOW_STEP = _WINDOW_CHARS // 2
_IDENTIFIER = re.compile(r"[!-~]*")

# This matches a run of \uXXXX escapes or one other backslash escape, at any depth of repeated escaping.
_ESCAPE = re.compile(rb"(?P<unicode>(?:\\++u[0-9a-fA-F]{4})++)|\\++(?P<whitespace>[nrt])?")
_CONTROL_CODES = bytes([*range(0x20), 0x7F])
_CONTROL_CODES_TO_SPACES = bytes.maketrans(_CONTROL_CODES, b" " * len(_CONTROL_CODES))


def redact_message(message: str, secrets: Iterable[bytes], request_body: bytes) -> str:
    """Return `message` as one unescaped line, with a mask for each key and each quotation of `request_body`."""
    # The UTF-16 round trip joins surrogate pairs and replaces lone surrogates.
    message = message.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    message = _normalize_escapes(message.encode()).decode()
    message = _mask_keys(message, secrets)
    return _mask_quotations(message[:_MAX_MESSAGE_CHARS], _normalize_escapes(request_body))


def _mask_keys(message: str, secrets: Iterable[bytes]) -> str:
    known_secrets = [secret.decode("latin-1") for secret in secrets if len(secret) >= _MIN_SECRET_BYTES]
    for secret in known_secrets:
        message = message.replace(secret, _KEY_MASK)

    def mask_token(match: re.Match[str]) -> str:
        return _KEY_MASK if _is_key_fragment(match[0], known_secrets) else match[0]

    return _TOKEN.sub(mask_token, message)


def _is_key_fragment(token: str, secrets: list[str]) -> bool:
    if _KEY_PATTERN.search(token):
        return True
    for start in range(len(token) - _SECRET_SUBSTRING_CHARS + 1):
        substring = token[start : start + _SECRET_SUBSTRING_CHARS]
        if any(substring in secret for secret in secrets):
            return True
    return False


def _mask_quotations(message: str, request_body: bytes) -> str:
    """Replace each run of characters that `message` quotes from `request_body` with one mask."""
    quoted_indexes = _find_quoted_indexes(message, request_body)
    redacted = ""
    for index, character in enumerate(message):
        if index not in quoted_indexes:
            redacted += character
        elif index == 0 or index - 1 not in quoted_indexes:
            redacted += _QUOTE_MASK
    return redacted


def _find_quoted_indexes(message: str, request_body: bytes) -> set[int]:
    quoted_indexes: set[int] = set()
    for start in range(0, len(message) - _WINDOW_CHARS + _WINDOW_STEP, _WINDOW_STEP):
        end = start + _WINDOW_CHARS
        window = message[:end][-_WINDOW_CHARS:]  # The last window is aligned with the end of the message.
        if _IDENTIFIER.fullmatch(window):
            continue  # The name of a model or a parameter is needed for diagnosis.
        if window.encode() in request_body:
            # The quotation can extend up to one step beyond the window on each side.
            quoted_indexes.update(range(start - _WINDOW_STEP, end + _WINDOW_STEP))
    return quoted_indexes


def _normalize_escapes(text: bytes) -> bytes:
    """Decode the escapes in `text`, so that a prompt matches its quotation however each of them was escaped."""
    return _ESCAPE.sub(_decode_escape, text).translate(_CONTROL_CODES_TO_SPACES)


def _decode_escape(escape: re.Match[bytes]) -> bytes:
    if escape["unicode"]:
        hex_digits = escape["unicode"].translate(None, b"\\u").decode()
        return bytes.fromhex(hex_digits).decode("utf-16-be", "replace").encode()
    return b" " if escape["whitespace"] else b""
