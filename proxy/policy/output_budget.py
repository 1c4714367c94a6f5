"""Bound the output that recovery can bill, as a multiple of the client's own output limit."""

from proxy.core.enums import Action
from proxy.core.trace import DROP, SUMMARIZE
from proxy.policy.context import DecisionContext
from proxy.policy.state import RecoveryState

# One escalation and three continuations, each at 8 times the client's limit. Higher settings raise this factor.
_MIN_BUDGET_FACTOR = 32


def compute_output_budget(context: DecisionContext) -> int | None:
    """Return the output tokens that all attempts after the first may bill, or None if the client set no limit."""
    client_limit = context.state.original.output_limit
    if not client_limit:
        return None
    settings = context.settings.output
    factor = max(settings.escalation_factor * (1 + settings.max_continuations), _MIN_BUDGET_FACTOR)
    return int(client_limit * factor)


def compute_remaining_output(context: DecisionContext) -> int | None:
    """Return the part of the output budget that is unspent, or None if the client set no limit."""
    budget = compute_output_budget(context)
    if budget is None:
        return None
    # The first attempt that produced output is the one that the client would have paid for anyway.
    return budget - sum(_list_billed_outputs(context)[1:])


def fit_output_budget(context: DecisionContext, state: RecoveryState) -> RecoveryState | None:
    """Return `state` with an output limit that the remaining budget covers, or None if there is no such limit."""
    remaining_tokens = compute_remaining_output(context)
    variant = state.variant
    if remaining_tokens is None or (variant.output_limit or 0) <= remaining_tokens:
        return state
    if remaining_tokens < (variant.body.output_limit or 0):
        return None
    return state.edit_variant(raised_limit=remaining_tokens)


def _list_billed_outputs(context: DecisionContext) -> list[int]:
    """Return the output tokens of each attempt that had any, in order, except probes and summaries."""
    original = context.state.original
    outputs = []
    for step in context.history.steps:
        if step.record is None or step.decision in (Action.PROBE, SUMMARIZE):
            continue
        was_cancelled = step.decision == DROP and step.category is None
        if was_cancelled and not original.metadata.stream:
            # A non-streaming attempt that was disconnected reports nothing, and may be billed up to its limit.
            outputs.append(original.output_limit or 0)
        else:
            outputs.append(step.record.output_tokens)
    if context.result.record:
        outputs.append(context.result.record.output_tokens)
    return [token_count for token_count in outputs if token_count]
