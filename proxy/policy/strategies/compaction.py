"""Make a history fit the model's context window, unless the client can compact it itself."""

from msgspec.structs import replace

from proxy.classify import ErrorDetails
from proxy.core.enums import Action, FailureCategory, StopReason
from proxy.policy.context import DecisionContext, PolicyContext
from proxy.policy.decisions import CacheContent, CachePlan, NextAttempt, Summarize, define_strategy
from proxy.protocol.request import RequestBody
from proxy.protocol.tokens import TokenEstimator, estimate_text_tokens
from proxy.transforms import compaction
from proxy.transforms.compaction import CompactionPlan, ForwardedOverflow, OverflowBehavior, SizeBudget
from proxy.transforms.pipeline import expand_variant

# Token estimates are approximate, so a request counts as too large above this fraction of a configured window.
USABLE_WINDOW_FRACTION = 0.95
# Sizes in bytes are estimated in units of 4 bytes. A reported limit above this multiple of the estimate is not the
# limit that the request exceeded.
_MAX_BYTES_PER_SIZE_UNIT = 4.2
_WINDOW_CATEGORIES = (FailureCategory.CONTEXT_OVERFLOW, FailureCategory.OUTPUT_LIMIT)
_NEW_PLAN_EFFECTS = (Summarize(), CachePlan())


@define_strategy(Action.COMPACT)
def compact_after_rejection(context: DecisionContext) -> NextAttempt | StopReason:
    return _compact_within_limit(context, context.details)


@define_strategy(Action.COMPACT)
def compact_if_input_fills_window(context: DecisionContext) -> NextAttempt | StopReason | None:
    """Compact if the output limit was rejected because the input leaves too few tokens for a response."""
    details = context.details
    if not details.context_limit or not details.input_tokens:
        return None
    if details.context_limit - details.input_tokens > compaction.MIN_OUTPUT_TOKENS:
        return None
    return _compact_within_limit(context, details)


@define_strategy(Action.COMPACT)
def compact_if_output_fills_window(context: DecisionContext) -> NextAttempt | StopReason | None:
    """Compact if the response was truncated by the context window and not by the output limit."""
    tokens = context.progress.tokens
    if not context.progress.is_window_full or not tokens.input:
        return None
    details = ErrorDetails(context_limit=tokens.input + tokens.output, input_tokens=tokens.input)
    return _compact_within_limit(context, details)


def compact_history(
    context: PolicyContext, category: FailureCategory, details: ErrorDetails
) -> NextAttempt | StopReason:
    """Build a plan for a request that exceeds the limit which `category` and `details` describe."""
    if context.variant.body.has_server_side_history:
        expanded_variant = expand_variant(context.variant)
        if expanded_variant is None:
            return StopReason.SERVER_SIDE_HISTORY
        context = replace(context, state=replace(context.state, variant=expanded_variant))
    original = context.variant.unedited_body
    budget = _compute_budget(context, category, details)
    if compaction.is_client_summary_request(context.client.headers, original):
        proposal = _build_plan(context, compaction.compute_client_summary_budget(budget))
        # No later turn extends the client's summary request, so its plan is neither summarized nor cached.
        return replace(proposal, effects=()) if isinstance(proposal, NextAttempt) else proposal
    if _is_window_rejection(category, details) and _should_client_compact(context):
        return StopReason.CLIENT_COMPACTS
    if budget.is_estimated and (retested_plan := _find_retested_plan(context)):
        return replace(_reuse_plan(context, retested_plan), effects=_NEW_PLAN_EFFECTS)
    return _build_plan(context, budget)


def apply_checkpoint_plan(context: PolicyContext) -> NextAttempt | None:
    """Apply the cached plan to a typical later turn, which adds a few items and still fits."""
    plan = compaction.find_plan_by_checkpoint(context.variant.unedited_body, context.target.find_cached)
    if plan is None or not _can_reuse_plan(context, plan):
        return None
    state = context.state.edit_variant(plan=plan)
    if plan.exceeds_threshold(state.variant.plan_growth):
        return None
    return NextAttempt(state)


def apply_cached_plan(context: PolicyContext) -> NextAttempt | None:
    """Apply the cached plan, so that this turn sends the previous turn's items followed by the new ones."""
    match = compaction.find_plan_by_content(context.variant.unedited_body, context.target.find_cached)
    if match is None or not _can_reuse_plan(context, match.plan):
        return None
    next_attempt = _reuse_plan(context, match.plan)
    return replace(next_attempt, effects=(CacheContent(match.checkpoints), *next_attempt.effects))


def estimate_overflow(context: PolicyContext) -> ErrorDetails | None:
    """Return the window and the estimated size, if the request exceeds the model's `context_window` setting."""
    window = context.target.profile.context_window
    if not window:
        return None
    body = context.variant.body
    input_tokens = TokenEstimator(body.api).estimate_request(body)
    if input_tokens <= USABLE_WINDOW_FRACTION * window:
        return None
    return ErrorDetails(context_limit=window, input_tokens=input_tokens)


def _compact_within_limit(context: DecisionContext, details: ErrorDetails) -> NextAttempt | StopReason:
    """Compact after a failure, unless the request has reached `compact.max_reactive_compact`."""
    if context.variant.body.has_server_side_history and context.variant.history is None:
        return StopReason.SERVER_SIDE_HISTORY
    if context.history.count_actions(Action.COMPACT) >= context.settings.compact.max_reactive_compact:
        return StopReason.MAX_REACTIVE_COMPACT
    return compact_history(context, context.category, details)


def _can_reuse_plan(context: PolicyContext, plan: CompactionPlan) -> bool:
    original = context.variant.unedited_body
    if plan.is_retest_due(original) or _has_new_server_side_history(original, plan):
        return False
    if not _is_safe_for_request(plan, original):
        return False
    return not compaction.is_client_summary_request(context.client.headers, original)


