"""Merge several Chat Completions responses into one stream.

A client builds its message by accumulating deltas: it concatenates strings, and merges list entries that have the same
`index`. Content that a later response repeats must therefore be omitted, and each new list entry needs an unused index.
"""

from contextlib import suppress

from proxy.adapters.chat.events import CALL_FIELDS, REASONING_FIELDS, get_truncation_reason
from proxy.core import jsonio
from proxy.core.jsonio import Json, omit_keys
from proxy.core.text import count_common_prefix
from proxy.protocol import sse
from proxy.protocol.history_editor import extract_text
from proxy.protocol.response import MIN_EVENT_BYTES, EventType, ParsedResponse, StreamEvent
from proxy.protocol.stream_rewriter import PreopenedToolCall, ResponseIdentity, StreamRewriter
from proxy.protocol.validation import SHAPE_ERRORS, convert_shape_errors

# A global is faster to look up than an enum member.
_TEXT = EventType.TEXT
_TOOL_CALL = EventType.TOOL_CALL
_IDENTITY_FIELDS = ("id", "object", "created", "model")
# Only these delta fields are forwarded while a continuation is repeating earlier output.
_FIELDS_KEPT_IN_REPEATS = ("role", "content", "refusal", *CALL_FIELDS)

# A key is the name of a list in a delta, such as `reasoning_details`, and an entry's upstream index in that list.
type _EntryKey = tuple[str, int]


