"""Compute the size that a compacted request must fit in."""

from msgspec import Struct
from msgspec.structs import replace

from proxy.protocol.byte_estimate import BYTES_PER_TOKEN

MIN_OUTPUT_TOKENS = 256
_MAX_DEFAULT_OUTPUT_RESERVE_TOKENS = 4096

# If the provider reports a limit, the budget is these fractions of the capacity that is available for input.
_TARGET_FRACTION = 0.68
_SOFT_LIMIT_FRACTION = 0.92
_RECOMPACTION_FRACTION = 0.96

# If it reports none, the budget is these fractions of the rejected size. The target falls with each rejection.
_ESTIMATED_TARGET_FRACTIONS = (0.65, 0.5, 0.35)
_ESTIMATED_RECOMPACTION_FRACTION = 0.94
_ESTIMATED_HARD_LIMIT_FRACTION = 0.95
_ESTIMATED_SOFT_LIMIT_TO_TARGET_RATIO = 1.07

# A client's summary request uses these fractions of the window, or this multiple of an estimated target.
_SUMMARY_TARGET_FRACTION = 0.9
_SUMMARY_RECOMPACTION_FRACTION = 0.94
_SUMMARY_ESTIMATED_TARGET_FACTOR = 1.3


class SizeBudget(Struct, frozen=True):
    """A budget holds the size thresholds of one compaction, in ascending order and in the unit of `TokenEstimator`."""

    target_size: float  # Compaction aims for this size, which leaves space for the next turns.
    soft_limit: float  # User text and recent groups are removed only if the request exceeds this size.
    recompaction_threshold: float  # A later turn that exceeds this size needs a new plan.
    hard_limit: float  # The provider would reject a larger request.
    window: float  # The size of the model's entire context window, which may be an estimate.
    is_byte_limit: bool = False  # The limit is on the body size, and one unit is `BYTES_PER_TOKEN` bytes.
    output_reserve_tokens: int | None = None  # The part of the window reserved for output, in the provider's tokens.
    is_estimated: bool = False  # The provider reported no limit.
    is_for_client_summary: bool = False  # The request is a client's own request to summarize its conversation.


def compute_window_budget(window: int, output_limit: int | None, scale: float) -> SizeBudget:
    """Return the budget for a context window of `window` tokens.

    `output_limit` is the request's output limit. `scale` is the number of provider tokens per estimated token.
    """
    min_output_tokens = min(MIN_OUTPUT_TOKENS, window / 8)
    if output_limit:
        reserve_tokens = min(output_limit, window / 4)
    else:
        reserve_tokens = min(_MAX_DEFAULT_OUTPUT_RESERVE_TOKENS, window / 16)
    reserve_tokens = max(reserve_tokens, min_output_tokens)
    if output_limit:
        min_output_tokens = min(min_output_tokens, output_limit)

    budget = _build_budget(input_capacity=(window - reserve_tokens) / scale)
    return replace(
        budget,
        hard_limit=(window - min_output_tokens) / scale,
        window=window / scale,
        output_reserve_tokens=int(reserve_tokens),
    )


def compute_byte_budget(max_bytes: int) -> SizeBudget:
    """Return the budget for a provider that limits the request body to `max_bytes`."""
    budget = _build_budget(input_capacity=max_bytes / BYTES_PER_TOKEN)
    return replace(budget, is_byte_limit=True)


def estimate_budget(rejected_size: int, compaction_count: int, *, is_byte_limit: bool) -> SizeBudget:
    """Return a budget below `rejected_size`, for a rejection that reports no limit.

    `compaction_count` is the number of times that this request has already been compacted.
    """
    step = min(compaction_count, len(_ESTIMATED_TARGET_FRACTIONS) - 1)
    target_size = _ESTIMATED_TARGET_FRACTIONS[step] * rejected_size
    return SizeBudget(
        target_size=target_size,
        soft_limit=_ESTIMATED_SOFT_LIMIT_TO_TARGET_RATIO * target_size,
        recompaction_threshold=_ESTIMATED_RECOMPACTION_FRACTION * rejected_size,
        hard_limit=_ESTIMATED_HARD_LIMIT_FRACTION * rejected_size,
        window=target_size,
        is_byte_limit=is_byte_limit,
        is_estimated=True,
    )


def compute_client_summary_budget(turn_budget: SizeBudget) -> SizeBudget:
    """Return the budget for a client's own summary request, given the `turn_budget` for an ordinary turn.

    The budget nearly fills the window, because no turn follows the request and anything it omits is lost permanently.
    """
    budget = replace(turn_budget, is_for_client_summary=True)
    if budget.is_estimated:
        # Shrink in smaller steps, so that the accepted request is closer to the unknown limit.
        target_size = min(_SUMMARY_ESTIMATED_TARGET_FACTOR * budget.target_size, budget.recompaction_threshold)
        return replace(budget, target_size=target_size, soft_limit=target_size)
    target_size = min(_SUMMARY_TARGET_FRACTION * budget.window, budget.hard_limit)
    return replace(
        budget,
        target_size=target_size,
        soft_limit=target_size,
        recompaction_threshold=min(_SUMMARY_RECOMPACTION_FRACTION * budget.window, budget.hard_limit),
        output_reserve_tokens=None,
    )


def _build_budget(input_capacity: float) -> SizeBudget:
    return SizeBudget(
        target_size=_TARGET_FRACTION * input_capacity,
        soft_limit=_SOFT_LIMIT_FRACTION * input_capacity,
        recompaction_threshold=_RECOMPACTION_FRACTION * input_capacity,
        hard_limit=input_capacity,
        window=input_capacity,
    )
