"""`find_defect` recognizes a tool call that a model wrote as text."""

import pytest

from proxy.protocol.metadata import RequestMetadata, ToolMetadata
from proxy.protocol.response import FinishReason, ParsedResponse
from proxy.splice.validation import OutputDefect, find_defect

MARKUP = '<tool_call>\n{"name": "write", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "is_leak"),
    [
        (MARKUP, True),
        ("<function=write>\n<parameter=text>\na\n</parameter>\n</function>", True),
        ('Now.\n<invoke name="write">\n<parameter name="text">a</parameter>\n</invoke>\n', True),
        ('<|tool_call_begin|>functions.write:0<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|>', True),
        ('<|channel|>commentary to=functions.write<|message|>{"a": 1}<|call|>', True),
        ('[TOOL_CALLS]write{"text": "a"}', True),
        ('<|python_tag|>{"name": "write", "parameters": {}}', True),
        ('Now.\n{"name": "write", "arguments": {"text": "a"}}', True),
        (f"It looks like this:\n{MARKUP}\nand your parser misses it.", False),
        (f"```xml\n{MARKUP}\n```", False),
        (MARKUP.replace("write", "rewrite"), False),
        ('{"name": "write", "kind": "verb"}', False),
        ("<p>Now write it.</p>", False),
    ],
)
def test_markup_is_leaked_call_only_at_end_of_text_and_for_declared_tool(text, is_leak):
    response = ParsedResponse(finish_reason=FinishReason.COMPLETE)
    tools = [ToolMetadata(name="write")]
    defect = find_defect(response, RequestMetadata(tools=tools), lambda: text)
    assert (defect is OutputDefect.LEAKED_TOOL_CALL) == is_leak
    assert find_defect(response, RequestMetadata(tools=tools, tool_choice="none"), lambda: text) is None
