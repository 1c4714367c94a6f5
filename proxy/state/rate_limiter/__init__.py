"""A congestion controller keeps the requests to one target within the provider's rate limit.

The limiter is inactive, and only counts attempts in flight, until a 429 starts a throttle period. A throttle period
consists of rounds, and each round has three phases:

1. **Cooldown** (`cooldown`). Requests wait in a queue, oldest first, for the reported retry delay or a backoff. A long
   cooldown is tested periodically with one request. Two kinds of request are exempt, because the 429 is no evidence
   about them: those much smaller than every rejected request, and those that replace a finished attempt under a
   concurrency limit.
2. **Release** (`pacing`). Requests are released at an increasing rate, as in TCP slow start. A 429 arrives quickly
   however slow the responses are, so an attempt that has not been rejected counts as accepted.
3. **Rejection**. The limit was exhausted at the previous 429 and is exhausted again, so the traffic accepted in between
   measures the provider's rate. The next round starts at that rate and then accelerates, as TCP CUBIC does, because
   the limit may have been raised.

Traffic before the first 429 is never used as a measurement. When no request has had to wait for a few seconds, the
throttle period ends and its measurements are discarded.

All timestamps are in seconds on the event loop's clock.
"""

from proxy.state.rate_limiter.cooldown import COOLDOWN_TEST_TIMEOUT_S, RateLimitSignal
from proxy.state.rate_limiter.limiter import Permit, RateLimiter

__all__ = ["COOLDOWN_TEST_TIMEOUT_S", "Permit", "RateLimitSignal", "RateLimiter"]
