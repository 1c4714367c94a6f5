"""Read and edit the history of a Messages request."""

from collections.abc import Callable
from itertools import groupby
from operator import itemgetter

from proxy.adapters.messages.events import HOSTED_CALL_TYPES, THINKING_TYPES
from proxy.core.jsonio import Json
from proxy.protocol.history_editor import PLACEHOLDER_REASONING, Content, HistoryEditor, InlineImage, Role, ToolCall

# These blocks contain the provider's own summary, or define more tools for the model.
_PERSISTENT_BLOCK_TYPES = ("compaction", "tool_search_tool_result", "mcp_tool_listing")


class MessagesHistoryEditor(HistoryEditor):
    """In Messages, tool calls are blocks of an assistant message, and their results are blocks of a user message."""

    instructions_key = "system"
    image_type = "image"
    attachment_types = frozenset({"image", "document"})
    has_text_arguments = False

    def get_role(self, item: Json) -> Role:
        role = item["role"]
        if role == "assistant":
            return Role.ASSISTANT
        if role != "user":
            return Role.SYSTEM
        content = item.get("content")
        if content and isinstance(content, list) and all(map(_is_tool_result, content)):
            return Role.TOOL_RESULT
        return Role.USER

    def merge_turns(self, items: list[Json]) -> list[Json]:
        merged_items = []
        for _, group in groupby(items, itemgetter("role")):
            messages = list(group)
            if len(messages) == 1:
                merged_items.append(messages[0])
            else:
                blocks = [*_get_blocks(message) for message in messages]
                merged_items.append(messages[0] | {"content": blocks})
        return merged_items

    def get_tool_calls(self, item: Json) -> list[ToolCall]:
        blocks = (block for block in _get_blocks(item) if block.get("type") == "tool_use")
        return [ToolCall(block.get("id", ""), block.get("name", ""), block.get("input")) for block in blocks]

    def get_tool_results(self, item: Json) -> dict[str, Json]:
        return {block.get("tool_use_id", ""): block for block in _get_blocks(item) if _is_tool_result(block)}

    def build_tool_result(self, call: ToolCall, text: str) -> Json:
        return {"type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": True}

    def build_result_items(self, results: list[Json]) -> list[Json]:
        return [{"role": "user", "content": results}] if results else []

    def remove_tool_results(self, item: Json) -> Json | None:
        return _remove_blocks(item, _is_tool_result)

    def map_tool_calls(self, item: Json, edit: Callable[[ToolCall], ToolCall]) -> Json:
        def edit_block(block: Json) -> Json:
            edited = edit(ToolCall(block.get("id") or "", block.get("name") or "", block.get("input")))
            return block | {"id": edited.id, "name": edited.name, "input": edited.arguments}

        return _map_blocks(item, "tool_use", edit_block)

    def map_result_ids(self, item: Json, edit: Callable[[str], str]) -> Json:
        def edit_block(block: Json) -> Json:
            return block | {"tool_use_id": edit(block.get("tool_use_id", ""))}

        return _map_blocks(item, "tool_result", edit_block)

    def map_result_contents(self, item: Json, edit: Callable[[Content], Content]) -> Json:
        def edit_block(block: Json) -> Json:
            if "content" not in block:
                return block
            return block | {"content": edit(block["content"])}

        return _map_blocks(item, "tool_result", edit_block)

    def get_inline_image(self, part: Json) -> InlineImage | None:
        source = part.get("source")
        if part.get("type") != "image" or not isinstance(source, dict) or source.get("type") != "base64":
            return None
        return InlineImage(source.get("media_type", ""), source.get("data", ""))

    def replace_image(self, part: Json, image: InlineImage) -> Json:
        return part | {"source": part["source"] | {"media_type": image.media_type, "data": image.base64}}

    def get_hosted_call_ids(self, item: Json) -> list[str]:
        call_ids = []
        for block in _get_blocks(item):
            if block.get("type") in HOSTED_CALL_TYPES:
                call_ids.append(block.get("id", ""))
            elif "tool_use_id" in block and not _is_tool_result(block):
                call_ids.append(block["tool_use_id"])
        return call_ids

    def is_persistent(self, item: Json) -> bool:
        return any(block.get("type") in _PERSISTENT_BLOCK_TYPES for block in _get_blocks(item))

    def hides_earlier_items(self, item: Json) -> bool:
        return any(block.get("type") == "compaction" for block in _get_blocks(item))

    def is_thinking_bound_to_history(self, body: Json) -> bool:
        # Models that bind their thinking accept no fixed budget. Those that accept one may require their thinking back.
        thinking = body.get("thinking")
        has_fixed_budget = isinstance(thinking, dict) and thinking.get("type") == "enabled"
        return not has_fixed_budget

    def remove_thinking(self, item: Json) -> Json | None:
        if isinstance(item.get("content"), str):
            return item
        return _remove_blocks(item, _is_thinking)

    def remove_reasoning(self, items: list[Json]) -> list[Json]:
        # A stream that was interrupted during thinking leaves an unsigned block. The signed blocks may then be valid.
        has_unsigned_block = any(_is_unsigned_thinking(block) for item in items for block in _get_blocks(item))
        should_remove = _is_unsigned_thinking if has_unsigned_block else _is_thinking
        edited_items = [_remove_blocks(item, should_remove) for item in items]
        return self.merge_turns([item for item in edited_items if item])

    def add_placeholder_reasoning(self, item: Json) -> Json:
        blocks = _get_blocks(item)
        if any(map(_is_thinking, blocks)):
            return item
        placeholder = {"type": "thinking", "thinking": PLACEHOLDER_REASONING, "signature": ""}
        return item | {"content": [placeholder, *blocks]}


HISTORY_EDITOR = MessagesHistoryEditor()


def _get_blocks(item: Json) -> list[Json]:
    """Return the content of `item` as a list of blocks, even if it is a string."""
    content = item.get("content")
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content or []


def _is_tool_result(block: Json) -> bool:
    return block.get("type") == "tool_result"


def _is_thinking(block: Json) -> bool:
    return block.get("type") in THINKING_TYPES


def _is_unsigned_thinking(block: Json) -> bool:
    return block.get("type") == "thinking" and not block.get("signature")


def _map_blocks(item: Json, block_type: str, edit: Callable[[Json], Json]) -> Json:
    if not isinstance(item.get("content"), list):
        return item
    return item | {"content": [edit(block) if block.get("type") == block_type else block for block in item["content"]]}


def _remove_blocks(item: Json, should_remove: Callable[[Json], bool]) -> Json | None:
    """Remove the matching blocks of `item`. Return the same object if none match, or None if none remain."""
    blocks = _get_blocks(item)
    kept_blocks = [block for block in blocks if not should_remove(block)]
    if len(kept_blocks) == len(blocks):
        return item
    return item | {"content": kept_blocks} if kept_blocks else None
