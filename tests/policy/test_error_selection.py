"""These tests check which of a request's failures is returned to the client."""

import pytest
from msgspec.structs import replace

from proxy.policy import ErrorSelector
from proxy.results import AttemptResult
from tests.support.policy import (
    ATTEMPT_RECORD,
    CONTENT_FILTER,
    INVALID_REQUEST,
    OVERFLOW,
    OVERLOADED,
    SERVER_ERROR,
    UNREACHABLE,
    build_context,
)


@pytest.mark.parametrize(
    ("attempts", "expected_index"),
    [
        ([("original", OVERLOADED), ("original", SERVER_ERROR)], 1),
        ([("original", OVERLOADED), ("original", UNREACHABLE)], 0),
        ([("original", OVERLOADED), ("fallback", INVALID_REQUEST)], 0),
        ([("original", UNREACHABLE), ("fallback", OVERLOADED)], 1),
        ([("original", OVERLOADED), ("fallback", CONTENT_FILTER)], 1),
        ([("original", OVERFLOW), ("edited", INVALID_REQUEST)], 0),
        ([("original", OVERFLOW), ("edited", OVERLOADED)], 1),
        ([("original", OVERFLOW), ("edited", OVERLOADED), ("edited", INVALID_REQUEST)], 0),
    ],
)
def test_selector_prefers_error_closest_to_direct_request(attempts, expected_index):
    original_state = build_context(INVALID_REQUEST).state
    states = {
        "original": original_state,
        "edited": original_state.edit_variant(raised_limit=100),
        "fallback": original_state.edit_variant(target=replace(original_state.target, rank=1)),
    }
    selector = ErrorSelector()
    results = []
    for state_name, failure in attempts:
        result = AttemptResult(states[state_name].target, failure, ATTEMPT_RECORD)
        results.append(result)
        selector = selector.add_failure(result, states[state_name])
    assert selector.best is results[expected_index]
