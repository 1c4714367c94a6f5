"""Replace a request's references to stored history with that history, for a target that does not have it.

The proxy retains each turn's own input and output, and a link to the turn that it continued. An expansion makes up to
three replacements, each only if the target cannot resolve the reference itself:

- the previous id becomes the items of all earlier turns;
- an item reference becomes the output item that it names;
- a compaction item becomes the items that it summarizes.

A reference to something that is not retained stays in the request.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from proxy.core import jsonio
from proxy.core.errors import UnexpectedShapeError
from proxy.core.jsonio import Json
from proxy.protocol.history_editor import extract_text
from proxy.protocol.request import RequestBody
from proxy.protocol.server_history import ItemKind
from proxy.protocol.validation import convert_shape_errors
from proxy.routing.targets import Target
from proxy.translation import select_target_api


class Origin(NamedTuple):
    """The provider account that generated a response."""

    base_url: str
    key_name: str | None  # None for the client's own key.

    @classmethod
    def from_target(cls, target: Target) -> Origin:
        return cls(target.upstream.base_url, target.key.name if target.key else None)

    def find_key_index(self, target: Target) -> int | None:
        """Return the index of this account's key at `target`, or None if `target` is not in this account."""
        key_names: list[str | None] = [key.name for key in target.upstream.keys] or [None]
        if target.upstream.base_url != self.base_url or self.key_name not in key_names:
            return None
        return key_names.index(self.key_name)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class RetainedTurn:
    """One request's own input, and the output that the client received for it."""

    parent: RetainedTurn | None  # The turn that this one continued.
    # The request's history field as JSON, in blocks that other turns may share. None if the history before this turn
    # is unknown, so that only its output items can be expanded.
    input_blocks: tuple[bytes, ...] | None
    inherited_fields: bytes  # A JSON object of the fields that later turns inherit.
    output: bytes  # A JSON array of history items.
    origin: Origin | None  # None if the response was translated.
    is_stored: bool  # The origin stores the response, under the id and with the content that the client received.


class RetainedHistory(Struct, frozen=True):
    """What the proxy retains for one request's account."""

    previous_turn: RetainedTurn | None  # The turn that the request continues, if its entire history is retained.
    is_complete: bool  # The request continues either `previous_turn` or nothing.
    find_turn: Callable[[str], RetainedTurn | None]  # Returns the turn whose output has the item with this key.
    max_bytes: int  # An expansion may not read more retained data than this.
    cost_bytes: int  # The size of all of the account's turns, which bounds the cost of an expansion.

    def pin_key(self, target: Target) -> Target:
        """Return `target` with the key of its pool that stores the previous turn, if one does."""
        origin = self.previous_turn.origin if self.previous_turn and self.previous_turn.is_stored else None
        key_index = origin.find_key_index(target) if origin else None
        if key_index is None:
            return target
        return replace(target, key_index=key_index, is_key_pinned=True)


def can_store_history(request: RequestBody, target: Target) -> bool:
    """Return whether `target` can be relied on to store history.

    The client chose its own provider for that. A compatible server may accept a previous id and ignore it.
    """
    if target.is_fallback and target.upstream.is_other_provider:
        return False
    return select_target_api(request, target.upstream.apis) is None


def has_stored_turn(request: RequestBody, target: Target, turn: RetainedTurn) -> bool:
    """Return whether `target` can resolve a reference to `turn` itself."""
    return turn.is_stored and _is_origin(request, target, turn) and can_store_history(request, target)


def expand_history(
    request: RequestBody, history: RetainedHistory, target: Target, *, expand_all: bool = False
) -> RequestBody:
    """Return `request` with the retained history that `target` lacks, or with all of it if `expand_all` is true.

    The result is `request` itself if there is nothing to expand, or if the history is too large or malformed.
    """
    try:
        return _Expansion(request, history, target, expand_all=expand_all).build_request()
    except UnexpectedShapeError:
        return request


def _is_origin(request: RequestBody, target: Target, turn: RetainedTurn) -> bool:
    """Return whether `target` receives `request` untranslated, in the account that generated `turn`."""
    if turn.origin is None or select_target_api(request, target.upstream.apis):
        return False
    return turn.origin.find_key_index(target) is not None


