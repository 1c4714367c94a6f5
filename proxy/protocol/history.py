"""Parse only those items of a request's history that are read.

The history is nearly all of a large body. Requests that differ only in their other fields share one `LazyHistory`,
and send its bytes exactly as the client wrote them.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec

from proxy.core import jsonio
from proxy.core.errors import UnexpectedShapeError
from proxy.core.jsonio import Json
from proxy.protocol.api import UpstreamApi
from proxy.protocol.history_editor import HistoryEditor
from proxy.protocol.validation import validate_items


class LazyHistory:
    """A request's history. Every method that returns items raises `UnexpectedShapeError` if one cannot be edited."""

    def __init__(self, api: UpstreamApi, source: object) -> None:
        self.source = source  # the value of the request's history field, either parsed or as `msgspec.Raw`
        self.item_sizes_by_unit: dict[str, list[float]] = {}  # cached by `TokenEstimator`
        self._api = api
        self._items_by_index: dict[int, Json] = {}  # the items that were parsed individually

    @classmethod
    def from_items(cls, api: UpstreamApi, items: list[Json]) -> LazyHistory:
        """Return a history of `items`, which are not validated again."""
        history = cls(api, items)
        history.items = items
        return history

    @cached_property
    def value(self) -> Any:
        """The parsed history field, whatever its shape."""
        if len(self.raw) >= jsonio.MAX_BLOCKING_PARSE_BYTES and self._raw_items:
            return jsonio.loads_each(self._raw_items)
        if isinstance(self.source, msgspec.Raw):
            return jsonio.loads(self.source)
        return self.source

    @cached_property
    def items(self) -> list[Json]:
        """All items, parsed and validated."""
        editor = self._editor
        items = editor.get_unvalidated_items({editor.history_key: self.value})
        validate_items(items, editor.item_schema)
        return items

    @property
    def raw(self) -> memoryview:
        """The bytes of the history field. They are empty if `source` is already parsed."""
        return memoryview(self.source if isinstance(self.source, msgspec.Raw) else b"")

    def count_bytes_before(self, index: int) -> int | None:
        """Return the length of a prefix of `raw` that contains all items before `index`, or None if there is none."""
        if self._raw_items is None:
            return None
        later_items = self._raw_items[index:]
        comma_count = len(later_items)
        return len(self.raw) - sum(map(len, later_items)) - comma_count - len(b"]")

    def __len__(self) -> int:
        return len(self._get_unparsed_items() or self.items)

    def __getitem__(self, index: int) -> Json:
        return self.get_items_at([index])[0]

    def __iter__(self) -> Iterator[Json]:
        """Parse one item at a time, as `reversed` does. Prefer `items` unless the iteration will stop early."""
        return map(self.__getitem__, range(len(self)))

    def get_items_at(self, indexes: Sequence[int]) -> list[Json]:
        """Return the items at `indexes`, without parsing the others."""
        raw_items = self._get_unparsed_items()
        if raw_items is None:
            return [self.items[index] for index in indexes]
        missing_indexes = [index for index in indexes if index not in self._items_by_index]
        if missing_indexes:
            items = jsonio.loads_each([raw_items[index] for index in missing_indexes])
            validate_items(items, self._editor.item_schema)
            self._items_by_index.update(zip(missing_indexes, items, strict=True))
        return [self._items_by_index[index] for index in indexes]

    def get_items_from(self, start_index: int) -> list[Json]:
        if start_index == 0:
            return self.items
        return self.get_items_at(range(start_index, len(self)))

    def select_items(self, indexes: Sequence[int], replacements: Mapping[int, Json | None]) -> LazyHistory:
        """Return a history of the items at `indexes`, without parsing them.

        `replacements` maps an index to the item to use instead, or to None to omit that item.
        """
        original_items = self._raw_items or self.items
        selected_items = [replacements.get(index, original_items[index]) for index in indexes]
        encoded = jsonio.dumps([item for item in selected_items if item is not None])
        return LazyHistory(self._api, msgspec.Raw(encoded))

    @property
    def _editor(self) -> HistoryEditor:
        if self._api.history_editor is None:
            raise UnexpectedShapeError(f"the {self._api.name} API has no history editor")
        return self._api.history_editor

    def _get_unparsed_items(self) -> list[msgspec.Raw] | None:
        """Return the bytes of each item, or None if `items` is already cached or the history cannot be split."""
        return None if "items" in self.__dict__ else self._raw_items

    @cached_property
    def _raw_items(self) -> list[msgspec.Raw] | None:
        """The bytes of each item, or None if the history cannot be split without parsing it."""
        return jsonio.split_array(self.source) if isinstance(self.source, msgspec.Raw) else None
