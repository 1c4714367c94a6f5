"""Parse Responses stream events, and the response object that buffered responses share with them.

An event's type has the form `response.SUBJECT.STEP`, as in `response.output_item.done`. The step is optional.
"""

from typing import Any

import msgspec

from proxy.core import jsonio
from proxy.core.jsonio import Json
from proxy.protocol.history_editor import extract_text
from proxy.protocol.response import EventType, FinishReason, ParsedResponse, StreamEvent
from proxy.protocol.validation import convert_shape_errors

EMPTY_TEXT_PART: Json = {"type": "output_text", "text": "", "annotations": []}
START_SUBJECTS = ("created", "queued", "in_progress")
_END_SUBJECTS = ("completed", "incomplete", "failed")
_CLIENT_CALL_TYPES = frozenset({"function", "custom_tool", "local_shell", "apply_patch", "computer"})
_OUTPUT_LIMIT_REASONS = ("max_output_tokens", "max_tokens", "length")
_TEXT_DELTA_TYPE = "response.output_text.delta"
_EVENT_TYPES_BY_SUBJECT = {
    **dict.fromkeys(START_SUBJECTS, EventType.START),
    "content_part": EventType.DEFERRED,
    "output_text": EventType.DEFERRED,
    "reasoning_summary_part": EventType.DEFERRED,
    "compaction": EventType.DEFERRED,
    # A search is useless until it is done, so it is buffered, and an interruption leaves no partial search. The events
    # of other hosted tools are forwarded at once, because a request with such a tool is never retried.
    "web_search_call": EventType.DEFERRED,
    "x_search_call": EventType.DEFERRED,
    "file_search_call": EventType.DEFERRED,
    "function_call_arguments": EventType.TOOL_CALL,
    "custom_tool_call_input": EventType.TOOL_CALL,
    "error": EventType.ERROR,
}


class _EventHeader(msgspec.Struct, gc=False):
    """The fields that are enough to handle a delta event."""

    type: str = ""
    delta: Any = None


_HEADER_DECODER = msgspec.json.Decoder(_EventHeader)


def split_event_type(event_type: str) -> tuple[str, str]:
    """Return the subject and the step of `event_type`."""
    subject, _, step = event_type.removeprefix("response.").partition(".")
    return subject, step


def is_client_call(item: Json) -> bool:
    """Return whether the output `item` is a call that the client executes."""
    item_type = item.get("type", "")
    if item_type == "shell_call":  # the provider executes a shell whose environment is a container
        environment = item.get("environment") or {}
        return environment.get("type") in (None, "local")
    return item_type.removesuffix("_call") in _CLIENT_CALL_TYPES or item.get("execution") == "client"


def record_response(body: Json, response: ParsedResponse) -> None:
    """Record `body`, which is a buffered response or the response object of a terminal event, in `response`."""
    if body.get("status") == "failed":
        error = body.get("error")
        response.error = {"error": error or {"message": "status: failed"}}
        response.is_error_detail_pending = not error
        return
    _record_response_id(body, response)
    response.record_usage(body)
    response.has_other_output |= body.get("status") != "completed"
    for index, item in enumerate(body.get("output") or ()):
        _record_item(item, index, response)
    response.record_finish(_determine_finish_reason(body, response))


def mark_incomplete(body: Json) -> Json:
    """Return the response `body` marked as truncated by the output limit, unless it is already incomplete."""
    if body.get("status") == "incomplete":
        return body
    return body | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}


def parse_text_delta(payload: bytes) -> object:
    header = _HEADER_DECODER.decode(payload)
    return header.delta if header.type == _TEXT_DELTA_TYPE else None


@convert_shape_errors
def parse_event(raw: bytes, payload: bytes, response: ParsedResponse) -> StreamEvent:
    if payload.startswith(b"[DONE]"):
        return StreamEvent(EventType.IGNORABLE, raw)
    header = jsonio.decode_fields(_HEADER_DECODER, payload)
    if header.type == _TEXT_DELTA_TYPE and header.delta:
        return StreamEvent(EventType.TEXT, raw, payload, str(header.delta))

    subject, step = split_event_type(header.type)
    event = StreamEvent(_EVENT_TYPES_BY_SUBJECT.get(subject, EventType.IGNORABLE), raw, payload)
    if event.kind is EventType.TOOL_CALL:
        return event  # argument deltas are numerous and are not parsed, because the final item repeats them
    if event.data.get("error"):
        event.kind = EventType.ERROR
    elif subject in START_SUBJECTS:
        _record_response_id(event.data.get("response"), response)
    elif subject not in _EVENT_TYPES_BY_SUBJECT:
        event.kind = _parse_event_data(subject, step, event.data, response)
    return event


def _parse_event_data(subject: str, step: str, data: Json, response: ParsedResponse) -> EventType:
    """Record an event whose type depends on its `data`, and return that type."""
    if subject in _END_SUBJECTS:
        record_response({"status": subject} | data["response"], response)
        if response.error:
            return EventType.ERROR
        response.has_terminal_event = True
        return EventType.END
    if subject == "output_item":
        return _parse_item_event(step, data["item"], response)
    if not data.keys() & {"item_id", "output_index", "delta"}:
        return EventType.IGNORABLE
    response.has_refusal |= subject == "refusal"
    return EventType.DEFERRED if step == "done" else EventType.OUTPUT


def _parse_item_event(step: str, item: Json, response: ParsedResponse) -> EventType:
    if is_client_call(item):
        response.has_tool_calls = True
        return EventType.TOOL_CALL
    is_message = item.get("type") == "message"
    response.has_other_output |= item.get("type") not in ("message", "reasoning")
    if step == "added":
        response.has_hidden_work = not is_message
        return EventType.BLOCK_START
    return EventType.DEFERRED if is_message else EventType.BLOCK_FINAL


def _record_response_id(body: object, response: ParsedResponse) -> None:
    if isinstance(body, dict) and isinstance(body.get("id"), str):
        response.id = body["id"]


def _record_item(item: Json, index: int, response: ParsedResponse) -> None:
    if is_client_call(item):
        response.add_arguments(index, item.get("arguments") or "", item.get("name"))
    elif item.get("type") == "reasoning":
        response.add_reasoning(extract_text(item.get("content") or item.get("summary")))
    elif item.get("type") == "message":
        response.has_refusal |= any(part.get("type") == "refusal" for part in item.get("content") or ())
    else:
        response.has_other_output = True


def _determine_finish_reason(body: Json, response: ParsedResponse) -> FinishReason:
    if body.get("status") == "incomplete":
        details = body.get("incomplete_details") or {}
        reason = details.get("reason", "max_output_tokens")
        return FinishReason.OUTPUT_LIMIT if reason in _OUTPUT_LIMIT_REASONS else FinishReason.FILTERED
    # llama.cpp reports "completed" even if the output reached the limit.
    if response.server_header == b"llama.cpp" and response.output_limit:
        usage = response.usage or {}
        if usage.get("output_tokens", 0) >= response.output_limit:
            response.is_finish_reason_corrected = True
            return FinishReason.OUTPUT_LIMIT
    return FinishReason.COMPLETE
