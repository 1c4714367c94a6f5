"""This module simulates the algorithms that providers use to limit requests.

Every timestamp is in seconds since the simulation started.
"""

from abc import ABC, abstractmethod
from collections import deque

_ROUNDING_TOLERANCE_S = 1e-6


class ProviderLimiter(ABC):
    """This base class decides whether a simulated provider admits a request."""

    unit = "requests"  # The quantity that the provider's 429 message names.

    @abstractmethod
    def admit_request(self, timestamp: float, token_count: int, response_time_s: float) -> float:
        """Admit a request and return 0, or reject it and return the exact seconds until it would be admitted."""


class RequestBucket(ProviderLimiter):
    """This token bucket holds `capacity` requests and refills at `refill_per_s`."""

    def __init__(self, refill_per_s: float, capacity: float) -> None:
        self._refill_per_s = refill_per_s
        self._capacity = capacity
        self._available = capacity
        self._refilled_at = 0.0

    def admit_request(self, timestamp: float, token_count: int, response_time_s: float) -> float:
        refill = (timestamp - self._refilled_at) * self._refill_per_s
        self._available = min(self._capacity, self._available + refill)
        self._refilled_at = timestamp
        cost = self._get_cost(token_count)
        wait_s = (cost - self._available) / self._refill_per_s
        if wait_s > _ROUNDING_TOLERANCE_S:
            return wait_s
        self._available -= cost
        return 0

    def _get_cost(self, token_count: int) -> int:
        return 1


class TokenBucket(RequestBucket):
    """This bucket charges each request its number of model tokens."""

    unit = "tokens"

    def _get_cost(self, token_count: int) -> int:
        return token_count


class FixedWindow(ProviderLimiter):
    """This limiter admits `max_requests` requests, and resets its count every `window_s` seconds."""

    def __init__(self, max_requests: int, window_s: float) -> None:
        self._max_requests = max_requests
        self._window_s = window_s
        self._window_index = 0
        self._admitted_count = 0

    def admit_request(self, timestamp: float, token_count: int, response_time_s: float) -> float:
        window_index = int(timestamp // self._window_s)
        if window_index != self._window_index:
            self._window_index = window_index
            self._admitted_count = 0
        if self._admitted_count >= self._max_requests:
            return (window_index + 1) * self._window_s - timestamp
        self._admitted_count += 1
        return 0


class ConcurrencyLimit(ProviderLimiter):
    """This limiter allows `max_requests` requests in flight. Its 429 message does not mention concurrency."""

    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._release_times: deque[float] = deque()

    def admit_request(self, timestamp: float, token_count: int, response_time_s: float) -> float:
        while self._release_times and self._release_times[0] <= timestamp + _ROUNDING_TOLERANCE_S:
            self._release_times.popleft()
        if len(self._release_times) >= self._max_requests:
            return self._release_times[0] - timestamp
        self._release_times.append(timestamp + response_time_s)
        return 0


class SlidingWindow(ConcurrencyLimit):
    """This limiter admits `max_requests` requests in any `window_s` seconds, as if each request took that long."""

    def __init__(self, max_requests: int, window_s: float) -> None:
        super().__init__(max_requests)
        self._window_s = window_s

    def admit_request(self, timestamp: float, token_count: int, response_time_s: float) -> float:
        return super().admit_request(timestamp, token_count, self._window_s)


class SingleRejection(ProviderLimiter):
    """This limiter rejects the first request with a wait of `wait_s`, and admits all later requests."""

    def __init__(self, wait_s: float) -> None:
        self._next_wait_s = wait_s

    def admit_request(self, timestamp: float, token_count: int, response_time_s: float) -> float:
        wait_s = self._next_wait_s
        self._next_wait_s = 0
        return wait_s


class ExpiringLimit(ProviderLimiter):
    """This limiter applies `limiter` until `expires_at`, and admits all later requests."""

    def __init__(self, limiter: ProviderLimiter, expires_at: float) -> None:
        self.unit = limiter.unit
        self._limiter = limiter
        self._expires_at = expires_at

    def admit_request(self, timestamp: float, token_count: int, response_time_s: float) -> float:
        if timestamp >= self._expires_at:
            return 0
        return self._limiter.admit_request(timestamp, token_count, response_time_s)
