"""Parse and join buffered responses of the Responses API. `ClientApi` documents the public functions."""

from proxy.adapters.responses.events import EMPTY_TEXT_PART, is_client_call, mark_incomplete, record_response
from proxy.core.jsonio import Json
from proxy.protocol.history_editor import append_to_text_parts, extract_text
from proxy.protocol.response import ParsedResponse
from proxy.protocol.validation import convert_shape_errors


@convert_shape_errors
def record_output(body: Json, response: ParsedResponse) -> None:
    if isinstance(body.get("output"), list) or body.get("status") in ("queued", "in_progress"):
        record_response(body, response)


@convert_shape_errors
def get_response_text(body: Json) -> str:
    return "".join(extract_text(item.get("content")) for item in body["output"] if item.get("type") == "message")


@convert_shape_errors
def remove_calls_and_mark_truncated(body: Json) -> Json:
    return mark_incomplete(body) | {"output": [item for item in body["output"] if not is_client_call(item)]}


@convert_shape_errors
def join_responses(earlier: Json, later: Json, added_text: str) -> Json:
    earlier_items = [item for item in earlier["output"] if not _is_unfinished_item(item)]
    message_index = max(index for index, item in enumerate(earlier_items) if item.get("type") == "message")
    message = earlier_items[message_index]
    content = append_to_text_parts(message["content"], added_text, EMPTY_TEXT_PART)
    earlier_items[message_index] = message | {"content": content, "status": later.get("status", "completed")}

    later_items = [item for item in later["output"] if item.get("type") not in ("message", "compaction")]
    # In the next request, the provider accepts a reasoning item only in front of the item that it led to.
    while later_items and later_items[-1].get("type") == "reasoning":
        later_items.pop()

    joined = later | {"output": earlier_items + later_items}
    if "output_text" in joined:
        joined["output_text"] = get_response_text(joined)
    return joined


def _is_unfinished_item(item: Json) -> bool:
    """Return whether `item` is reasoning or a hosted call that the output limit truncated."""
    return item.get("type") != "message" and item.get("status") in ("in_progress", "searching", "incomplete")
