"""Parse `RequestMetadata` within a memory bound.

Dense JSON, such as a long array of empty objects, takes about 25 times its size once it is parsed, and a request keeps
its metadata for as long as it is in flight. The checks here cover every field of `RequestMetadata`, whatever its type.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from proxy.core import jsonio
from proxy.core.errors import UnexpectedShapeError
from proxy.protocol.metadata import RequestMetadata

# Metadata may have this many values, which suffices for thousands of tools, or as many as the body's size justifies.
_MIN_ALLOWED_VALUE_COUNT = 30_000
_BODY_BYTES_PER_ALLOWED_VALUE = 16
# The metadata of a smaller body takes too little memory to be worth a check.
_MIN_CHECKED_BODY_BYTES = 1 << 14

_NO_HISTORY = msgspec.Raw()


class _ScannedMetadata(RequestMetadata, gc=False):
    """The metadata, and the location of the history, which the same scan of the body finds at no extra cost."""

    input: msgspec.Raw = _NO_HISTORY


_UNPARSED_FIELDS = [(name, msgspec.Raw, msgspec.UNSET) for name in _ScannedMetadata.__struct_encode_fields__]
_UNPARSED_DECODER: msgspec.json.Decoder[Any] = msgspec.json.Decoder(
    msgspec.defstruct("UnparsedMetadata", _UNPARSED_FIELDS)
)
_DECODER = msgspec.json.Decoder(_ScannedMetadata, strict=False)


def parse_metadata(body: bytes) -> RequestMetadata:
    """Return the metadata of `body`. Raise `UnexpectedShapeError` if it is too dense, or any of msgspec's errors."""
    is_large = len(body) >= jsonio.MAX_BLOCKING_PARSE_BYTES
    metadata = _parse_large_body(body) if is_large else _DECODER.decode(body)
    if len(body) >= _MIN_CHECKED_BODY_BYTES:
        _check_value_count(jsonio.dumps(replace(metadata, input=_NO_HISTORY)), len(body))
    return metadata


def parse_metadata_leniently(body: bytes, parse_error: Exception) -> RequestMetadata | None:
    """Parse a `body` for which `parse_metadata` raised `parse_error`.

    Return None if `body` is not JSON, is too dense, or has a field of an unexpected type.
    """
    if isinstance(parse_error, msgspec.ValidationError | RecursionError | UnexpectedShapeError):
        return None
    if jsonio.is_dense(body):
        return None
    try:
        metadata = jsonio.convert(jsonio.loads(body), RequestMetadata)
        # `dumps` accepts a lone surrogate only inside built-in types.
        _check_value_count(jsonio.dumps(msgspec.to_builtins(metadata)), len(body))
    except UnexpectedShapeError, RecursionError:
        return None
    return metadata


def _parse_large_body(body: bytes) -> _ScannedMetadata:
    """Check the fields as bytes before parsing them, because even a temporary parse could take gigabytes."""
    unparsed = _UNPARSED_DECODER.decode(body)
    fields = jsonio.dumps(replace(unparsed, input=msgspec.UNSET))
    if jsonio.is_dense(fields):
        raise UnexpectedShapeError("the request's metadata has too many values to parse")
    return replace(_DECODER.decode(fields), input=unparsed.input or _NO_HISTORY)


def _check_value_count(encoded_metadata: bytes, body_size_bytes: int) -> None:
    max_value_count = max(body_size_bytes // _BODY_BYTES_PER_ALLOWED_VALUE, _MIN_ALLOWED_VALUE_COUNT)
    if len(encoded_metadata) > max_value_count and jsonio.count_values(encoded_metadata) > max_value_count:
        raise UnexpectedShapeError(f"the request's metadata has more than {max_value_count} values")