class ChatStreamRewriter(StreamRewriter):
    """This rewriter gives every chunk the same identity, and removes repeated roles, reasoning and list entries."""

    def __init__(self, identity: ResponseIdentity) -> None:
        super().__init__(identity)
        # These describe what the client has received.
        self._identity_fields: Json = {}
        self._choices_with_role: set[int] = set()
        self._reasoning = bytearray()
        self._list_lengths: dict[str, int] = {}
        # These describe the current response.
        self._earlier_reasoning = ""  # the reasoning that the client had before this response
        self._repeated_reasoning_chars = 0  # the length of the prefix of `_earlier_reasoning` that was repeated
        self._client_indexes: dict[_EntryKey, int | None] = {}  # None for an entry that is omitted

    def begin_response(self, response: ParsedResponse, *, is_continuation: bool) -> None:
        super().begin_response(response, is_continuation=is_continuation)
        self._earlier_reasoning = jsonio.to_text(self._reasoning)
        self._repeated_reasoning_chars = 0
        self._client_indexes = {}

    @property
    def retained_bytes(self) -> int:
        entry_count = len(self._choices_with_role) + len(self._list_lengths) + len(self._client_indexes)
        return len(self._reasoning) + len(self._earlier_reasoning) + entry_count * MIN_EVENT_BYTES

    def encode_text(self, text: str) -> bytes:
        self.is_rewriting = True
        return self._encode_delta({"content": text})

    def encode_error(self, error: Json) -> bytes:
        return sse.encode_frame({"error": error})

    @convert_shape_errors
    def find_call_to_preopen(self, buffered_events: list[StreamEvent]) -> PreopenedToolCall | None:
        entry = buffered_events[0].data["choices"][0]["delta"]["tool_calls"][0]
        name = entry["function"]["name"]
        if entry.get("index") != 0 or not self.response.has_object_arguments:
            return None
        return PreopenedToolCall(name, entry | {"function": {"name": name, "arguments": ""}})

    def _encode_preopened_start(self, start_item: Json) -> bytes:
        return self._encode_delta({"tool_calls": [start_item]})

    def _encode_preopened_arguments(self, fragment: str) -> bytes:
        return self._encode_delta({"tool_calls": [{"index": 0, "function": {"arguments": fragment}}]})

    def _encode_empty_event(self) -> bytes:
        return self._encode_delta({})

    def _encode_event(self, event: StreamEvent) -> bytes:
        is_output_delta = event.kind is _TEXT or event.kind is _TOOL_CALL
        if is_output_delta and self.is_started and not self.is_rewriting:
            return event.raw
        chunk = event.data
        if "choices" not in chunk:
            return event.raw
        choices = chunk["choices"] or []
        if choices and not self.is_started:
            self.is_started = True
            self._identity_fields = _get_identity_fields(chunk)
        if self.is_rewriting:
            choices = [self._rewrite_choice(choice, event) for choice in choices]
        for choice in choices:
            self._record_choice(choice)
        return self._encode_rewritten_chunk(chunk, choices) if self.is_rewriting else event.raw

    def _encode_rewritten_chunk(self, chunk: Json, choices: list[Json]) -> bytes:
        if chunk.get("model"):
            self._identity_fields["model"] = chunk["model"]
        chunk = chunk | self._identity_fields | {"choices": choices}
        if self.usage and chunk.get("usage"):
            chunk["usage"] = self.usage
        return sse.encode_frame(chunk)

    def _record_choice(self, choice: Json) -> None:
        """Record that the client receives `choice`."""
        delta = choice.get("delta") or {}
        if delta.get("role"):
            self._choices_with_role.add(choice.get("index", 0))
        self._reasoning += jsonio.to_bytes(extract_text(delta.get("reasoning_content") or delta.get("reasoning")))
        for list_name in _find_indexed_lists(delta):
            for entry in delta[list_name]:
                index = entry["index"]
                self._list_lengths[list_name] = max(self._list_lengths.get(list_name, 0), index + 1)
                if not self.is_rewriting:
                    self._client_indexes[list_name, index] = index

    def _encode_delta(self, delta: Json) -> bytes:
        """Return a proxy-generated chunk that adds `delta` to the first choice."""
        if not self.is_started:
            self.is_started = True
            self._identity_fields = self._build_identity_fields()
        if 0 not in self._choices_with_role:
            self._choices_with_role.add(0)
            self.is_rewriting = True
            delta = {"role": "assistant"} | delta
        choice = {"index": 0, "delta": delta, "finish_reason": None}
        return sse.encode_frame(self._identity_fields | {"choices": [choice]})

    def _build_identity_fields(self) -> Json:
        """Return the identity of a stream that the proxy starts, preferring that of a buffered upstream chunk."""
        fields: Json = {
            "id": f"chatcmpl-{self.identity.id}",
            "object": "chat.completion.chunk",
            "created": self.identity.created,
            "model": self.identity.model,
        }
        with suppress(*SHAPE_ERRORS):
            fields |= _get_identity_fields(jsonio.loads(self.response.first_payload))
        return fields

    def _rewrite_choice(self, choice: Json, event: StreamEvent) -> Json:
        delta = omit_keys(choice.get("delta") or {}, "role")
        if choice.get("index", 0) not in self._choices_with_role:  # the role may have been in an omitted tool call
            delta = {"role": "assistant"} | delta
        is_only_choice = len(event.data["choices"]) == 1
        if delta.get("content") and is_only_choice and extract_text(delta["content"]) != event.text:
            delta["content"] = event.text
        delta = self._remove_repeated_content(delta, is_repeat=event.is_repeat)
        if self.preopened_call and delta.get("tool_calls"):
            delta["tool_calls"] = [self._continue_preopened_call(entry) for entry in delta["tool_calls"]]
        has_truncated_calls = self.response.is_truncated and self.response.has_tool_calls
        if has_truncated_calls and event.kind is EventType.END:
            delta = omit_keys(delta, *CALL_FIELDS)
            if choice.get("finish_reason") and not get_truncation_reason(choice):
                choice = choice | {"finish_reason": "length"}
        return choice | {"delta": delta}

    def _continue_preopened_call(self, entry: Json) -> Json:
        """Reduce an `entry` of the first tool call to the arguments that the client does not have yet."""
        if entry.get("index", 0) != 0:
            return entry
        function = entry.get("function") or {}
        fragment = self._strip_opening_brace(function.get("arguments") or "")
        return {"index": 0, "function": {"arguments": fragment}}

    def _remove_repeated_content(self, delta: Json, *, is_repeat: bool) -> Json:
        if is_repeat and any(map(delta.get, CALL_FIELDS)):
            is_repeat = False  # the other fields next to a tool call may contain its signature
        for list_name in _find_indexed_lists(delta):
            delta[list_name] = self._renumber_entries(list_name, delta[list_name], is_repeat=is_repeat)
        if is_repeat:
            return {name: value for name, value in delta.items() if name in _FIELDS_KEPT_IN_REPEATS}

        reasoning_fields = [name for name in REASONING_FIELDS if isinstance(delta.get(name), str)]
        if reasoning_fields:
            new_reasoning = self._strip_repeated_reasoning(delta[reasoning_fields[0]])
            delta |= dict.fromkeys(reasoning_fields, new_reasoning)
        return {name: value for name, value in delta.items() if value != []}

    def _renumber_entries(self, list_name: str, entries: list[Json], *, is_repeat: bool) -> list[Json]:
        """Return `entries` with the client's indexes.

        A signed entry is valid only exactly as one response sent it, so it is forwarded entirely or not at all.
        """
        forwarded_entries = []
        for entry in entries:
            key = (list_name, entry["index"])
            if key not in self._client_indexes:
                self._client_indexes[key] = None if is_repeat else self._allocate_index(list_name)
            client_index = self._client_indexes[key]
            if client_index is not None:
                forwarded_entries.append(entry | {"index": client_index})
        return forwarded_entries

    def _allocate_index(self, list_name: str) -> int:
        index = self._list_lengths.get(list_name, 0)
        self._list_lengths[list_name] = index + 1
        return index

    def _strip_repeated_reasoning(self, fragment: str) -> str:
        """Return the new part of `fragment`. A retried response may start with the same reasoning as before."""
        start = self._repeated_reasoning_chars
        expected_fragment = self._earlier_reasoning[start : start + len(fragment)]
        common_chars = count_common_prefix(expected_fragment, fragment)
        if common_chars == len(fragment):
            self._repeated_reasoning_chars += common_chars
        else:  # the reasoning has diverged, so everything after this is new
            self._repeated_reasoning_chars = len(self._earlier_reasoning)
        return fragment[common_chars:]


def _get_identity_fields(chunk: Json) -> Json:
    return {name: chunk[name] for name in _IDENTITY_FIELDS if chunk.get(name)}


def _find_indexed_lists(delta: Json) -> list[str]:
    """Return the names of the lists in `delta` whose entries have an index.

    `tool_calls` is excluded, because the client receives the tool calls of only one response.
    """
    list_names = [name for name, value in delta.items() if value and isinstance(value, list) and name != "tool_calls"]
    return [name for name in list_names if all(map(_has_index, delta[name]))]


def _has_index(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("index"), int)