def _is_safe_for_request(plan: CompactionPlan, request: RequestBody) -> bool:
    """Return False if `plan` was built for a turn with tools, and `request` continues its history without them."""
    return plan.is_for_chat or compaction.can_fetch_removed_content(request)


def _has_new_server_side_history(request: RequestBody, plan: CompactionPlan) -> bool:
    """Check only the items that are newer than `plan`. The older items had no server-side history when it was built."""
    new_items = request.history.get_items_from(plan.item_count - 1)
    return request.api.has_server_side_history(request.fields | {request.api.history_editor.history_key: new_items})


def _is_window_rejection(category: FailureCategory, details: ErrorDetails) -> bool:
    """Return whether the request was rejected for the context window, with or without its output limit counted."""
    is_rate_limit = details.excess_tokens is not None and details.is_token_rate_limit
    return category in _WINDOW_CATEGORIES and not is_rate_limit


def _should_client_compact(context: PolicyContext) -> bool:
    """Return whether to forward the overflow to a client that compacts its own history.

    That applies only if the primary rejects the unedited history, and only once for each overflow.
    """
    state = context.state
    if compaction.get_overflow_behavior(context.client.headers) is not OverflowBehavior.COMPACTS_ON_ERROR:
        return False
    has_earlier_output = context.progress.is_committed or state.partial_text
    if state.target.is_fallback or context.variant.plan or has_earlier_output:
        return False
    conversation_key = compaction.compute_conversation_key(context.client.headers, state.original)
    forwarded = context.target.find_cached([conversation_key])
    return not (isinstance(forwarded, ForwardedOverflow) and forwarded.is_repeated_by(state.original))


def _find_retested_plan(context: PolicyContext) -> CompactionPlan | None:
    """Return the cached plan for an estimated window, if this rejection was its retest and so confirms it.

    A plan whose window was only estimated is skipped from time to time, to test whether the full history fits.
    """
    original = context.variant.unedited_body
    match = compaction.find_plan_by_content(original, context.target.find_cached)
    if match is None or not match.plan.is_retest_due(original) or not _is_safe_for_request(match.plan, original):
        return None
    cached_plan = match.plan
    current_plan = context.variant.plan
    if current_plan and current_plan.budget.target_size <= cached_plan.budget.target_size:
        return None
    if current_plan is None and not cached_plan.is_retest_recent(original):
        # Several full turns have succeeded since the retest was due, so a new estimate is tried first.
        return None
    return cached_plan.postpone_retest(original)


def _reuse_plan(context: PolicyContext, plan: CompactionPlan) -> NextAttempt:
    """Apply `plan`, and rebuild it if the history has grown past its recompaction threshold."""
    state = context.state.edit_variant(plan=plan)
    if plan.exceeds_threshold(state.variant.plan_growth):
        rebuilt = _build_plan(replace(context, state=state), plan.budget)
        if isinstance(rebuilt, NextAttempt):
            return rebuilt
    return NextAttempt(state)


def _build_plan(context: PolicyContext, budget: SizeBudget) -> NextAttempt | StopReason:
    settings = context.settings.compact
    variant = context.variant
    reserve_summary = bool(settings.summary_model) and not budget.is_for_client_summary
    plan = compaction.build_plan(
        variant.body, budget, settings.keep_tail_messages, variant.plan, reserve_summary=reserve_summary
    )
    if plan is None:
        return StopReason.DOES_NOT_FIT
    state = context.state.edit_variant(plan=plan, raised_limit=None, output_cap=None)
    if variant.plan and state.variant.repaired_body.items == variant.repaired_body.items:
        return StopReason.DOES_NOT_FIT  # The new plan removes nothing more than the previous one.
    return NextAttempt(state, effects=_NEW_PLAN_EFFECTS)


def _compute_budget(context: PolicyContext, category: FailureCategory, details: ErrorDetails) -> SizeBudget:
    """Return the budget for the reported limit, or an estimate below the rejected size if no limit is usable."""
    is_byte_limit = category is FailureCategory.PAYLOAD_TOO_LARGE
    estimator = TokenEstimator(context.state.original.api, by_bytes=is_byte_limit)
    rejected_size = estimator.estimate_request(context.variant.repaired_body)
    budget = None
    if not is_byte_limit:
        budget = _compute_window_budget(context, details, rejected_size)
    elif details.max_bytes and details.max_bytes < _MAX_BYTES_PER_SIZE_UNIT * rejected_size:
        budget = compaction.compute_byte_budget(details.max_bytes)
    if budget:
        return budget
    compaction_count = context.history.count_actions(Action.COMPACT)
    return compaction.estimate_budget(rejected_size, compaction_count, is_byte_limit=is_byte_limit)


def _compute_window_budget(context: PolicyContext, details: ErrorDetails, estimated_tokens: int) -> SizeBudget | None:
    window = details.context_limit or context.target.profile.context_window
    if not window:
        return None
    reported_tokens = details.input_tokens
    if not reported_tokens and details.excess_tokens:
        reported_tokens = window + details.excess_tokens
    if not reported_tokens and estimated_tokens <= window:
        return None  # The estimate is too low, by an unknown factor.
    partial_text_tokens = estimate_text_tokens(context.state.partial_text)
    # The number of the provider's tokens for each estimated token.
    scale = reported_tokens / (estimated_tokens + partial_text_tokens) if reported_tokens else 1
    available_tokens = window - round(partial_text_tokens * scale)
    budget = compaction.compute_window_budget(available_tokens, context.variant.body.output_limit, scale)
    return budget if budget.target_size < estimated_tokens else None
