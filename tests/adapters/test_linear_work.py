"""A stream rewriter or a history edit does not copy all earlier elements for each new element.

Such a copy runs in C, where no executed line shows it, so these tests count allocated bytes or calls.
"""

import json
import tracemalloc
from unittest.mock import Mock

import pytest

from proxy.adapters import APIS_BY_NAME, CHAT
from proxy.protocol.request import RequestBody
from proxy.protocol.response import ParsedResponse
from proxy.protocol.stream_parser import StreamParser, StreamTraits
from proxy.protocol.stream_rewriter import ResponseIdentity
from proxy.transforms.repairs.history import consolidate_system_messages
from tests.support.frames import build_event_frame

ELEMENT_COUNT = 3000


def build_block_frame(index):
    return build_event_frame("content_block_start", index=index, content_block={"type": "text", "text": ""})


def build_item_frame(index):
    return build_event_frame("response.output_item.added", output_index=index, item={"type": "message"})


def build_part_frame(index):
    if index == 0:
        return build_item_frame(0)
    return build_event_frame("response.content_part.added", output_index=0, part={"type": "output_text", "text": ""})


@pytest.mark.parametrize(
    ("api_name", "build_frame"),
    [("messages", build_block_frame), ("responses", build_item_frame), ("responses", build_part_frame)],
    ids=["blocks", "items", "parts"],
)
def test_allocation_for_one_event_does_not_grow_with_stream(api_name, build_frame):
    api = APIS_BY_NAME[api_name]
    parser = StreamParser(api, ParsedResponse(), StreamTraits())
    rewriter = api.stream_rewriter_class(ResponseIdentity("id", 0, "primary"))
    rewriter.set_final_response(parser.response)  # This enables rewriting.
    events = list(parser.feed(b"".join(map(build_frame, range(ELEMENT_COUNT)))))
    for event in events[:-3]:
        rewriter.encode_event(event)
    # The minimum ignores an event at which a container is resized.
    allocated_bytes = min(measure_allocated_bytes(rewriter.encode_event, event) for event in events[-3:])
    assert allocated_bytes < 4 * ELEMENT_COUNT


def measure_allocated_bytes(function, argument):
    tracemalloc.start()
    try:
        function(argument)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak_bytes


def test_leading_system_messages_are_joined_in_one_step(monkeypatch):
    append_text = Mock(wraps=CHAT.history_editor.append_text)
    monkeypatch.setattr(CHAT.history_editor, "append_text", append_text)
    body = {"messages": [{"role": "system", "content": "Rule."}] * ELEMENT_COUNT}
    request = RequestBody.from_bytes(CHAT, json.dumps(body).encode(), is_generation=True)
    [message] = consolidate_system_messages(request, "").items
    assert message["content"] == "\n\n".join(["Rule."] * ELEMENT_COUNT)
    assert append_text.call_count == 1
