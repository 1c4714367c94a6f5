"""These tests check the forms in which a quoted key is masked."""

import html
import json
from urllib.parse import quote, quote_plus

import pytest

from proxy.upstream.key_mask import KeyMask

KEY = 'sk-Ab3/dE+f&9 "x=0123456789abcdefghij'


def escape_every_character(text):
    return "".join(f"\\u{ord(character):04X}" for character in text)


@pytest.mark.parametrize(
    "quotation",
    [
        KEY,
        json.dumps(KEY)[1:-1].replace("/", "\\/").replace("&", "\\u0026"),
        json.dumps(json.dumps(KEY)[1:-1].replace("/", "\\/"))[1:-1],
        escape_every_character(KEY),
        json.dumps(escape_every_character(KEY))[1:-1],
        quote_plus(KEY),
        quote(quote(KEY, safe="")),
        html.escape(KEY),
    ],
    ids=["literal", "json", "nested-json", "unicode", "nested-unicode", "url", "nested-url", "html"],
)
def test_escaped_key_is_replaced_by_mask_of_same_length(quotation):
    masked = KeyMask([KEY.encode()]).mask_keys(f"Invalid key {quotation}.".encode())
    assert masked == b"Invalid key %b." % (b"*" * len(quotation))


def test_truncated_key_is_masked_in_error():
    masked = KeyMask([KEY.encode()]).mask_error(f"Invalid key {KEY[:32]}...".encode())
    assert masked == b"Invalid key %b..." % (b"*" * 32)
