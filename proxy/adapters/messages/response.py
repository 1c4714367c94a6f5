"""Parse and join buffered Messages responses. `ClientApi` documents the public functions."""

from proxy.adapters.messages.events import HOSTED_CALL_TYPES, THINKING_TYPES, record_message
from proxy.core.jsonio import Json
from proxy.protocol.history_editor import append_to_text_parts, extract_text
from proxy.protocol.response import ParsedResponse
from proxy.protocol.validation import convert_shape_errors

# These blocks of a continuation are omitted when it is joined. Its text is added separately, its thinking would not
# validate without the continuation prompt, and a compaction block would replace everything before it.
_OMITTED_CONTINUATION_TYPES = ("text", "compaction", *THINKING_TYPES)


@convert_shape_errors
def record_output(body: Json, response: ParsedResponse) -> None:
    if isinstance(body.get("content"), list):
        record_message(body, response)


@convert_shape_errors
def get_response_text(body: Json) -> str:
    return extract_text(body["content"])


@convert_shape_errors
def remove_calls_and_mark_truncated(body: Json) -> Json:
    return body | {"content": [block for block in body["content"] if block.get("type") != "tool_use"]}


@convert_shape_errors
def join_responses(earlier: Json, later: Json, added_text: str) -> Json:
    earlier_blocks = _remove_unfinished_hosted_calls(earlier["content"])
    earlier_blocks = append_to_text_parts(earlier_blocks, added_text, {"type": "text", "text": ""})
    later_blocks = [block for block in later["content"] if block.get("type") not in _OMITTED_CONTINUATION_TYPES]
    return later | {"content": earlier_blocks + later_blocks}


def _remove_unfinished_hosted_calls(blocks: list[Json]) -> list[Json]:
    """Remove each hosted call that was truncated before its result, which would be rejected in the next request."""
    finished_ids = {block.get("tool_use_id") for block in blocks}
    return [block for block in blocks if block.get("type") not in HOSTED_CALL_TYPES or block.get("id") in finished_ids]
