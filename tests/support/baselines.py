"""This module computes two baselines for the proxy's rate limiter.

One is an ideal scheduler that knows the provider's limit. The other is a fleet of clients that have no proxy and rely
on their SDK's retries.
"""

import copy
import heapq
import random
from collections.abc import Callable
from typing import NamedTuple

from tests.support.limiters import ProviderLimiter

REJECTION_LATENCY_S = 0.05

# These are the defaults of OpenAI's Python SDK, which does not retry if Retry-After exceeds the maximum delay.
_SDK_MAX_RETRIES = 2
_SDK_INITIAL_BACKOFF_S = 0.5
_SDK_JITTER_RATIO = 0.25
_SDK_MAX_DELAY_S = 120
# This is added to each wait so that the timestamp advances despite floating-point rounding.
_EPSILON_S = 1e-9

# A policy maps the exact wait to the Retry-After value that the provider reports, or to None for no header.
type RetryAfterPolicy = Callable[[float], float | None]


class FleetRequest(NamedTuple):
    """This record describes the one request that a client of the fleet sends."""

    arrival_s: float  # Seconds since the simulation started.
    token_count: int


def compute_ideal_duration_s(requests: list[FleetRequest], limiter: ProviderLimiter, response_time_s: float) -> float:
    """Return when the last response arrives if `requests` are sent in order, each as early as `limiter` allows."""
    limiter = copy.deepcopy(limiter)
    timestamp = 0.0
    for request in requests:
        timestamp = max(timestamp, request.arrival_s)
        while wait_s := limiter.admit_request(timestamp, request.token_count, response_time_s):
            timestamp += wait_s + _EPSILON_S
    return timestamp + response_time_s


def count_sdk_rejections(
    requests: list[FleetRequest], limiter: ProviderLimiter, retry_after_policy: RetryAfterPolicy, response_time_s: float
) -> int:
    """Return the number of 429 responses if the clients send `requests` directly, with their SDK's retries."""
    limiter = copy.deepcopy(limiter)
    rng = random.Random(len(requests))
    # `requests` is sorted by arrival time, so this list is already a heap.
    pending_attempts = [(request.arrival_s, request.token_count, 0) for request in requests]
    rejection_count = 0
    while pending_attempts:
        timestamp, token_count, retry_count = heapq.heappop(pending_attempts)
        wait_s = limiter.admit_request(timestamp, token_count, response_time_s)
        if not wait_s:
            continue
        rejection_count += 1
        jitter_factor = 1 - _SDK_JITTER_RATIO * rng.random()
        backoff_s = _SDK_INITIAL_BACKOFF_S * 2**retry_count * jitter_factor
        delay_s = retry_after_policy(wait_s) or backoff_s
        if retry_count < _SDK_MAX_RETRIES and delay_s <= _SDK_MAX_DELAY_S:
            retry_at = timestamp + REJECTION_LATENCY_S + delay_s
            heapq.heappush(pending_attempts, (retry_at, token_count, retry_count + 1))
    return rejection_count
