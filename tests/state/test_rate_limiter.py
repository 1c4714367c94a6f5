"""Test how a 429 response is converted to a signal for the rate limiter."""

import pytest

from proxy.classify import ErrorDetails
from proxy.recovery.rate_limiting import parse_rate_limit_signal

REQUEST_TOKENS = 10_000


@pytest.mark.parametrize(
    ("headers", "counts_tokens", "remaining_tokens"),
    [
        ({}, False, 2500),
        ({b"x-ratelimit-remaining-requests": b"0", b"x-ratelimit-remaining-tokens": b"900000"}, False, 0),
        ({b"x-ratelimit-remaining-requests": b"40", b"x-ratelimit-remaining-tokens": b"7000"}, True, 7000),
        ({b"anthropic-ratelimit-input-tokens-remaining": b"0"}, True, 0),
        ({b"x-ratelimit-remaining-requests": b"-1", b"x-ratelimit-remaining-tokens": b"-1"}, False, 2500),
    ],
)
def test_headers_determine_exhausted_limit_and_remaining_tokens(headers, counts_tokens, remaining_tokens):
    signal = parse_rate_limit_signal(ErrorDetails(retry_after_s=3), list(headers.items()), REQUEST_TOKENS)
    assert signal.retry_after_s == 3
    assert signal.counts_tokens is counts_tokens
    assert signal.remaining_tokens == remaining_tokens
