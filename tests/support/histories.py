"""This module builds long histories in the format of each API, and request bodies that need no server."""

import json

from proxy.adapters import APIS_BY_PATH
from proxy.core import jsonio
from proxy.protocol.request import RequestBody
from tests.support.sdk_clients import SDK_CLIENTS, SYSTEM_PROMPT, TASK_PROMPT

FILLER_TEXT = "the totals are rounded once for each invoice. "


def create_message_builder(api):
    """Return an `SdkClient` for `api` that has no connection, so only its `build_*` methods work."""
    return object.__new__(SDK_CLIENTS[api])


def build_request_body(api, history, system=SYSTEM_PROMPT):
    """Return a `RequestBody` for `api` with `history`, the system prompt `system`, a tool and an unknown field."""
    client_class = SDK_CLIENTS[api]
    adapter = APIS_BY_PATH[client_class.path.removeprefix("/v1")]
    body = {"model": "m", "tools": [{"name": "read", "parameters": {"type": ["object", "null"]}}], "odd": {"kept": 1}}
    if adapter.history_editor.instructions_key:
        body[adapter.history_editor.instructions_key] = system
    else:
        history = [{"role": "system", "content": system}, *history]
    body[client_class.history_key] = history
    return RequestBody.from_bytes(adapter, jsonio.dumps(body), is_generation=True)


def format_chat_reply_label(turn_index):
    """Return the text that starts an assistant message of `build_chat_history`."""
    return f"Reply {turn_index}."


def format_chat_rule(turn_index):
    """Return the text of a user message of `build_chat_history`."""
    return f"Rule {turn_index}."


def build_chat_history(client, turn_count, size=1500):
    """Return a history with no tool calls: `turn_count` assistant messages of about `size` characters each."""
    history = [client.build_user_message(TASK_PROMPT)]
    for turn in range(turn_count):
        history.append(
            client.build_assistant_message(f"{format_chat_reply_label(turn)} " + "and so on " * (size // 10))
        )
        history.append(client.build_user_message(format_chat_rule(turn)))
    return history


def build_file_read(client, step, path, output, text=None):
    """Return the history items for one tool call that reads `path` and returns `output`, after assistant `text`."""
    items = client.build_tool_exchange({f"call_{step}": output}, text)
    arguments = {"path": path}
    if client.api == "chat":
        items[0]["tool_calls"][0]["function"]["arguments"] = json.dumps(arguments)
    elif client.api == "responses":
        items[-2]["arguments"] = json.dumps(arguments)
    else:
        items[0]["content"][-1]["input"] = arguments
    return items


def build_file_reads(client, steps):
    """Return history items that read a different file of about 300 tokens for each number in `steps`."""
    history = []
    for step in steps:
        output = f"Output {step}: {FILLER_TEXT * 25}"
        history += build_file_read(client, step, f"src/part_{step}.py", output, f"Step {step}.")
    return history


def get_accepted_requests(scenario):
    """Return the requests to `scenario` that passed the mock provider's validation."""
    return [request for request in scenario.requests if request.was_accepted]
