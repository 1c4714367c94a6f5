"""These tests check how long `ModelHealth` retains the longest pause before a tool call."""

import pytest

from proxy.state.model_health import ModelHealth

PAUSE_TTL_S = 3600
LONG_PAUSE_S = 100


@pytest.mark.parametrize(
    ("later_pause_s", "expected_pause_s"),
    [(LONG_PAUSE_S / 2 - 1, 0), (LONG_PAUSE_S / 2, LONG_PAUSE_S), (LONG_PAUSE_S * 2, LONG_PAUSE_S * 2)],
    ids=["below half", "half", "longer"],
)
async def test_longest_pause_is_renewed_only_by_pause_of_at_least_half(later_pause_s, expected_pause_s):
    health = ModelHealth("model")
    health.record_tool_call_pause(LONG_PAUSE_S, timestamp=0)
    health.record_tool_call_pause(later_pause_s, timestamp=PAUSE_TTL_S - 1)
    assert health.get_tool_call_pause_s(timestamp=PAUSE_TTL_S + 1) == expected_pause_s
