"""These tests check that token estimates are in a plausible range for each kind of content."""

import base64
import random

import pytest

from proxy.protocol.tokens import TokenEstimator, estimate_text_tokens
from tests.support.histories import build_request_body, create_message_builder


@pytest.mark.parametrize(
    ("text", "min_chars_per_token", "max_chars_per_token"),
    [
        ("The tests pass now, and the billing module has been ported. ", 3.5, 5),
        ("def total(rows: list[Row]) -> int:\n    return sum(row.n for row in rows)\n", 2.8, 4.2),
        ("测试现在已经通过，计费模块也已经移植完成。", 0.8, 1.6),
        (base64.b64encode(random.Random(0).randbytes(300)).decode(), 1.2, 2.2),
    ],
    ids=["english", "code", "chinese", "base64"],
)
@pytest.mark.parametrize("repeat_count", [1, 2000])
def test_text_estimate_is_within_expected_range(text, min_chars_per_token, max_chars_per_token, repeat_count):
    repeated_text = text * repeat_count
    chars_per_token = len(repeated_text) / estimate_text_tokens(repeated_text)
    assert min_chars_per_token < chars_per_token < max_chars_per_token


def test_image_estimate_is_independent_of_encoded_size(api):
    client = create_message_builder(api)

    def estimate_image_request(base64_data):
        message = client.build_user_message([client.build_image_part("image/png", base64_data)])
        request = build_request_body(api, [message])
        return TokenEstimator(request.api).estimate_request(request)

    large_image_tokens = estimate_image_request("QUJD" * 1_000_000)
    assert large_image_tokens == estimate_image_request("QUJD" * 100)
    assert large_image_tokens < 2000
