"""Read and edit the history of a Responses request."""

from collections.abc import Callable

from proxy.adapters.responses.events import EMPTY_TEXT_PART
from proxy.core.jsonio import Json, omit_keys
from proxy.protocol.history_editor import Content, HistoryEditor, InlineImage, Role, ToolCall
from proxy.protocol.validation import ItemSchema, convert_shape_errors

_ROLES = {"user": Role.USER, "assistant": Role.ASSISTANT}


class ResponsesHistoryEditor(HistoryEditor):
    """In Responses, every message, reasoning block, tool call and tool result is its own item."""

    history_key = "input"
    instructions_key = "instructions"
    item_schema = ItemSchema
    text_type = "input_text"
    image_type = "input_image"
    attachment_types = frozenset({"input_image", "input_file", "input_audio", "computer_screenshot"})

    def get_items(self, body: Json) -> list[Json]:
        items = body.get("input") or []
        return [self.build_message("user", items)] if isinstance(items, str) else items

    def get_role(self, item: Json) -> Role:
        if "role" in item:
            return _ROLES.get(item["role"], Role.SYSTEM)
        item_type = _get_item_type(item)
        if item_type.endswith(("_output", "_approval_response")):
            return Role.TOOL_RESULT
        if item_type.endswith(("reasoning", "_call", "_approval_request")) or "call_id" in item:
            return Role.ASSISTANT
        return Role.SYSTEM

    def build_message(self, role: str, text: str) -> Json:
        if role == "assistant":  # llama.cpp accepts no shorter form
            return {"type": "message", "role": role, "content": [EMPTY_TEXT_PART | {"text": text}]}
        return super().build_message(role, text)

    def get_tool_calls(self, item: Json) -> list[ToolCall]:
        if not item.get("call_id") or not _get_item_type(item).endswith("_call"):
            return []
        name = item.get("name") or item["type"]
        # Each type of call has its own field for the arguments.
        arguments = item.get("arguments") or item.get("input") or item.get("action") or item.get("operation")
        return [ToolCall(item["call_id"], name, arguments, kind=item["type"])]

    def get_tool_results(self, item: Json) -> dict[str, Json]:
        if item.get("call_id") and self.get_role(item) is Role.TOOL_RESULT:
            return {item["call_id"]: item}
        return {}

    def get_result_content(self, result: Json) -> Content:
        return result.get("output")

    def build_tool_result(self, call: ToolCall, text: str) -> Json:
        return {"type": f"{call.kind}_output", "call_id": call.id, "output": text}

    def map_tool_calls(self, item: Json, edit: Callable[[ToolCall], ToolCall]) -> Json:
        if not self.get_tool_calls(item):
            return item
        if item["type"] != "function_call":  # only the id of any other type of call can be edited
            edited = edit(ToolCall(item["call_id"], name="", arguments="{}"))
            return item | {"call_id": edited.id}
        edited = edit(ToolCall(item["call_id"], item.get("name") or "", item.get("arguments")))
        return item | {"call_id": edited.id, "name": edited.name, "arguments": edited.arguments}

    def map_result_ids(self, item: Json, edit: Callable[[str], str]) -> Json:
        if not self.get_tool_results(item):
            return item
        return item | {"call_id": edit(item["call_id"])}

    def map_result_contents(self, item: Json, edit: Callable[[Content], Content]) -> Json:
        # Other types of result have a fixed shape, which inserting a truncation marker would invalidate.
        is_editable = isinstance(item.get("output"), str) or _get_item_type(item).startswith(("function_", "custom_"))
        if is_editable and "output" in item and self.get_tool_results(item):
            return item | {"output": edit(item["output"])}
        return item

    def get_inline_image(self, part: Json) -> InlineImage | None:
        return InlineImage.from_url(part.get("image_url"))

    def replace_image(self, part: Json, image: InlineImage) -> Json:
        return part | {"image_url": image.url}

    def get_hosted_call_ids(self, item: Json) -> list[str]:
        item_type = item.get("type")
        if item_type == "mcp_approval_request":
            return [item.get("id", "")]
        if item_type in ("program", "program_output"):
            return [item.get("call_id", "")]
        if item.get("approval_request_id"):
            return [item["approval_request_id"]]
        return []

    def is_persistent(self, item: Json) -> bool:
        return item.get("type") == "tool_search_output"  # it defines more tools for the model

    def remove_reasoning(self, items: list[Json]) -> list[Json]:
        return [_unlink_from_reasoning(item) for item in items if item.get("type") != "reasoning"]


HISTORY_EDITOR = ResponsesHistoryEditor()


@convert_shape_errors
def has_server_side_history(body: Json) -> bool:
    if body.get("previous_response_id") or body.get("conversation"):
        return True
    return any(map(is_item_reference, HISTORY_EDITOR.get_items(body)))


def is_item_reference(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    return item.get("type") == "item_reference" or item.keys() == {"id"}


def _get_item_type(item: Json) -> str:
    return item.get("type") or ""


def _unlink_from_reasoning(item: Json) -> Json:
    """Remove the id of a model-generated `item`, by which the provider would look for its reasoning item."""
    if item.get("role") == "assistant" or item.get("type") in ("function_call", "custom_tool_call"):
        return omit_keys(item, "id")
    return item
