"""Translate a request and a provider's 429 into the terms of the rate limiter."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from proxy.classify import ErrorDetails
from proxy.core.enums import FailureCategory
from proxy.policy.strategies.retry import compute_backoff_s
from proxy.protocol.request import RequestBody
from proxy.recovery.context import RequestContext
from proxy.results import AttemptResult, Headers
from proxy.state import TargetState
from proxy.state.rate_limiter import COOLDOWN_TEST_TIMEOUT_S, Permit, RateLimitSignal
from proxy.state.updates import CooldownUpdate

# Unless headers report the remaining tokens, a large request's 429 does not delay requests this many times smaller.
_EXEMPT_SIZE_RATIO = 4
_MIN_LARGE_REQUEST_TOKENS = 2000
# A request keeps its queue position for this many 429s. With more, it may be the cause, and must not block the queue.
_MAX_REJECTIONS_IN_POSITION = 3
_REMAINING_HEADER = re.compile(rb"x-ratelimit-remaining-[a-z-]+|anthropic-ratelimit-[a-z-]+-remaining")
_MAX_COUNT_DIGITS = 15


def estimate_rate_limit_tokens(context: RequestContext, body: RequestBody) -> int:
    """Estimate what a provider counts against a token rate: the input and the output limit."""
    return context.request.body.estimated_tokens + (body.output_limit or 0)


def get_queue_timestamp(context: RequestContext) -> float:
    """Return the timestamp by which the request is ordered in the rate limiter's queue."""
    rejection_count = sum(step.record.from_queue for step in context.trace.steps if step.record)
    if rejection_count > _MAX_REJECTIONS_IN_POSITION:
        return context.budget.now()
    return context.budget.arrived_at


def acquire_permit(context: RequestContext, target_state: TargetState, body: RequestBody) -> Permit:
    """Take a permit for one attempt. The caller must call `RateLimiter.release_permit` however the attempt ends."""
    limiter = target_state.rate_limiter
    if limiter.is_inactive:
        return limiter.acquire_permit(0)  # The token estimate is not needed.
    permit = limiter.acquire_permit(estimate_rate_limit_tokens(context, body))
    if permit.record and permit.record.is_cooldown_test:
        # This replaces the cooldown in Redis, so that a restart does not restore a cooldown that has proved false.
        target_state.publish_cooldown(CooldownUpdate(is_being_tested=True), COOLDOWN_TEST_TIMEOUT_S)
    return permit


def record_rejection(
    context: RequestContext, permit: Permit, body: RequestBody, headers: Headers, result: AttemptResult
) -> AttemptResult:
    """Report a 429 to the rate limiter. Return `result` with `from_queue` set if the limiter released it too early."""

    def compute_default_cooldown_s(prior_rejection_count: int) -> float:
        # This backoff is shorter than that of a 429, so the cooldown ends before the rejected request retries.
        return compute_backoff_s(context.settings.retry, FailureCategory.OVERLOADED, prior_rejection_count)

    assert result.failure is not None
    assert result.record is not None
    target_state = context.targets.get_state(result.target)
    limiter = target_state.rate_limiter
    signal = parse_rate_limit_signal(result.failure.details, headers, estimate_rate_limit_tokens(context, body))
    was_released_early = limiter.record_rejection(permit, signal, compute_default_cooldown_s)
    if limiter.cooldown_remaining_s:
        cooldown = CooldownUpdate(signal.counts_tokens, signal.remaining_tokens)
        target_state.publish_cooldown(cooldown, limiter.cooldown_remaining_s)
    return replace(result, record=replace(result.record, from_queue=was_released_early))


def parse_rate_limit_signal(details: ErrorDetails, headers: Headers, request_tokens: int) -> RateLimitSignal:
    """Return which limit a request of `request_tokens` exceeded, and the size of request that would still pass."""
    retry_after_s = details.retry_after_s
    if 0 in _iter_remaining_counts(headers, b"requests"):
        return RateLimitSignal(retry_after_s, is_rate_exhausted=True)
    remaining_tokens = min(_iter_remaining_counts(headers, b"tokens"), default=request_tokens)
    if remaining_tokens < request_tokens:
        return RateLimitSignal(
            retry_after_s, counts_tokens=True, remaining_tokens=remaining_tokens, is_rate_exhausted=True
        )
    exempt_tokens = 0
    if request_tokens > _MIN_LARGE_REQUEST_TOKENS:
        exempt_tokens = request_tokens // _EXEMPT_SIZE_RATIO
    return RateLimitSignal(
        retry_after_s,
        counts_tokens=details.is_token_rate_limit,
        remaining_tokens=exempt_tokens,
        is_rate_exhausted=details.is_token_rate_limit,
    )


def _iter_remaining_counts(headers: Headers, unit: bytes) -> Iterator[int]:
    """Yield the values of the headers that report how many of `unit` remain."""
    for name, value in headers:
        # Azure sends -1 for an unknown count.
        is_count = value.isdigit() and len(value) <= _MAX_COUNT_DIGITS
        if is_count and unit in name and _REMAINING_HEADER.fullmatch(name):
            yield int(value)
