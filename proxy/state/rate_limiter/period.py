"""A throttle period holds a rate limiter's state from the first 429 until the limiter is inactive again."""

import math
from typing import NamedTuple

from proxy.state.rate_limiter.cooldown import Cooldown, RateLimitSignal
from proxy.state.rate_limiter.pacing import RateEstimator, SlowStart


class PacingRound:
    """A round is the interval between one rejection and the next."""

    def __init__(self, started_at: float, *, has_pending_sample: bool) -> None:
        self.started_at = started_at
        # True until the rate of the previous round has been measured.
        self.has_pending_sample = has_pending_sample
        # The number of attempts that were sent after this round's cooldown or as a test of it.
        self.released_count = 0


class PermitRecord(NamedTuple):
    """A permit record describes an attempt that was sent during a throttle period."""

    round: PacingRound
    token_count: int
    # The 1-based index among the round's released attempts, or 0 if the attempt was exempt from the cooldown.
    release_number: int = 0
    is_cooldown_test: bool = False


class ThrottlePeriod:
    """A throttle period coordinates the cooldown, slow start and the rate estimator across rounds."""

    def __init__(self, now: float) -> None:
        self.cooldown = Cooldown()
        self.slow_start = SlowStart(now)
        self.estimator = RateEstimator(now)
        self.round = PacingRound(now, has_pending_sample=False)
        # The last time when a request had to wait, or when concurrent attempts were rejected.
        self.last_contended_at = -math.inf

    def compute_delay_s(self, token_count: int, in_flight_count: int, now: float) -> float:
        """Return the time until the first queued request should check again, or at most 0 if it may be sent."""
        cooldown = self.cooldown
        slow_start_delay_s = self.slow_start.next_send_at - now
        if in_flight_count < cooldown.concurrency_limit:
            return slow_start_delay_s
        if now < cooldown.ends_at:
            return min(cooldown.ends_at, cooldown.next_test_at) - now
        self._record_pending_sample(token_count, now)
        return max(slow_start_delay_s, self.estimator.compute_delay_s(token_count, now))

    def record_attempt(self, token_count: int, in_flight_count: int, now: float) -> PermitRecord:
        """Count an attempt that is sent at `now`, while `in_flight_count` other attempts are in flight."""
        record = PermitRecord(self.round, token_count)
        if in_flight_count < self.cooldown.concurrency_limit:
            self.slow_start.record_attempt(now)
        elif token_count >= self.cooldown.remaining_tokens:
            record = self._release_attempt(token_count, now)
        self.estimator.add_attempt(token_count)
        return record

    def remove_attempt(self, record: PermitRecord) -> None:
        """Exclude a rejected attempt from the accepted rate, unless its round has already been measured."""
        if record.round is self.round or self.round.has_pending_sample:
            self.estimator.remove_attempt(record.token_count)

    def start_round(self, now: float, *, was_cooldown_effective: bool) -> None:
        """Start the next round. The last cooldown was effective if the first attempt after it was accepted."""
        if was_cooldown_effective and self.cooldown.was_shortened:
            # The round began with an unnecessary wait, so it would underestimate the rate.
            self.estimator.discard_round()
        self.cooldown.record_result(was_effective=was_cooldown_effective)
        self.slow_start.restart()
        # After an ineffective cooldown, the round has no accepted traffic to measure.
        self.round = PacingRound(now, has_pending_sample=was_cooldown_effective)

    def apply_signal(self, signal: RateLimitSignal, cooldown_s: float, now: float) -> None:
        self.estimator.counts_tokens = signal.counts_tokens
        self.cooldown.remaining_tokens = min(self.cooldown.remaining_tokens, signal.remaining_tokens)
        self.cooldown.extend_duration(now, cooldown_s)

    def _release_attempt(self, token_count: int, now: float) -> PermitRecord:
        self._record_pending_sample(token_count, now)
        is_cooldown_test = self.cooldown.next_test_at <= now < self.cooldown.ends_at
        if is_cooldown_test:
            self.cooldown.start_test(now)
        if self.round.released_count == 0:
            self.slow_start.restart()
        self.round.released_count += 1
        self.slow_start.record_attempt(now)
        return PermitRecord(self.round, token_count, self.round.released_count, is_cooldown_test)

    def _record_pending_sample(self, token_count: int, now: float) -> None:
        if not self.round.has_pending_sample:
            return
        self.round.has_pending_sample = False
        if self.estimator.counts_tokens:
            # A 429 shows only that too few tokens remained for one request. The limit is fully exhausted when the
            # cooldown ends and that request consumes the rest.
            exhausted_at = min(self.cooldown.ends_at, now)
            self.estimator.record_sample(exhausted_at, pending_tokens=token_count)
        else:
            self.estimator.record_sample(self.round.started_at)
