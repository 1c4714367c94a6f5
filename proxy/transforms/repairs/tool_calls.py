"""Repair the ids, names and arguments of tool calls."""

import re
from collections.abc import Callable

from proxy.core import jsonio
from proxy.core.errors import UnexpectedShapeError
from proxy.core.jsonio import Json, omit_keys
from proxy.protocol.canonical.identifiers import (
    SHORT_ID_PATTERN,
    CallIdMap,
    build_tool_alias,
    compute_short_id,
    is_valid_tool_name,
)
from proxy.protocol.history_editor import ToolCall
from proxy.protocol.request import RequestBody
from proxy.transforms.repairs.rule import replace_body_if_changed, replace_items_if_changed
from proxy.transforms.repairs.tool_definitions import map_functions

_REPORTED_MAX_LENGTH = re.compile(
    r"(?:max(?:imum)?(?: length)?(?: of| is)?|at most|less than or equal to|up to|exceeds?|longer than|length of|\{\d,)"
    r" ?(\d{1,3})\b"
)
# Mistral requires call ids of exactly nine alphanumeric characters.
_SHORT_ID_LENGTH = 9
_SHORT_ID_REQUIRED = re.compile(r"length of 9\b|\b(?:9|nine) (?:\w+ )?char|\{9\}")
_DEFAULT_MAX_ID_LENGTH = 40
_DEFAULT_MAX_NAME_LENGTH = 64
_MIN_ALIAS_LENGTH = 20
# The Responses API accepts only item ids of this form. For the item types below, the id is optional.
_VALID_ITEM_ID = re.compile(r"(?:msg|fc|ctc|fco|ctco)_[\w-]{1,58}")
_ITEM_TYPES_WITH_OPTIONAL_ID = ("message", "function_call", "function_call_output", "custom_tool_call")

# These patterns match the lengths that the edits can apply: 9 to 999 for a call id, and 20 to 999 for a tool name.
ID_LENGTH_DETAIL = r"9|[1-9][0-9]{1,2}"
NAME_LENGTH_DETAIL = r"[2-9][0-9]|[1-9][0-9]{2}"


def extract_max_id_length(error_text: str, _request: RequestBody) -> list[str]:
    if _SHORT_ID_REQUIRED.search(error_text):
        return [str(_SHORT_ID_LENGTH)]
    max_length = _extract_max_length(error_text, default=_DEFAULT_MAX_ID_LENGTH)
    return [str(max(max_length, _SHORT_ID_LENGTH))]


def extract_max_name_length(error_text: str, _request: RequestBody) -> list[str]:
    max_length = _extract_max_length(error_text, default=_DEFAULT_MAX_NAME_LENGTH)
    return [str(max(max_length, _MIN_ALIAS_LENGTH))]


def rewrite_call_ids(request: RequestBody, max_length: str) -> RequestBody:
    """Replace each call id that is invalid, duplicated or longer than `max_length`, in the call and in its result."""
    if request.has_server_side_history:
        # The provider identifies its stored calls by their original ids.
        return request
    editor = request.api.history_editor
    if int(max_length) == _SHORT_ID_LENGTH:
        id_map = CallIdMap(SHORT_ID_PATTERN)
    else:
        id_map = CallIdMap(re.compile(rf"[a-zA-Z0-9_-]{{1,{max_length}}}"))

    def rewrite_call(call: ToolCall) -> ToolCall:
        return call._replace(id=id_map.assign_call_id(call.id))

    def rewrite_item(item: Json) -> Json:
        item = editor.map_result_ids(item, id_map.resolve_result_id)
        return editor.map_tool_calls(item, rewrite_call)

    return replace_items_if_changed(request, [rewrite_item(item) for item in request.items])


def drop_invalid_item_ids(request: RequestBody, _detail: str) -> RequestBody:
    """Remove optional item ids that the Responses API rejects, such as those that another provider generated."""
    items = [omit_keys(item, "id") if _has_invalid_optional_id(item) else item for item in request.items]
    return replace_items_if_changed(request, items)


def build_tool_aliases(request: RequestBody, max_length: int) -> dict[str, str]:
    """Return an alias for each tool whose name is invalid or longer than `max_length`, keyed by that name."""
    aliases = {name: _build_valid_name(name, max_length) for name in request.metadata.tool_names}
    return {name: alias for name, alias in aliases.items() if alias != name}


def replace_invalid_tool_names(request: RequestBody, detail: str) -> RequestBody:
    """Replace invalid tool names with aliases in the history, `tools` and `tool_choice`. `detail` is the max length."""
    max_length = int(detail)

    def rename_call(call: ToolCall) -> ToolCall:
        return call._replace(name=_build_valid_name(call.name, max_length))

    def rename_object(parent: Json) -> Json:
        name = parent.get("name")
        if not isinstance(name, str):
            return parent
        return parent | {"name": _build_valid_name(name, max_length)}

    request = _map_tool_calls(request, rename_call)
    items = [rename_object(item) if item.get("role") == "tool" else item for item in request.items]
    request = replace_items_if_changed(request, items)
    body = map_functions(request.parsed, rename_object, key="tools")
    body = map_functions(body, rename_object, key="tool_choice")
    return replace_body_if_changed(request, body)


def normalize_arguments(request: RequestBody, _detail: str) -> RequestBody:
    """Make the arguments of each tool call a JSON object, encoded as the API requires.

    Malformed arguments are kept under the key `invalid_arguments`, because the tool's error result refers to them.
    """
    requires_string = request.api.history_editor.has_text_arguments

    def normalize_call(call: ToolCall) -> ToolCall:
        arguments = _parse_arguments(call.arguments)
        if not isinstance(arguments, dict):
            arguments = _wrap_invalid_arguments(call.arguments)
        elif isinstance(call.arguments, str) == requires_string:
            return call
        if requires_string:
            arguments = jsonio.dumps(arguments).decode()
        return call._replace(arguments=arguments)

    return _map_tool_calls(request, normalize_call)


def _extract_max_length(error_text: str, default: int) -> int:
    match = _REPORTED_MAX_LENGTH.search(error_text)
    return int(match[1]) if match else default


def _has_invalid_optional_id(item: Json) -> bool:
    is_id_optional = "role" in item or item.get("type") in _ITEM_TYPES_WITH_OPTIONAL_ID
    return is_id_optional and not _VALID_ITEM_ID.fullmatch(str(item.get("id")))


def _map_tool_calls(request: RequestBody, edit: Callable[[ToolCall], ToolCall]) -> RequestBody:
    editor = request.api.history_editor
    return replace_items_if_changed(request, [editor.map_tool_calls(item, edit) for item in request.items])


def _build_valid_name(name: str, max_length: int) -> str:
    """Return `name` if it is empty or valid, or else a deterministic alias of at most `max_length` characters."""
    if not name:
        return name
    if is_valid_tool_name(name, max_length) and not name[0].isdigit():
        return name
    return build_tool_alias(name, compute_short_id(name), max_length)


def _parse_arguments(arguments: object) -> object:
    """Return the decoded `arguments`, or None if they are a string that is not valid JSON."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return jsonio.loads(arguments)
    except UnexpectedShapeError:
        return None


def _wrap_invalid_arguments(arguments: object) -> Json:
    if not arguments or str(arguments).isspace():
        return {}
    return {"invalid_arguments": arguments}
