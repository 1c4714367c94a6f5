"""These tests check that a large request body is parsed in batches, with the same result as a single parse."""

import json

import pytest

from proxy.adapters import CHAT
from proxy.core import jsonio
from proxy.core.errors import UnexpectedShapeError
from proxy.protocol.request import RequestBody

MB = 1 << 20


def parse_request(raw):
    return RequestBody.from_bytes(CHAT, raw, is_generation=True)


@pytest.mark.parametrize("item_sizes", [[3 * MB], [10, 3 * MB, 10], [MB - 40, MB - 30, MB], [1000] * 3000], ids=len)
@pytest.mark.parametrize("text", ["é", "half \ud83d"], ids=["valid Unicode", "lone surrogate"])
def test_large_history_is_parsed_without_changes(item_sizes, text):
    items = [{"role": "user", "content": f"{index} {text} " + "x" * size} for index, size in enumerate(item_sizes)]
    body = {"model": "m", "messages": items, "seed": 2**70}
    raw = json.dumps(body).encode()

    assert parse_request(raw).parsed == body
    assert parse_request(raw).history.get_items_at(range(len(items))) == items
    edited_request = parse_request(raw).replace_fields(user="half \ud83d")
    assert json.loads(edited_request.raw) == body | {"user": "half \ud83d"}


def test_body_with_too_many_values_is_not_parsed_item_by_item():
    item = {"role": "user", "content": "Hi", "extra": [[]] * 300_000}
    raw = jsonio.dumps({"model": "m", "messages": [item] * 4})

    with pytest.raises(UnexpectedShapeError):
        next(iter(parse_request(raw).history))
