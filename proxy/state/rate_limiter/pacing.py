"""Control the rate at which requests are released after a cooldown.

An attempt must satisfy both `SlowStart`, which prevents a burst, and `RateEstimator`, which enforces the measured rate.
"""

from collections import deque
from typing import NamedTuple

# Slow start's rate grows by a factor of e in this many round trips, so it overshoots a limit by about one eighth.
_RAMP_ROUND_TRIPS = 8
# This bounds the ramp if 429s arrive slowly: a larger overshoot is accepted so that the queue drains within seconds.
_MAX_RAMP_S = 1
# This prevents one very fast 429 from turning slow start into a burst.
_MIN_ROUND_TRIP_S = 0.03
# Timers are coarser than the intervals of a fast ramp, so the schedule compensates for this much lateness.
_MAX_CATCH_UP_S = 0.005

# A round starts just below the measured rate, so that a measurement error does not end it immediately.
_INITIAL_GAIN = 0.95
# The rate doubles over this many attempts, and in no less than this time, because each 429 costs a cooldown.
_DOUBLING_ATTEMPT_COUNT = 40
_MIN_DOUBLING_S = 8
# One round may measure less than the limit allows, so the maximum of recent rounds is used, as in TCP BBR.
_MAX_RATE_SAMPLES = 3
# The allowed rate keeps increasing, so a waiting request recomputes its delay at least this often.
_MAX_POLL_INTERVAL_S = 1


class SlowStart:
    """Slow start shortens the interval between attempts as more of them are sent without a rejection."""

    def __init__(self, now: float) -> None:
        self.next_send_at = now
        self.round_trip_s = 0.0  # The latency of the last 429.
        self._attempt_count = 0

    def restart(self) -> None:
        self._attempt_count = 0

    def record_attempt(self, now: float) -> None:
        """Count an attempt that is sent at `now`, and schedule the next one."""
        self._attempt_count += 1
        scheduled_at = max(self.next_send_at, now - _MAX_CATCH_UP_S)
        self.next_send_at = scheduled_at + self._compute_interval_s()

    def _compute_interval_s(self) -> float:
        round_trip_s = max(self.round_trip_s, _MIN_ROUND_TRIP_S)
        if self._attempt_count == 1:
            # Allow time for the first attempt's 429, so that an ineffective cooldown costs only one rejection.
            return min(2 * round_trip_s, _MAX_RAMP_S)
        ramp_s = min(_RAMP_ROUND_TRIPS * round_trip_s, _MAX_RAMP_S)
        return ramp_s / max(self._attempt_count, _RAMP_ROUND_TRIPS)


class _RateSample(NamedTuple):
    """A sample is the rate of traffic that the provider accepted between two rejections."""

    requests_per_s: float
    tokens_per_s: float


class RateEstimator:
    """This class measures the provider's rate limit and paces attempts to it.

    An allowance accrues from the time when the limit was last exhausted, at a rate that rises along a cubic curve
    from the measured rate to twice that rate. It also accrues during a cooldown, as the provider's own bucket or
    window refills.
    """

    def __init__(self, now: float) -> None:
        self.counts_tokens = False  # True if the limit counts tokens rather than requests.
        self._samples: deque[_RateSample] = deque(maxlen=_MAX_RATE_SAMPLES)
        self._first_exhausted_at = now
        self._last_exhausted_at = now
        # These count the traffic that was sent since `_last_exhausted_at` and has not been rejected.
        self._request_count = 0
        self._token_count = 0

    def add_attempt(self, token_count: int) -> None:
        self._request_count += 1
        self._token_count += token_count

    def remove_attempt(self, token_count: int) -> None:
        self._request_count -= 1
        self._token_count -= token_count

    def discard_round(self) -> None:
        self._request_count = 0
        self._token_count = 0

    def record_sample(self, exhausted_at: float, pending_tokens: int = 0) -> None:
        """Measure the rate of the round that ended at `exhausted_at`, and start counting the next round.

        Call this some time after the 429, when the other rejected attempts that were in flight have been removed.
        `pending_tokens` is the size of a request that is about to be sent and is charged to the round that ended.
        """
        duration_s = exhausted_at - self._last_exhausted_at
        if self._request_count > 0 and duration_s > 0:
            token_count = max(self._token_count + pending_tokens, 1)
            self._samples.append(_RateSample(self._request_count / duration_s, token_count / duration_s))
        self._last_exhausted_at = exhausted_at
        self._request_count = 0
        self._token_count = -pending_tokens

    def compute_delay_s(self, token_count: int, now: float) -> float:
        """Return the time to wait before checking again, or at most 0 if the allowance covers this attempt."""
        # Without a recent sample, only slow start limits the rate.
        if not self._samples:
            return 0
        elapsed_s = now - self._last_exhausted_at
        doubling_s = self._compute_doubling_s()
        if elapsed_s > doubling_s:
            return 0
        growth = (elapsed_s / doubling_s) ** 3
        gain = _INITIAL_GAIN + growth
        accrued_s = elapsed_s * (_INITIAL_GAIN + growth / 4)  # This is the integral of `gain` over `elapsed_s`.
        deficit_s = self._compute_required_s(token_count) - accrued_s
        return min(deficit_s / gain, _MAX_POLL_INTERVAL_S)

    def _compute_required_s(self, token_count: int) -> float:
        """Return the time that this round's attempts and one more of `token_count` need at the measured rate."""
        if self.counts_tokens:
            tokens_per_s = max(sample.tokens_per_s for sample in self._samples)
            return (self._token_count + token_count) / tokens_per_s
        requests_per_s = max(sample.requests_per_s for sample in self._samples)
        return (self._request_count + 1) / requests_per_s

    def _compute_doubling_s(self) -> float:
        """Return the time in which the allowed rate doubles, which is at most the time spent measuring it."""
        requests_per_s = max(sample.requests_per_s for sample in self._samples)
        doubling_s = max(_DOUBLING_ATTEMPT_COUNT / requests_per_s, _MIN_DOUBLING_S)
        measurement_s = self._last_exhausted_at - self._first_exhausted_at
        return min(doubling_s, measurement_s)
