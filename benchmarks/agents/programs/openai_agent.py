"""Run an agent on the Chat Completions API with OpenAI's Python SDK."""

import inspect
import json

from common import MAX_TURNS, MODEL, PROMPT, TOOLS
from openai import OpenAI


def build_tool_definition(tool):
    properties = {name: {"type": "string"} for name in inspect.signature(tool).parameters}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": tool.__name__, "parameters": parameters}}


client = OpenAI()
tools_by_name = {tool.__name__: tool for tool in TOOLS}
tool_definitions = [build_tool_definition(tool) for tool in TOOLS]
messages = [{"role": "user", "content": PROMPT}]
for _ in range(MAX_TURNS):
    with client.chat.completions.stream(model=MODEL, messages=messages, tools=tool_definitions) as stream:
        message = stream.get_final_completion().choices[0].message
    if not message.tool_calls:
        print(message.content)
        break
    messages.append(message)
    for tool_call in message.tool_calls:
        result = tools_by_name[tool_call.function.name](**json.loads(tool_call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": tool_call.id, "content": result})
