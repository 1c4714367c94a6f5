"""Handle the `thread` field of the Messages API. `ServerHistoryApi` documents the methods."""

import re
from collections import defaultdict

from msgspec.structs import replace

from proxy.core import jsonio
from proxy.core.errors import ProxyHttpError
from proxy.core.jsonio import Json, omit_keys
from proxy.protocol import sse
from proxy.protocol.metadata import RequestMetadata
from proxy.protocol.server_history import DeliveredOutput, OutputCollector, ServerHistoryApi
from proxy.protocol.validation import convert_shape_errors

NEW_THREAD: Json = {"type": "create"}
_MISSING_HISTORY_PATTERN = re.compile(
    r"thread_(?:not_found|already_continued|continue_in_flight)|previous_message_id|no (?:usable )?thread state"
)


class MessagesOutputCollector(OutputCollector):
    """This collector accumulates content blocks from their deltas, as the SDKs do."""

    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        # The fragments of each string field of each block, by block index and field name.
        self._fragments: defaultdict[int, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))

    @convert_shape_errors
    def feed(self, frames: bytes) -> DeliveredOutput | None:
        for payload in sse.iter_payloads(frames):
            event = jsonio.loads(payload)
            match event.get("type"):
                case "message_start":
                    self._message = event["message"]
                    self._blocks = dict(enumerate(self._message.get("content") or ()))
                case "content_block_start":
                    self._blocks[event["index"]] = event["content_block"]
                case "content_block_delta":
                    self._record_delta(event["index"], event["delta"])
                case "content_block_stop" if event.get("incomplete"):
                    self._blocks.pop(event["index"], None)
                    self._fragments.pop(event["index"], None)
                case "message_stop":
                    content = [self._build_block(index) for index in sorted(self._blocks)]
                    return _build_output(self._message | {"content": content})
        return None

    def _record_delta(self, index: int, delta: Json) -> None:
        if "citation" in delta:
            block = self._blocks[index]
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])
            return
        for name, fragment in omit_keys(delta, "type").items():
            if isinstance(fragment, str):
                self._fragments[index][name].append(fragment)

    def _build_block(self, index: int) -> Json:
        block = self._blocks[index]
        for name, fragments in self._fragments[index].items():
            text = "".join(fragments)
            if name != "partial_json":
                block[name] = (block.get(name) or "") + text
            elif text.strip():
                block["input"] = jsonio.loads(text)
        return block


class MessagesServerHistory(ServerHistoryApi):
    """A provider stores a conversation only if the request has a `thread`."""

    inherited_fields = ("system", "tools")

    def get_previous_id(self, metadata: RequestMetadata) -> str | None:
        thread = metadata.thread
        previous_id = thread.get("previous_message_id") if isinstance(thread, dict) else None
        return previous_id if isinstance(previous_id, str) else None

    def is_stored(self, metadata: RequestMetadata) -> bool:
        return bool(metadata.thread)

    def has_untracked_history(self, metadata: RequestMetadata) -> bool:
        return metadata.thread != NEW_THREAD and self.get_previous_id(metadata) is None

    def detach_metadata(self, metadata: RequestMetadata) -> RequestMetadata:
        # A response can be continued only once. If a repeated attempt is rejected for that, it starts a new thread.
        return replace(metadata, thread=None)

    def detach_fields(self, fields: Json, *, can_store: bool) -> Json:
        return fields | {"thread": NEW_THREAD} if can_store else omit_keys(fields, "thread")

    def restore_input(self, items: list[Json]) -> list[Json]:
        """Remove the cache breakpoints, because a request may have only four."""
        return [_remove_cache_control(item) for item in items]

    @convert_shape_errors
    def parse_output(self, raw: bytes) -> DeliveredOutput | None:
        return _build_output(jsonio.loads(raw))

    def create_output_collector(self) -> OutputCollector:
        return MessagesOutputCollector()

    def is_missing_history_error(self, search_text: str) -> bool:
        return _MISSING_HISTORY_PATTERN.search(search_text) is not None

    def build_not_found_error(self) -> ProxyHttpError:
        message = "no thread state was found for `previous_message_id`. Send the full conversation in a new thread."
        fields: Json = {"type": "not_found_error", "details": {"error_code": "thread_not_found"}}
        return ProxyHttpError(404, "thread_not_found", message, fields=fields)


def _build_output(message: Json) -> DeliveredOutput | None:
    message_id = message.get("id")
    content = message.get("content")
    if not isinstance(message_id, str) or not isinstance(content, list):
        return None
    # The API rejects an empty assistant message in the middle of a conversation.
    return DeliveredOutput(message_id, [{"role": "assistant", "content": content}] if content else [])


def _remove_cache_control(parent: Json) -> Json:
    """Return `parent`, which is a message or a block, without a breakpoint on itself or on its blocks."""
    parent = omit_keys(parent, "cache_control")
    if isinstance(parent.get("content"), list):
        parent["content"] = [_remove_cache_control(block) for block in parent["content"]]
    return parent
