"""Tests for parsing the argument of `--inject`."""

import pytest

from proxy.core.errors import StartupError
from proxy.faults import parse_fault_rates

INVALID_RATE_SUFFIXES = ("", "=", "=1.5", "=-0.1", "=nan", "=30%")


def test_rates_can_contain_spaces_and_sum_to_exactly_one():
    rates = parse_fault_rates("quota=0.1, network = 0.2,timeout=.7")
    assert rates == {"quota": 0.1, "network": 0.2, "timeout": 0.7}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("ratelimit=0.1", "did you mean rate_limit\\? The kinds are rate_limit, overloaded, .*, stream_stall"),
        ("", "unknown kind ''. The kinds are"),
        *((f"quota{suffix}", "quota needs a rate from 0 to 1") for suffix in INVALID_RATE_SUFFIXES),
        ("quota=0.6,network=0.5", "add up to 1.1"),
        ("quota=0.1,quota=0.1", "quota twice"),
    ],
)
def test_invalid_rates_are_rejected(text, expected_message):
    with pytest.raises(StartupError, match=expected_message):
        parse_fault_rates(text)
