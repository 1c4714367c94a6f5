"""Dense JSON in any field of `RequestMetadata` is forwarded, but is not kept in memory in parsed form."""

import json
import tracemalloc

import pytest

from proxy.adapters import APIS_BY_NAME, CHAT
from proxy.core import jsonio
from proxy.protocol.metadata import RequestMetadata
from proxy.protocol.request import RequestBody

FIELD_TEMPLATES = {name: b'"%b": [%%b]' % name.encode() for name in RequestMetadata.__struct_encode_fields__} | {
    "tool_name": b'"tools": [{"name": [%b]}]',
    "after_lone_surrogate": rb'"user": "\ud83d", "tool_choice": [%b]',
}
del FIELD_TEMPLATES["model"]


def build_dense_body(field_name, object_count):
    field = FIELD_TEMPLATES[field_name] % (b"{}," * object_count + b"{}")
    return b'{"model": "primary", %b}' % field


@pytest.mark.parametrize("field_name", FIELD_TEMPLATES)
def test_dense_field_of_small_body_is_not_retained(field_name):
    raw = build_dense_body(field_name, 40_000)
    request = RequestBody.from_bytes(CHAT, raw, is_generation=True)
    assert request.metadata == RequestMetadata(model="primary")
    assert not request.is_generation
    assert request.raw is raw


@pytest.mark.parametrize("field_name", FIELD_TEMPLATES)
def test_dense_field_of_large_body_is_never_parsed(field_name):
    raw = build_dense_body(field_name, 1_100_000)
    tracemalloc.start()
    try:
        request = RequestBody.from_bytes(CHAT, raw, is_generation=True)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert not request.is_generation
    assert peak_bytes < 3 * len(raw)


@pytest.mark.parametrize("prompt_chars", [10, 3_000_000])
def test_metadata_of_request_with_thousands_of_tools_is_parsed(prompt_chars):
    tools = [{"type": "function", "function": {"name": f"tool_{index}"}} for index in range(2000)]
    body = {"model": "primary", "messages": [{"role": "user", "content": "," * prompt_chars}], "tools": tools}
    request = RequestBody.from_bytes(CHAT, json.dumps(body).encode(), is_generation=True)
    assert request.is_generation
    assert len(request.metadata.tool_names) == 2000


def test_dense_json_in_string_is_not_parsed():
    assert not jsonio.can_parse("[%s{}]" % ("{}," * 1_100_000))


@pytest.mark.parametrize("item_count", [40_000, 1_100_000])
def test_dense_history_is_located_but_does_not_count_as_metadata(item_count):
    history = b"[%b{}]" % (b"{}," * item_count)
    request = RequestBody.from_bytes(APIS_BY_NAME["responses"], b'{"input": %b}' % history, is_generation=True)
    assert request.is_generation
    assert request.history_bytes.nbytes == len(history)
