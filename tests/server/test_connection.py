"""The headers that `HttpProtocol.write_response` may write without uvicorn's validation."""

import pytest

from proxy.server.connection import encode_complete_headers

CONTENT_LENGTH = (b"content-length", b"2")


def test_valid_headers_are_encoded_in_order_with_repeated_names():
    headers = [(b"set-cookie", b"a=1"), CONTENT_LENGTH, (b"set-cookie", b"b=2")]
    assert encode_complete_headers(headers, 2) == b"set-cookie: a=1\r\ncontent-length: 2\r\nset-cookie: b=2"


@pytest.mark.parametrize("value", [b"a\r\nx-injected: 1", b"a\nb", b"a\rb", b"a\0b", b"a\x7fb"])
def test_header_with_control_character_is_not_encoded(value):
    assert encode_complete_headers([CONTENT_LENGTH, (b"x-note", value)], 2) is None


@pytest.mark.parametrize(
    "headers", [[], [(b"content-length", b"3")], [CONTENT_LENGTH, (b"connection", b"close")]], ids=repr
)
def test_headers_that_change_framing_or_keep_alive_are_not_encoded(headers):
    assert encode_complete_headers(headers, 2) is None