class _Expansion:
    """The expansion of one request for one target."""

    def __init__(self, request: RequestBody, history: RetainedHistory, target: Target, *, expand_all: bool) -> None:
        assert request.api.server_history is not None
        self._request = request
        self._api = request.api.server_history
        self._editor = request.api.history_editor
        self._history = history
        self._target = target
        self._expand_all = expand_all
        self._remaining_bytes = history.max_bytes
        self._outputs: dict[RetainedTurn, _ParsedOutput] = {}

    @convert_shape_errors
    def build_request(self) -> RequestBody:
        request = self._request
        history = self._history
        previous_turn = history.previous_turn if self._api.get_previous_id(request.metadata) else None
        if previous_turn and not self._needs_turn(previous_turn):
            previous_turn = None
        can_store = can_store_history(request, self._target)
        fields = request.fields
        if previous_turn:
            fields = jsonio.loads(previous_turn.inherited_fields) | fields
        if previous_turn or (history.is_complete and not can_store):
            fields = self._api.detach_fields(fields, can_store=can_store)
        if previous_turn is None and not self._api.may_have_item_references(request.raw):
            return request if fields == request.fields else request.replace_body(fields)

        own_items = self._editor.get_unvalidated_items(request.parsed)
        items = self._list_chain_items(previous_turn) + own_items
        items = self._expand_compactions(items)
        items = [expanded for item in items for expanded in self._expand_item(item)]
        if items == own_items and fields == request.fields:
            return request
        raw = jsonio.dumps(fields | {self._editor.history_key: items})
        return RequestBody.from_bytes(request.api, raw, is_generation=request.is_generation)

    def _needs_turn(self, turn: RetainedTurn) -> bool:
        """Return whether the request must contain the items of `turn` instead of a reference to them."""
        return self._expand_all or not has_stored_turn(self._request, self._target, turn)

    def _list_chain_items(self, last_turn: RetainedTurn | None) -> list[Json]:
        """Return the input and output of `last_turn` and of all turns before it."""
        turns = []
        while last_turn:
            turns.append(last_turn)
            last_turn = last_turn.parent
        items: list[Json] = []
        for turn in reversed(turns):
            items += self._parse_input(turn)
            items += self._restore_output(turn, self._parse_output(turn).items)
        return items

    def _expand_compactions(self, items: list[Json]) -> list[Json]:
        """Replace the last compaction item with its source, in which the last compaction item is replaced in turn."""
        # Each pair holds the items before and after one compaction item, starting with the newest.
        surroundings: list[tuple[list[Json], list[Json]]] = []
        while (index := self._find_last_compaction(items)) is not None:
            source = self._list_compacted_items(items[index])
            if source is None:
                break
            surroundings.append((items[:index], items[index + 1 :]))
            items = source
        if not surroundings:
            return items

        # A client keeps some of the compacted items in front of the compaction item. They must not appear twice.
        identities = set(map(self._compute_identity, items))
        prefixes: list[list[Json]] = []
        for earlier_items, later_items in reversed(surroundings):
            added_items = [item for item in earlier_items if self._compute_identity(item) not in identities]
            identities.update(map(self._compute_identity, added_items + later_items))
            prefixes.append(added_items)
            items += later_items
        return [item for prefix in reversed(prefixes) for item in prefix] + items

    def _find_last_compaction(self, items: list[Json]) -> int | None:
        indexes = reversed(range(len(items)))
        return next((index for index in indexes if self._api.get_item_kind(items[index]) is ItemKind.COMPACTION), None)

    def _list_compacted_items(self, compaction_item: Json) -> list[Json] | None:
        """Return the items that `compaction_item` summarizes, or None if the target can read it or they are unknown."""
        turn = self._find_turn(compaction_item)
        if turn is None or turn.input_blocks is None or _is_origin(self._request, self._target, turn):
            return None
        input_items = self._list_chain_items(turn.parent) + self._parse_input(turn)
        output = self._parse_output(turn)
        output_items = output.items[: output.indexes_by_key[self._api.get_item_key(compaction_item)]]
        # The output of a compaction request can repeat some of its input.
        identities = set(map(self._compute_identity, input_items))
        new_items = [item for item in output_items if self._compute_identity(item) not in identities]
        return input_items + self._restore_output(turn, new_items)

    def _compute_identity(self, item: Json) -> bytes:
        """Return a value that is equal for the copies of `item`, from which a client may remove ids and attachments."""
        if "role" in item and (text := extract_text(item.get("content"))):
            return jsonio.dumps([item["role"], text])
        if self._api.get_item_kind(item) is ItemKind.INLINE:
            item = jsonio.omit_keys(item, "id", "status")
        return jsonio.dumps(item, sort_keys=True)

    def _expand_item(self, item: Json) -> list[Json]:
        """Return what replaces `item`, if it is a reference to an output item or a copy of one."""
        kind = self._api.get_item_kind(item)
        turn = self._find_turn(item)
        if turn is None or kind is ItemKind.COMPACTION or not self._needs_turn(turn):
            return [item]
        if kind is ItemKind.REFERENCE:
            output = self._parse_output(turn)
            item = output.items[output.indexes_by_key[self._api.get_item_key(item)]]
            self._consume_bytes(len(jsonio.dumps(item)))
        return self._restore_output(turn, [item])

    def _restore_output(self, turn: RetainedTurn, items: list[Json]) -> list[Json]:
        """Return `items`, which are from the output of `turn`, in a form that the target accepts."""
        if _is_origin(self._request, self._target, turn) and self._parse_output(turn).is_self_contained:
            return items
        return self._api.make_portable(items)

    def _find_turn(self, item: Json) -> RetainedTurn | None:
        key = self._api.get_item_key(item)
        return self._history.find_turn(key) if key else None

    def _parse_input(self, turn: RetainedTurn) -> list[Json]:
        assert turn.input_blocks is not None
        self._consume_bytes(sum(map(len, turn.input_blocks)))
        body = {self._editor.history_key: jsonio.loads(b"".join(turn.input_blocks))}
        return self._api.restore_input(self._editor.get_unvalidated_items(body))

    def _parse_output(self, turn: RetainedTurn) -> _ParsedOutput:
        if turn not in self._outputs:
            self._consume_bytes(len(turn.output))
            items = jsonio.loads(turn.output)
            indexes_by_key = {self._api.get_item_key(item): index for index, item in enumerate(items)}
            self._outputs[turn] = _ParsedOutput(items, indexes_by_key, self._api.is_self_contained(items))
        return self._outputs[turn]

    def _consume_bytes(self, size_bytes: int) -> None:
        self._remaining_bytes -= size_bytes
        if self._remaining_bytes < 0:
            raise UnexpectedShapeError(f"the expanded history exceeds {self._history.max_bytes} bytes")


class _ParsedOutput(NamedTuple):
    """The output items of one retained turn."""

    items: list[Json]
    indexes_by_key: dict[str | None, int]
    is_self_contained: bool
