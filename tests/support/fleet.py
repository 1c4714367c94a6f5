"""This module simulates a fleet of clients that share one provider rate limit through a real proxy.

The simulation uses loopback sockets and the fake clock. It observes the proxy only through public output: responses,
their headers and `/recovery/summary`.
"""

import asyncio
import copy
import itertools
import math
import random
import statistics
from typing import NamedTuple

from aiohttp import web

from tests.support.baselines import (
    REJECTION_LATENCY_S,
    FleetRequest,
    RetryAfterPolicy,
    compute_ideal_duration_s,
    count_sdk_rejections,
)
from tests.support.clock import FakeClockLoop
from tests.support.harness import ProxyHarness, get_loop_time
from tests.support.limiters import (
    ConcurrencyLimit,
    FixedWindow,
    ProviderLimiter,
    RequestBucket,
    SingleRejection,
    SlidingWindow,
    TokenBucket,
)
from tests.support.sockets import raise_file_limit, serve_upstream

_ARRIVAL_PERIOD_S = 2
_WAIT_BUDGET_S = 600
_IDLE_PERIOD_S = 5
_SMALL_REQUEST_TOKENS = 500
_LARGE_REQUEST_TOKENS = 25_000
_RESPONSE_BODY = {
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "Done."}, "finish_reason": "stop"}]
}

# A run may take this multiple of the ideal duration, plus the margin.
_MAX_DURATION_RATIO = 1.2
_DURATION_MARGIN_S = 5
# If SDK retries cause more than the threshold of rejections, the proxy must reduce them by more than this factor.
_MIN_REJECTION_REDUCTION_FACTOR = 5
_SDK_REJECTION_THRESHOLD = 50

LIMITERS: dict[str, ProviderLimiter] = {
    "bucket": RequestBucket(refill_per_s=10, capacity=10),
    "fixed window": FixedWindow(max_requests=150, window_s=60),
    "sliding window": SlidingWindow(max_requests=50, window_s=10),
    "tokens": TokenBucket(refill_per_s=30_000, capacity=100_000),
    "4 at once": ConcurrencyLimit(max_requests=4),
    "50 at once": ConcurrencyLimit(max_requests=50),
    "one stray 429": SingleRejection(wait_s=2),
}
RETRY_AFTER_POLICIES: dict[str, RetryAfterPolicy] = {
    "true": math.ceil,
    "missing": lambda _: None,
    "too short": lambda _: 0.01,
    "too long": lambda _: 3000,
}
RESPONSE_TIMES_S = (0.1, 2, 15, 60)
FLEET_SIZES = (1, 10, 100, 300, 1000)


class FleetCase(NamedTuple):
    """This record holds the parameters of one simulation.

    Each of `client_count` clients sends one request within the first two seconds. One request in ten is large.
    """

    limiter: ProviderLimiter
    retry_after_policy: RetryAfterPolicy
    response_time_s: float
    client_count: int

    @property
    def requests(self) -> list[FleetRequest]:
        rng = random.Random(self.client_count)
        token_counts = rng.choices((_SMALL_REQUEST_TOKENS, _LARGE_REQUEST_TOKENS), weights=(9, 1), k=self.client_count)
        return [
            FleetRequest(index / self.client_count * _ARRIVAL_PERIOD_S, token_count)
            for index, token_count in enumerate(token_counts)
        ]

    @property
    def ideal_s(self) -> float:
        """The duration of this case under an ideal scheduler."""
        return compute_ideal_duration_s(self.requests, self.limiter, self.response_time_s)


class FleetReport(NamedTuple):
    """This record holds the measurements of one simulation."""

    failed_count: int  # Requests that ended in an error.
    over_budget_count: int  # Failed requests whose only attempt got a Retry-After beyond the wait budget.
    duration_s: float  # The time at which the last request ended.
    ideal_s: float  # The duration under an ideal scheduler.
    rejection_count: int  # The provider's 429 responses.
    sdk_rejection_count: int  # The provider's 429 responses if the clients had no proxy.
    mean_wait_s: float
    large_mean_wait_s: float  # The mean wait of the large requests.
    is_pacing_afterwards: bool  # Whether `/recovery/summary` still reports pacing after an idle period.

    @property
    def max_duration_s(self) -> float:
        return _MAX_DURATION_RATIO * self.ideal_s + _DURATION_MARGIN_S

    @property
    def violated_bounds(self) -> list[str]:
        """The names of the bounds that the run violated."""
        names = []
        if self.failed_count:
            names.append("served")
        if self.duration_s > self.max_duration_s:
            names.append("time")
        is_rejection_bound_applicable = self.sdk_rejection_count > _SDK_REJECTION_THRESHOLD
        rejection_limit = self.sdk_rejection_count / _MIN_REJECTION_REDUCTION_FACTOR
        if is_rejection_bound_applicable and self.rejection_count >= rejection_limit:
            names.append("rejections")
        return names


