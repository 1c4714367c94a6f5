"""Tests for detecting a repetition loop at the end of a text."""

import random

from hypothesis import given
from hypothesis import strategies as st

from proxy.splice.repetition import is_looping
from tests.support.random_text import generate_prose


@given(st.integers(0, 10**9))
def test_loop_is_detected_at_any_truncation_offset_and_prose_is_not(seed):
    rng = random.Random(seed)
    prose = generate_prose(rng, rng.randint(0, 200))
    repeated_unit = generate_prose(rng, rng.randint(1, 150))
    loop = repeated_unit * (4 + 400 // len(repeated_unit))
    truncated_loop = loop[: len(loop) - rng.randrange(len(repeated_unit))]
    assert is_looping(prose + truncated_loop)
    assert not is_looping(prose)
