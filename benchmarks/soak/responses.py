"""Parse a response of any of the three APIs. The official SDKs are too slow to generate the soak's load."""

import json
import re
from dataclasses import dataclass, field

from proxy.core import jsonio

_EVENT_DATA = re.compile(rb"^data: (\{.*)$", re.MULTILINE)


@dataclass
class ParsedResponse:
    text: str = ""
    tool_arguments: list[str] = field(default_factory=list)  # the JSON text of each tool call
    # Each item is "complete", "truncated" or "error". A well-formed response has exactly one.
    endings: list[str] = field(default_factory=list)

    def add_ending(self, *, is_truncated):
        self.endings.append("truncated" if is_truncated else "complete")


def parse_response(api, http_response, body):
    """Return the `ParsedResponse` for the aiohttp response `http_response`, whose complete body is `body`."""
    response = ParsedResponse()
    apply_body, apply_event = _PARSERS[api]
    if http_response.status != 200:
        response.endings.append("error")
    elif http_response.content_type != "text/event-stream":
        apply_body(response, jsonio.loads(body))
    else:
        for event in map(jsonio.loads, _EVENT_DATA.findall(body)):
            if "error" in event or event.get("type") == "error":
                response.endings.append("error")
            else:
                apply_event(response, event)
    return response


def _apply_chat_body(response, body):
    choices = [choice | {"delta": choice["message"]} for choice in body["choices"]]
    _apply_chat_event(response, {"choices": choices})


def _apply_chat_event(response, event):
    for choice in event["choices"]:
        response.text += choice["delta"].get("content") or ""
        for tool_call in choice["delta"].get("tool_calls") or ():
            if "id" in tool_call:
                response.tool_arguments.append("")
            response.tool_arguments[-1] += tool_call["function"]["arguments"]
        if choice.get("finish_reason"):
            response.add_ending(is_truncated=choice["finish_reason"] == "length")


def _apply_responses_body(response, body):
    items = body["output"]
    response.text = "".join(part["text"] for item in items for part in item.get("content", ()))
    response.tool_arguments = [item["arguments"] for item in items if item["type"] == "function_call"]
    response.add_ending(is_truncated=body["status"] != "completed")


def _apply_responses_event(response, event):
    match event["type"].removeprefix("response."):
        case "output_text.delta":
            response.text += event["delta"]
        case "output_item.added" if event["item"]["type"] == "function_call":
            response.tool_arguments.append("")
        case "function_call_arguments.delta":
            response.tool_arguments[-1] += event["delta"]
        case "failed" if response.endings != ["error"]:  # the proxy may send an `error` event first
            response.endings.append("error")
        case "completed" | "incomplete":
            streamed_output = (response.text, response.tool_arguments)
            _apply_responses_body(response, event["response"])
            if streamed_output != (response.text, response.tool_arguments):
                raise ValueError("the output in the final event differs from the deltas")


def _apply_messages_body(response, body):
    blocks = body["content"]
    response.text = "".join(block.get("text", "") for block in blocks)
    response.tool_arguments = [json.dumps(block["input"]) for block in blocks if block["type"] == "tool_use"]
    response.add_ending(is_truncated=body["stop_reason"] == "max_tokens")


def _apply_messages_event(response, event):
    match event:
        case {"content_block": {"type": "tool_use"}}:
            response.tool_arguments.append("")
        case {"delta": {"partial_json": fragment}}:
            response.tool_arguments[-1] += fragment
        case {"delta": {"text": fragment}}:
            response.text += fragment
        case {"delta": {"stop_reason": str(stop_reason)}}:
            response.add_ending(is_truncated=stop_reason == "max_tokens")


_PARSERS = {
    "chat": (_apply_chat_body, _apply_chat_event),
    "responses": (_apply_responses_body, _apply_responses_event),
    "messages": (_apply_messages_body, _apply_messages_event),
}