class _ClientResult(NamedTuple):
    """This record holds the outcome of one client's request."""

    token_count: int
    status: int
    attempt_count: int
    wait_s: float


class _RateLimitedProvider:
    """This request handler applies the limiter of a `FleetCase` and counts its rejections."""

    def __init__(self, case: FleetCase) -> None:
        self.rejection_count = 0
        self._case = case
        self._limiter = copy.deepcopy(case.limiter)  # Cases share their limiter objects.
        self._started_at = get_loop_time()

    @property
    def elapsed_s(self) -> float:
        return get_loop_time() - self._started_at

    async def handle_request(self, request: web.BaseRequest) -> web.Response:
        body = await request.json()
        wait_s = self._limiter.admit_request(self.elapsed_s, body["max_tokens"], self._case.response_time_s)
        if wait_s:
            return await self._reject_request(wait_s)
        await asyncio.sleep(self._case.response_time_s)
        return web.json_response(_RESPONSE_BODY)

    async def _reject_request(self, wait_s: float) -> web.Response:
        self.rejection_count += 1
        await asyncio.sleep(REJECTION_LATENCY_S)
        headers = {}
        retry_after_s = self._case.retry_after_policy(wait_s)
        if retry_after_s:
            headers["retry-after"] = str(retry_after_s)
        error = {"message": f"Rate limit reached on {self._limiter.unit} per minute.", "code": "rate_limit_exceeded"}
        return web.json_response({"error": error}, status=429, headers=headers)


def build_fleet_cases(limiter_name: str, policy_name: str) -> list[FleetCase]:
    """Return a case for each response time and fleet size whose ideal wait, plus 20%, fits in the wait budget."""
    cases = []
    for response_time_s, client_count in itertools.product(RESPONSE_TIMES_S, FLEET_SIZES):
        case = FleetCase(LIMITERS[limiter_name], RETRY_AFTER_POLICIES[policy_name], response_time_s, client_count)
        ideal_wait_s = case.ideal_s - response_time_s
        if _MAX_DURATION_RATIO * ideal_wait_s < _WAIT_BUDGET_S:
            cases.append(case)
    return cases


def simulate_fleet(case: FleetCase, **retry_settings: object) -> FleetReport:
    """Run `case` in a new event loop, with `retry_settings` added to the proxy's `[retry]` section."""
    raise_file_limit()
    random.seed(case.client_count)  # The proxy's jitter uses the global generator.
    with asyncio.Runner(loop_factory=FakeClockLoop) as runner:
        return runner.run(_run_case(case, retry_settings))


async def _run_case(case: FleetCase, retry_settings: dict[str, object]) -> FleetReport:
    provider = _RateLimitedProvider(case)
    async with serve_upstream(provider.handle_request) as url, ProxyHarness() as harness:
        retry = {"total_wait_budget_s": _WAIT_BUDGET_S} | retry_settings
        await harness.start_proxy(upstream={"base_url": url}, retry=retry)
        results = await asyncio.gather(*(_send_request(harness, request) for request in case.requests))
        return await _build_report(harness, case, provider, results)


async def _send_request(harness: ProxyHarness, request: FleetRequest) -> _ClientResult:
    await asyncio.sleep(request.arrival_s)
    # Each prompt is unique, so that the proxy treats no request as a repeat of a failed one.
    messages = [{"role": "user", "content": str(request)}]
    response = await harness.post({"model": "primary", "max_tokens": request.token_count, "messages": messages})
    attempt_count = int(response.headers.get("x-recovery-attempts", 1))
    wait_ms = int(response.headers.get("x-recovery-wait-ms", 0))
    return _ClientResult(request.token_count, response.status, attempt_count, wait_ms / 1000)


async def _build_report(
    harness: ProxyHarness, case: FleetCase, provider: _RateLimitedProvider, results: list[_ClientResult]
) -> FleetReport:
    duration_s = provider.elapsed_s
    await asyncio.sleep(_IDLE_PERIOD_S)
    summary = await harness.get_json("/recovery/summary")
    failures = [result for result in results if result.status != 200]
    large_waits_s = [result.wait_s for result in results if result.token_count == _LARGE_REQUEST_TOKENS]
    return FleetReport(
        failed_count=len(failures),
        over_budget_count=sum(result.attempt_count == 1 and not result.wait_s for result in failures),
        duration_s=duration_s,
        ideal_s=case.ideal_s,
        rejection_count=provider.rejection_count,
        sdk_rejection_count=count_sdk_rejections(
            case.requests, case.limiter, case.retry_after_policy, case.response_time_s
        ),
        mean_wait_s=statistics.mean(result.wait_s for result in results),
        large_mean_wait_s=statistics.mean(large_waits_s or [0]),
        is_pacing_afterwards=any(model["paced"] for model in summary["models"]),
    )
