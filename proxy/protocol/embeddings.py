"""Join the responses to the parts of a split embeddings batch. Vectors are never parsed, so they keep their bytes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from proxy.core import jsonio
from proxy.core.errors import UnexpectedShapeError
from proxy.protocol.validation import convert_shape_errors

RawFields = dict[str, msgspec.Raw]


class EmbeddingsResponse(NamedTuple):
    """The response to one part of a batch."""

    fields: RawFields  # the top-level fields
    entries: list[RawFields]  # the elements of `data`, in the order of the inputs
    usage: Any
    size_bytes: int


@convert_shape_errors
def parse_embeddings(raw: bytes, input_count: int) -> EmbeddingsResponse:
    """Parse the response `raw`. Raise `UnexpectedShapeError` unless it has exactly one vector for each input."""
    fields = msgspec.json.decode(raw, type=RawFields)
    entries = msgspec.json.decode(fields["data"], type=list[RawFields])
    entries_by_index = {}
    for list_index, entry in enumerate(entries):
        if "embedding" in entry:
            # Gemini omits an index of 0, and some servers omit every index.
            index = _decode_field(entry, "index", default=list_index)
            entries_by_index[index] = entry
    if len(entries) != input_count or len(entries_by_index) != input_count:
        raise UnexpectedShapeError(f"the response does not have one vector for each of {input_count} inputs")
    ordered_entries = [entries_by_index[index] for index in range(input_count)]
    usage = _decode_field(fields, "usage", default=None)
    return EmbeddingsResponse(fields, ordered_entries, usage, len(raw))


def join_embeddings(responses: Sequence[EmbeddingsResponse]) -> bytes:
    """Return one response body with the renumbered entries and the summed usage of all `responses`."""
    entries = [*response.entries for response in responses]
    body: dict[str, object] = {**responses[0].fields}
    body["data"] = [{**entry, "index": index} for index, entry in enumerate(entries)]
    if "usage" in body:
        body["usage"] = _sum_values([response.usage for response in responses])
    return jsonio.dumps(body)


def _decode_field(fields: RawFields, name: str, default: object) -> Any:
    return msgspec.json.decode(fields[name]) if name in fields else default


def _sum_values(values: list[Any]) -> object:
    """Add up the numbers in `values`, key by key at any depth. For any other type, return the first value."""
    objects = [value for value in values if isinstance(value, dict)]
    if objects:
        values_by_key: dict[str, list[Any]] = {}
        for parent in objects:
            for key, value in parent.items():
                values_by_key.setdefault(key, []).append(value)
        return {key: _sum_values(key_values) for key, key_values in values_by_key.items()}
    numbers = [value for value in values if type(value) in (int, float)]
    return sum(numbers) if numbers else values[0]
