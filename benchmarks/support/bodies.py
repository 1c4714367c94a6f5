"""Build request bodies like those of a coding agent, in the format of each API."""

from proxy.core import jsonio
from tests.support.histories import build_file_read, create_message_builder
from tests.support.sdk_clients import SDK_CLIENTS, SYSTEM_PROMPT, TASK_PROMPT

MODEL = "gpt-4o"
MESSAGE_BUILDERS = {api: create_message_builder(api) for api in SDK_CLIENTS}

_OUTPUT_LIMIT = 1000
_LINES_PER_FILE = 60


def build_history(api, size_kb=0, task=TASK_PROMPT):
    """Return `task` followed by `size_kb` KB of tool calls, each of which reads a source file of about 4 KB.

    A history extends every smaller one, so it is a later turn of the same conversation.
    """
    builder = MESSAGE_BUILDERS[api]
    history = [builder.build_user_message(task)]
    size_bytes = 0
    step = 0
    while size_bytes < size_kb * 1000:
        source = f'def f{step}(x):\n    return "é" + str(x)  # a line of source\n' * _LINES_PER_FILE
        items = build_file_read(builder, step, f"src/module_{step}.py", source)
        history += items
        size_bytes += len(jsonio.dumps(items))
        step += 1
    return history


def build_body(api, history, **fields):
    """Return the encoded request for `history`. `fields` are added before the history, and override the defaults."""
    builder = MESSAGE_BUILDERS[api]
    body = {"model": MODEL, builder.limit_field: _OUTPUT_LIMIT, "tools": [builder.build_tool("read")]} | fields
    if api == "chat":
        history = [{"role": "system", "content": SYSTEM_PROMPT}, *history]
    elif api == "responses":
        body["instructions"] = SYSTEM_PROMPT
    else:
        body["system"] = SYSTEM_PROMPT
    body[builder.history_key] = history
    return jsonio.dumps(body)
