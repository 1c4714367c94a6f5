"""Mask the keys that the proxy holds in what a provider sends back, because an error can quote the key that it got.

A mask has the length of the text that it replaces, so it keeps a Content-Length and the framing of a stream valid.
"""

import re
from collections.abc import AsyncIterator, Iterable
from functools import lru_cache
from html.entities import codepoint2name
from urllib.parse import parse_qsl, urlsplit

from proxy.core import jsonio
from proxy.results import Headers, HttpResponse
from proxy.routing.targets import Upstream
from proxy.upstream.headers import split_query
from proxy.upstream.http.compression import SUPPORTED_ENCODINGS, CorruptEncodingError, Decompressor

# Masking an error that quotes a key takes about this many times as long as parsing it.
MASK_COST_FACTOR = 8

# Servers without authentication are configured with a placeholder key. Masking a word would corrupt ordinary text.
_PLACEHOLDER_KEY = re.compile(rb".{0,5}|[A-Za-z]{6,11}|lm-studio|not-needed")
_ALPHANUMERIC_RUN = re.compile(rb"[A-Za-z0-9]+")
_ESCAPED_ALPHANUMERIC = re.compile(rb"\\u00(3[0-9]|[46][1-9A-Fa-f]|[57][0-9Aa])")
# JSON that is nested in a JSON string three times has this many backslashes in each escape.
_MAX_BACKSLASH_COUNT = 8
# An error that quotes a truncated key still contains its fragments of this length.
_FRAGMENT_BYTES = 16
# A larger compressed body with a 2xx status is not an error, so it is not decoded.
_MAX_COMPRESSED_ERROR_BYTES = 1 << 11
_MAX_ESCAPE_BYTES = _MAX_BACKSLASH_COUNT + len("u0000")


class KeyMask:
    """A mask replaces each of `keys` with asterisks, whether it is literal or has JSON, URL or HTML escapes."""

    def __init__(self, keys: Iterable[bytes]) -> None:
        # Encoders escape only punctuation, so a search for the key's longest alphanumeric run rules out most data.
        self._markers_by_key = {key: max(_ALPHANUMERIC_RUN.findall(key), key=len, default=b"") for key in keys}
        self._max_quotation_bytes = _MAX_ESCAPE_BYTES * max(map(len, self._markers_by_key))

    def mask_keys(self, data: bytes) -> bytes:
        """Return `data` with every entire key masked. Data without a key costs one substring search for each key."""
        searched_data = data
        if b"\\u00" in data:
            searched_data = _ESCAPED_ALPHANUMERIC.sub(lambda escape: bytes.fromhex(escape[1].decode()), data)
            searched_data = searched_data.replace(b"\\", b"")
        for key, marker in self._markers_by_key.items():
            if marker in searched_data:
                data = _compile_key_pattern(key).sub(lambda quotation: b"*" * len(quotation[0]), data)
        return data

    def mask_error(self, error: bytes) -> bytes:
        """Return `error` with every entire key, and every long fragment of a key, masked."""
        error = self.mask_keys(error)
        for key in self._markers_by_key:
            for start in range(0, len(key) - _FRAGMENT_BYTES + 1, _FRAGMENT_BYTES):
                error = error.replace(key[start : start + _FRAGMENT_BYTES], b"*" * _FRAGMENT_BYTES)
        return error

    def mask_headers(self, headers: Headers) -> Headers:
        joined_values = b"\n".join([value for _, value in headers])
        if self.mask_keys(joined_values) == joined_values:
            return headers
        return [(name, self.mask_keys(value)) for name, value in headers]

    async def mask_chunks(self, chunks: AsyncIterator[bytes], first_chunk: bytes = b"") -> AsyncIterator[bytes]:
        """Yield a body of text with every key masked. The end of an incomplete line waits for the next chunk."""
        pending = b""
        chunk: bytes | None = first_chunk
        while chunk is not None:
            data = self.mask_keys(pending + chunk)
            line_start = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            pending_start = max(line_start, len(data) - self._max_quotation_bytes)
            pending = data[pending_start:]
            if pending_start:
                yield data[:pending_start]
            chunk = await anext(chunks, None)
        if pending:
            yield pending

    def mask_error_event(self, error: object) -> object:
        """Apply `mask_error` to `error`, which is text or parsed JSON."""
        encoded_error = jsonio.dumps(error)
        masked_error = self.mask_error(encoded_error)
        return error if masked_error == encoded_error else jsonio.loads(masked_error)

    def mask_response(self, response: HttpResponse, encoding: bytes) -> HttpResponse:
        """Return a `response` whose status is 2xx with every key masked. Some providers send errors that way."""
        if response.is_decoded or encoding == b"identity":
            return response._replace(body=self.mask_keys(response.body))
        if encoding not in SUPPORTED_ENCODINGS or len(response.body) > _MAX_COMPRESSED_ERROR_BYTES:
            return response
        try:
            content = next(Decompressor(encoding).feed(response.body), b"")
        except CorruptEncodingError:
            return response
        masked_content = self.mask_keys(content)
        return response if masked_content == content else response._replace(body=masked_content, is_decoded=True)


@lru_cache(maxsize=256)
def get_key_mask(upstream: Upstream) -> KeyMask | None:
    """Return the mask for the configured keys of `upstream`, including any in its URL, or None if it has none."""
    secret_query, _ = split_query(urlsplit(upstream.base_url).query)
    keys = [key.value for key in upstream.keys]
    keys += [value.encode() for _, value in parse_qsl(secret_query)]
    secret_keys = [key for key in keys if not _PLACEHOLDER_KEY.fullmatch(key)]
    return KeyMask(secret_keys) if secret_keys else None


@lru_cache(maxsize=256)
def _compile_key_pattern(key: bytes) -> re.Pattern[bytes]:
    return re.compile(b"".join(map(_build_character_pattern, key)))


def _build_character_pattern(code: int) -> bytes:
    """Return a pattern for the ASCII character `code` and for each of its escaped forms."""
    character = bytes([code])
    forms = [rb"\\{1,%d}u00(?i:%02x)" % (_MAX_BACKSLASH_COUNT, code)]
    if character.isalnum():
        return b"(?:%b|%b)" % (character, forms[0])
    forms.append(rb"(?i:%%(?:25)?%02x|&#x%02x;)|&#0?%d;" % (code, code, code))
    if code in codepoint2name:
        forms.append(b"&%b;" % codepoint2name[code].encode())
    if character == b" ":
        forms.append(rb"\+")  # A query string encodes a space this way.
    forms.append(rb"\\{0,%d}%b" % (_MAX_BACKSLASH_COUNT, re.escape(character)))
    return b"(?:%b)" % b"|".join(forms)
