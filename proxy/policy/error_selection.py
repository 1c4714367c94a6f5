"""Select the error to return when recovery fails: the one closest to what the client would have got directly."""

from typing import NamedTuple

from proxy.classify import FailureSource
from proxy.core.enums import TRANSIENT_CATEGORIES, FailureCategory
from proxy.policy.state import RecoveryState
from proxy.results import AttemptResult

# No edit by the proxy can cause these.
_EDIT_INDEPENDENT_CATEGORIES = TRANSIENT_CATEGORIES | {
    FailureCategory.AUTH,
    FailureCategory.QUOTA,
    FailureCategory.MODEL_UNAVAILABLE,
}


class ErrorSelector(NamedTuple):
    """The best error among a request's failures so far."""

    best: AttemptResult | None = None
    # The primary target's rejection of the unedited request.
    original_rejection: AttemptResult | None = None

    def add_failure(self, result: AttemptResult, state: RecoveryState) -> ErrorSelector:
        """Return the selection after `result`, a failed attempt that was made with `state`."""
        if result.progress.is_deliverable:
            return self  # The client would get this attempt's response, not an error.
        if result.record is None:
            # The circuit breaker or rate limiter blocked the attempt. Any real error is more informative.
            return self._replace(best=self.best or result)
        is_original_request = not state.is_edited and not result.target.is_fallback
        if is_original_request and _get_category(result) not in TRANSIENT_CATEGORIES:
            return ErrorSelector(result, result)
        return self._replace(best=self._select_best(result, state))

    def _select_best(self, latest: AttemptResult, state: RecoveryState) -> AttemptResult:
        best = self.best
        if best is None or latest.progress.is_stream_interrupted:
            return latest
        if latest.target.is_fallback:
            return latest if _is_fallback_error_better(latest, best) else best
        category = _get_category(latest)
        if state.is_edited and category not in _EDIT_INDEPENDENT_CATEGORIES:
            if self.original_rejection:
                return self.original_rejection
            # A request that overflows after the proxy made it smaller would also have overflowed unedited.
            overflows_unedited = category is FailureCategory.CONTEXT_OVERFLOW and not state.partial_text
            return latest if overflows_unedited else best
        # The provider's "overloaded" tells the client more than the proxy's "could not be reached".
        is_transient_error_of_primary = _is_transient_provider_error(best) and not best.target.is_fallback
        if is_transient_error_of_primary and not _is_provider_error(latest):
            return best
        return latest


def _is_fallback_error_better(fallback_result: AttemptResult, best: AttemptResult) -> bool:
    """Prefer only a fallback's content filter or transient error. Its other errors may be settings mistakes."""
    if _get_category(fallback_result) is FailureCategory.CONTENT_FILTER:
        return True
    if not _is_transient_provider_error(fallback_result):
        return False
    return best.target.is_fallback or not _is_provider_error(best)


def _is_transient_provider_error(result: AttemptResult) -> bool:
    return _is_provider_error(result) and _get_category(result) in TRANSIENT_CATEGORIES


def _is_provider_error(result: AttemptResult) -> bool:
    assert result.failure is not None
    return result.failure.source is FailureSource.PROVIDER


def _get_category(result: AttemptResult) -> FailureCategory:
    assert result.failure is not None
    return result.failure.category
