"""Handle `previous_response_id`, item references and compaction items. `ServerHistoryApi` documents the methods."""

import hashlib
import re
from typing import Any

import msgspec

from proxy.adapters.responses.history import HISTORY_EDITOR, is_item_reference
from proxy.core import jsonio
from proxy.core.errors import ProxyHttpError
from proxy.core.jsonio import Json, omit_keys
from proxy.protocol import sse
from proxy.protocol.metadata import RequestMetadata
from proxy.protocol.server_history import DeliveredOutput, ItemKind, OutputCollector, ServerHistoryApi

_ITEM_DONE_TYPE = "response.output_item.done"
_TERMINAL_TYPES = ("response.completed", "response.incomplete")
_OUTPUT_EVENT_PATTERN = re.compile(rb'"response\.(?:output_item\.done|completed|incomplete)"')
# The last alternative is a reference without a `type`: an object whose only member is `id`.
_REFERENCE_PATTERN = re.compile(rb'"(?:item_reference"|compaction(?:_summary)?"|id"\s*+:\s*+"[^"]{1,256}+"\s*+\})')
_COMPACTION_TYPES = ("compaction", "compaction_summary")
_MISSING_HISTORY_PATTERN = re.compile(
    r"\b(?:response|item)\b.{0,120}(?:not.(?:be )?found|not exist)|previous_response_(?:not|id)|item_reference"
)


class _Response(msgspec.Struct):
    """The fields of a response object that a later request can depend on. The others repeat the request."""

    id: Any = None
    status: Any = None
    output: list[Json] | None = None


class _OutputEvent(msgspec.Struct):
    type: str = ""
    item: Json | None = None
    response: _Response | None = None


_RESPONSE_DECODER = msgspec.json.Decoder(_Response)
_EVENT_DECODER = msgspec.json.Decoder(_OutputEvent)


class ResponsesOutputCollector(OutputCollector):
    """This collector reads the terminal event. Some servers leave its output empty, so it also keeps each item."""

    def __init__(self) -> None:
        self._items: list[Json] = []

    def feed(self, frames: bytes) -> DeliveredOutput | None:
        if not _OUTPUT_EVENT_PATTERN.search(frames):
            return None
        for payload in sse.iter_payloads(frames):
            if not _OUTPUT_EVENT_PATTERN.search(payload):
                continue
            event = jsonio.decode_fields(_EVENT_DECODER, payload)
            if event.type == _ITEM_DONE_TYPE and event.item:
                self._items.append(event.item)
            elif event.type in _TERMINAL_TYPES and event.response:
                return _build_output(event.response.id, event.response.output or self._items)
        return None


class ResponsesServerHistory(ServerHistoryApi):
    """A provider stores every response unless `store` is false. Instructions and tools are not inherited."""

    other_paths = ("/responses/compact", "/responses/input_tokens")

    def get_previous_id(self, metadata: RequestMetadata) -> str | None:
        return metadata.previous_response_id

    def is_stored(self, metadata: RequestMetadata) -> bool:
        return metadata.store is not False

    def can_be_referenced(self, metadata: RequestMetadata) -> bool:
        return True  # A response that is not stored can still contain a compaction item.

    def has_untracked_history(self, metadata: RequestMetadata) -> bool:
        return bool(metadata.conversation)

    def detach_fields(self, fields: Json, *, can_store: bool) -> Json:
        return omit_keys(fields, "previous_response_id")

    def may_have_item_references(self, raw: bytes) -> bool:
        return _REFERENCE_PATTERN.search(raw) is not None

    def get_item_kind(self, item: Json) -> ItemKind:
        if item.get("type") in _COMPACTION_TYPES:
            return ItemKind.COMPACTION
        return ItemKind.REFERENCE if is_item_reference(item) else ItemKind.INLINE

    def get_item_key(self, item: Json) -> str | None:
        is_compaction = item.get("type") in _COMPACTION_TYPES
        # Codex sends a compaction item back without its id.
        value = item.get("encrypted_content" if is_compaction else "id")
        if not value or not isinstance(value, str):
            return None
        return hashlib.sha256(jsonio.to_bytes(value)).hexdigest() if is_compaction else value

    def restore_input(self, items: list[Json]) -> list[Json]:
        return [item for item in items if item.get("type") != "compaction_trigger"]

    def is_self_contained(self, output: list[Json]) -> bool:
        return all(item.get("encrypted_content") for item in output if item.get("type") == "reasoning")

    def make_portable(self, items: list[Json]) -> list[Json]:
        return HISTORY_EDITOR.remove_reasoning(items)

    def parse_output(self, raw: bytes) -> DeliveredOutput | None:
        response = jsonio.decode_fields(_RESPONSE_DECODER, raw)
        if response.output is None or response.status not in (None, "completed", "incomplete"):
            return None
        return _build_output(response.id, response.output)

    def create_output_collector(self) -> OutputCollector:
        return ResponsesOutputCollector()

    def is_missing_history_error(self, search_text: str) -> bool:
        return _MISSING_HISTORY_PATTERN.search(search_text) is not None

    def build_not_found_error(self) -> ProxyHttpError:
        message = "previous response not found: the proxy no longer retains it. Send the full conversation instead."
        return ProxyHttpError(400, "previous_response_not_found", message, fields={"param": "previous_response_id"})


def _build_output(response_id: object, items: list[Json]) -> DeliveredOutput | None:
    return DeliveredOutput(response_id, items) if isinstance(response_id, str) else None
