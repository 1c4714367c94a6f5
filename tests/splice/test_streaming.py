"""These tests check that `StreamAssembler.buffered_bytes` counts only the events that are still buffered."""

import pytest

from proxy.adapters import CHAT
from proxy.protocol.request import RequestBody
from proxy.protocol.response import EventType, ParsedResponse, StreamEvent
from proxy.protocol.stream_rewriter import ResponseIdentity
from proxy.splice import StreamAssembler
from tests.support.frames import build_chat_chunk

START_FRAME = build_chat_chunk(role="assistant")
ERROR = {"message": "The server had an error.", "type": "server_error", "code": None}


@pytest.fixture
def assembler():
    """Return an assembler that has buffered the start event of a stream."""
    request = RequestBody.from_bytes(CHAT, b'{"model": "primary", "messages": []}', is_generation=True)
    assembler = StreamAssembler(request, ResponseIdentity(id="id", created=0, model="primary"), buffer_tool_calls=True)
    assembler.begin_segment(ParsedResponse(), overlap_filter=None)
    assembler.consume_events([StreamEvent(EventType.START, START_FRAME, START_FRAME.removeprefix(b"data: ").strip())])
    assert assembler.buffered_bytes >= len(START_FRAME)
    return assembler


def test_start_event_sent_as_heartbeat_is_no_longer_counted(assembler):
    assert assembler.encode_heartbeat(is_upstream_active=False) == START_FRAME
    assert assembler.buffered_bytes == 0


def test_start_event_sent_before_error_is_no_longer_counted(assembler):
    assert assembler.encode_error(ERROR, comment=None).startswith(START_FRAME)
    assert assembler.buffered_bytes == 0
