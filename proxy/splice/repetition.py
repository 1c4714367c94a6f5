"""Detect a repetition loop at the end of truncated output."""

_MAX_PERIOD_CHARS = 4000
_NEEDLE_CHARS = 24
_MAX_CANDIDATE_PERIODS = 200
# A loop repeats at least `_MIN_REPETITIONS` times. It covers the last `_LONG_LOOP_CHARS` of the text, or half of a
# shorter text, but at least `_MIN_LOOP_CHARS`.
_MIN_REPETITIONS = 3
_LONG_LOOP_CHARS = 300
_MIN_LOOP_CHARS = 120


def is_looping(text: str) -> bool:
    """Return whether `text` ends in consecutive repetitions of one substring."""
    required_chars = min(_LONG_LOOP_CHARS, len(text) // 2)
    required_chars = max(required_chars, _MIN_LOOP_CHARS)
    tail = text[-_MIN_REPETITIONS * _MAX_PERIOD_CHARS :]
    needle = tail[-_NEEDLE_CHARS:]
    needle_start = len(tail) - len(needle)
    match_start = needle_start
    # The distance to each earlier occurrence of the last characters is a candidate for the period.
    for _ in range(_MAX_CANDIDATE_PERIODS):
        match_start = tail.rfind(needle, 0, match_start + len(needle) - 1)
        if match_start < 0:
            return False
        period = needle_start - match_start
        loop_chars = max(_MIN_REPETITIONS * period, required_chars)
        if loop_chars > len(tail):
            return False
        loop = tail[-loop_chars:]
        if loop[:-period] == loop[period:]:
            return True
    return False
