"""Merge several responses of the Responses API into one stream.

A client reads the output from three sources, which must agree: the deltas, each item's `done` event, and the output in
the terminal event. An `OutputAccumulator` tracks what the client has received, so that an item that an earlier response
left open can be closed with the right content. Each item of a later response gets the next unused index, and every
event gets the next sequence number.
"""

from proxy.adapters.responses.accumulator import OpenPart, OutputAccumulator
from proxy.adapters.responses.events import EMPTY_TEXT_PART, mark_incomplete
from proxy.core import jsonio
from proxy.core.jsonio import Json, omit_keys
from proxy.protocol import sse
from proxy.protocol.response import MIN_EVENT_BYTES, EventType, ParsedResponse, StreamEvent
from proxy.protocol.stream_rewriter import PreopenedToolCall, ResponseIdentity, StreamRewriter
from proxy.protocol.validation import convert_shape_errors

_TEXT = EventType.TEXT  # a global is faster to look up than an enum member
_ITEM_ADDED_TYPE = "response.output_item.added"
# The opening brace of a call's arguments is expected within this many of its events.
_MAX_EVENTS_BEFORE_BRACE = 8


class ResponsesStreamRewriter(StreamRewriter):
    """This rewriter renumbers items and events. An `index` refers to the list of items in the client's output."""

    def __init__(self, identity: ResponseIdentity) -> None:
        super().__init__(identity)
        # These describe what the client has received.
        self._accumulator = OutputAccumulator()
        self._initial_response: Json = {}  # the response object of the first start event
        self._sequence_number = -1
        self._last_passthrough_event: StreamEvent | None = None  # the next sequence number follows this event's
        self._preopened_index: int | None = None

        # These describe the current response. An item's key is its upstream `output_index`. llama.cpp sends none and
        # closes all items at the end, so its keys are generated and are looked up by item id.
        # the client's index for each item key, or None if the item is omitted
        self._client_indexes: dict[object, int | None] = {}
        self._abandoned_indexes: set[int] = set()  # items that may be open, and will get no more upstream events
        self._keys_by_id: dict[object, object] = {}
        self._latest_key: object = None
        # In the next request, the provider accepts a tool call only after the reasoning item that led to it. An omitted
        # reasoning item is therefore kept, and is written if a call follows it.
        self._pending_reasoning: Json | None = None
        self._phase_fields: Json = {}  # the `phase` of a continuation's message, which is merged into the client's

    def begin_response(self, response: ParsedResponse, *, is_continuation: bool) -> None:
        super().begin_response(response, is_continuation=is_continuation)
        self._client_indexes = {}
        self._abandoned_indexes = set(self._accumulator.open_indexes)
        self._pending_reasoning = None

    @property
    def response_id(self) -> str | None:
        response_id = self._initial_response.get("id")
        return response_id if isinstance(response_id, str) else None

    @property
    def retained_bytes(self) -> int:
        key_count = len(self._client_indexes) + len(self._keys_by_id)
        return self._accumulator.retained_bytes + key_count * MIN_EVENT_BYTES

    def encode_text(self, text: str) -> bytes:
        frames = self._ensure_started() + self._ensure_open_message()
        part = self._accumulator.open_part
        assert part is not None
        items = self._accumulator.items
        items[part.item_index] = items[part.item_index] | self._phase_fields
        return frames + self._emit_event(
            "output_text.delta", part.item_index, content_index=part.part_index, delta=text, logprobs=[]
        )

    def encode_error(self, error: Json) -> bytes:
        # The Python SDK raises only on an event with a nested `error`, and Codex reads only `response.failed`.
        summary = {"code": error["code"], "message": error["message"]}
        frames = self._ensure_started()
        frames += self._encode_numbered_event({"type": "error", **summary, "param": None, "error": error})
        failed_response = self._build_snapshot() | {"status": "failed", "error": summary}
        return frames + self._emit_event("failed", response=failed_response)

    @convert_shape_errors
    def find_call_to_preopen(self, buffered_events: list[StreamEvent]) -> PreopenedToolCall | None:
        item = buffered_events[0].data["item"]
        delta_events = buffered_events[1:_MAX_EVENTS_BEFORE_BRACE]
        arguments_prefix = "".join(event.data.get("delta", "") for event in delta_events)
        if item["type"] != "function_call" or not arguments_prefix.lstrip().startswith("{"):
            return None
        return PreopenedToolCall(item["name"], item | {"arguments": ""})

    def _encode_preopened_start(self, start_item: Json) -> bytes:
        frames = self._ensure_started() + self._close_open_items()
        self._preopened_index = len(self._accumulator.items)
        self._abandoned_indexes.add(self._preopened_index)  # until an upstream item is mapped to it
        return frames + self._emit_event("output_item.added", self._preopened_index, item=start_item)

    def _encode_preopened_arguments(self, fragment: str) -> bytes:
        return self._emit_event("function_call_arguments.delta", self._preopened_index, delta=fragment)

    def _encode_empty_event(self) -> bytes:
        # The Node SDK replaces its accumulated output with each response object, so the snapshot must be complete.
        return self._ensure_started() + self._emit_event("in_progress", response=self._build_snapshot())

    def _encode_event(self, event: StreamEvent) -> bytes:
        if self.is_rewriting:
            return self._rewrite_event(event) if event.payload else event.raw
        if event.kind is _TEXT and self._accumulator.open_part:
            self._accumulator.open_part.text += jsonio.to_bytes(event.text)
        elif event.kind is EventType.START:
            self._record_start(event.data)
        elif event.kind is not EventType.TOOL_CALL or b"output_item" in event.payload:  # argument deltas stay unparsed
            self._record_passthrough_event(event.data)
        if event.payload:
            self._last_passthrough_event = event
        return event.raw

    def _record_start(self, data: Json) -> None:
        if self.is_started:
            return
        self.is_started = True
        if isinstance(data.get("response"), dict):
            self._initial_response = data["response"]

    def _record_passthrough_event(self, data: Json) -> None:
        if data.get("type") == _ITEM_ADDED_TYPE:
            self._register_item(data, len(self._accumulator.items))
        if not _is_item_event(data):
            return
        index = self._find_client_index(data)
        if index is not None:
            self._accumulator.record_event(data, index)

    def _rewrite_event(self, event: StreamEvent) -> bytes:
        data = event.data
        if event.kind is EventType.START:
            frames = b"" if self.is_started else self._encode_numbered_event(data)
            self._record_start(data)
            return frames
        if event.kind is EventType.END:
            return self._ensure_started() + self._encode_terminal_event(data["response"])
        if data.get("type") == _ITEM_ADDED_TYPE:
            return self._ensure_started() + self._rewrite_item_added(event)
        if _is_item_event(data):
            return self._rewrite_item_event(event)
        return self._encode_numbered_event(data)

    def _rewrite_item_event(self, event: StreamEvent) -> bytes:
        data = event.data
        index = self._find_client_index(data)
        if index is None:
            return self._handle_omitted_item_event(event)
        if self.preopened_call and index == self._preopened_index:
            data = self._continue_preopened_call(data, self.preopened_call.start_item)
        elif event.kind is _TEXT:
            data = data | {"delta": event.text}
        return self._encode_numbered_event(data, index)

    def _continue_preopened_call(self, data: Json, start_item: Json) -> Json:
        """Return the event `data` with the ids of `start_item`, by which the client knows the preopened call."""
        if "item" in data:
            ids = {name: start_item[name] for name in ("id", "call_id") if name in start_item}
            return data | {"item": data["item"] | ids}
        data = data | {"item_id": start_item.get("id")}
        if "delta" in data:
            data["delta"] = self._strip_opening_brace(data["delta"])
        return data

    def _handle_omitted_item_event(self, event: StreamEvent) -> bytes:
        """Keep what is still needed from an omitted item: its reasoning, and its new text."""
        item = event.data.get("item") or {}
        if item.get("type") == "reasoning":
            self._pending_reasoning = item
        return self.encode_text(event.text) if event.text else b""

    def _rewrite_item_added(self, event: StreamEvent) -> bytes:
        data = event.data
        item = data["item"]
        if self._preopened_index is not None and self._preopened_index not in self._client_indexes.values():
            self._register_item(data, self._preopened_index)
            return b""
        if self._should_omit_item(event):
            self._register_item(data, index=None)
            if item.get("phase"):  # a message that started as commentary may have become the final answer
                self._phase_fields = {"phase": item["phase"]}
            return b""

        # Items of the current response can be open concurrently. Those of earlier responses will get no more events.
        frames = self._close_items(self._accumulator.open_indexes & self._abandoned_indexes)
        self._abandoned_indexes = set()
        if event.kind is EventType.TOOL_CALL and self._pending_reasoning:
            reasoning_index = len(self._accumulator.items)
            frames += self._emit_event("output_item.added", reasoning_index, item=self._pending_reasoning)
            frames += self._emit_event("output_item.done", reasoning_index, item=self._pending_reasoning)
        self._pending_reasoning = None
        self._phase_fields = {}
        index = len(self._accumulator.items)
        self._register_item(data, index)
        return frames + self._encode_numbered_event(data, index)

    def _should_omit_item(self, event: StreamEvent) -> bool:
        if event.data["item"].get("type") == "compaction":
            return any(item.get("type") == "compaction" for item in self._accumulator.items)
        return event.is_repeat and event.kind is not EventType.TOOL_CALL

    def _encode_terminal_event(self, body: Json) -> bytes:
        """Close all open items, and encode the upstream's final response object `body` with the client's output."""
        is_truncated = self.response.is_truncated
        frames = self._close_open_items(message_status="incomplete" if is_truncated else "completed")
        if is_truncated:
            body = mark_incomplete(body)
        body = omit_keys(body, "output_text") | {"id": self.response_id, "output": self._accumulator.items}
        if self.usage:
            body["usage"] = self.usage
        return frames + self._emit_event(body.get("status", "completed"), response=body)

    def _ensure_started(self) -> bytes:
        """Switch to rewriting, and return a `response.created` event if the client has not received one."""
        self.is_rewriting = True
        if self.is_started:
            return b""
        body: Json = {
            "id": f"resp_{self.identity.id}",
            "object": "response",
            "created_at": self.identity.created,
            "model": self.identity.model,
            "status": "in_progress",
            "output": [],
        }
        self._record_start({"response": body})
        return self._emit_event("created", response=body)

    def _ensure_open_message(self) -> bytes:
        """Return the events that open a message and a text part, unless the client already has one open."""
        accumulator = self._accumulator
        part = accumulator.open_part
        if part and accumulator.items[part.item_index].get("type") == "message":
            return b""
        frames = self._close_open_items()
        index = len(accumulator.items)
        self._abandoned_indexes.add(index)
        message = {
            "type": "message",
            "id": f"msg_{self.identity.id}{index}",
            "role": "assistant",
            "status": "in_progress",
            "content": [],
        }
        frames += self._emit_event("output_item.added", index, item=message | self._phase_fields)
        return frames + self._emit_event("content_part.added", index, content_index=0, part=EMPTY_TEXT_PART)

    def _close_open_items(self, message_status: str = "completed") -> bytes:
        return self._close_items(self._accumulator.open_indexes, message_status)

    def _close_items(self, indexes: set[int], message_status: str = "completed") -> bytes:
        accumulator = self._accumulator
        frames = bytearray()
        for index in sorted(indexes):
            part = accumulator.get_open_part(index)
            if part:
                frames += self._close_part(part)
            item = accumulator.items[index]
            if item.get("type") == "message":
                item = item | {"status": message_status}
            elif "status" in item:  # if the provider sent no status, it would reject one in the next request
                item = item | {"status": "incomplete"}
            frames += self._emit_event("output_item.done", index, item=item)
        return bytes(frames)

    def _close_part(self, open_part: OpenPart) -> bytes:
        """Return the two events that end the text of `open_part` and then the part itself."""
        part = self._accumulator.build_part(open_part)
        location = {f"{open_part.list_name}_index": open_part.part_index}
        text_subject = str(part.get("type")).replace("summary_text", "reasoning_summary_text")
        content = {"refusal": part["refusal"]} if text_subject == "refusal" else {"text": part["text"], "logprobs": []}
        frames = self._emit_event(f"{text_subject}.done", open_part.item_index, **location, **content)
        return frames + self._emit_event(f"{open_part.subject}.done", open_part.item_index, **location, part=part)

    def _build_snapshot(self) -> Json:
        """Return the response object with all output that the client has received."""
        return self._initial_response | {"output": self._accumulator.build_output()}

    def _register_item(self, data: Json, index: int | None) -> None:
        """Map the item that the event `data` adds to the client's `index`, or to None if it is omitted."""
        key = data.get("output_index", len(self._client_indexes))
        self._latest_key = key
        replaced_index = self._client_indexes.get(key)
        if replaced_index is not None:
            self._abandoned_indexes.add(replaced_index)
        if index is not None:
            self._abandoned_indexes.discard(index)
        self._client_indexes[key] = index
        self._keys_by_id |= dict.fromkeys(_get_item_ids(data), key)

    def _find_client_index(self, data: Json) -> int | None:
        """Return the client's index of the item that the event `data` belongs to, or None if it is omitted."""
        if "output_index" in data:
            return self._client_indexes.get(data["output_index"])
        for item_id in _get_item_ids(data):
            if item_id in self._keys_by_id:
                return self._client_indexes.get(self._keys_by_id[item_id])
        return self._client_indexes.get(self._latest_key)

    def _emit_event(self, type_suffix: str, index: int | None = None, **fields: object) -> bytes:
        """Return a proxy-generated event, which belongs to the item at `index` if that is given."""
        if index is not None and "item" not in fields:
            fields["item_id"] = self._accumulator.items[index].get("id")
        return self._encode_numbered_event({"type": f"response.{type_suffix}", **fields}, index)

    def _encode_numbered_event(self, data: Json, index: int | None = None) -> bytes:
        """Give the event `data` its sequence number and item `index`, record it, and return its frame."""
        if self._last_passthrough_event:
            self._sequence_number = self._last_passthrough_event.data.get("sequence_number") or 0
            self._last_passthrough_event = None
        self._sequence_number += 1
        data = data | {"sequence_number": self._sequence_number}
        if index is not None:
            self._accumulator.record_event(data, index)
            data["output_index"] = index
        return sse.encode_named_frame(data)


def _is_item_event(data: Json) -> bool:
    return "item_id" in data or "item" in data or "output_index" in data


def _get_item_ids(data: Json) -> list[object]:
    item = data.get("item") or {}
    return [item_id for item_id in (data.get("item_id"), item.get("call_id"), item.get("id")) if item_id]
