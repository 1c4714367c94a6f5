"""Send an embeddings batch in parts."""

from collections.abc import Callable

from msgspec.structs import replace

from proxy.classify.batch_limits import BatchLimit
from proxy.core.enums import Action, StopReason
from proxy.policy.context import DecisionContext, PolicyContext
from proxy.policy.decisions import NextAttempt, Proposal, define_strategy
from proxy.policy.state import RecoveryState
from proxy.transforms.batching import MAX_BATCH_PARTS, Batch, parse_batch
from proxy.transforms.constraints import BatchConstraint
from proxy.transforms.variant import RequestVariant


@define_strategy(Action.REPAIR)
def split_batch(context: DecisionContext) -> Proposal:
    """Make the current part smaller after the provider rejected its size."""
    # A limit on bytes is handled like a limit on tokens.
    reported_limit = context.details.batch or BatchLimit(counts_tokens=True)
    return _reduce_part(context.state, lambda batch: batch.shrink_after_rejection(reported_limit))


def apply_batch_constraint(context: PolicyContext, constraint: BatchConstraint) -> Proposal:
    """Split a batch that exceeds a cached limit."""
    return _reduce_part(context.state, lambda batch: batch.apply_limit(constraint.limit))


def build_part_state(state: RecoveryState, batch: Batch) -> RecoveryState:
    """Return the state that sends the current part of `batch`.

    A part holds the client's own inputs. It does not count as an edit, so the client receives any error that it gets.
    """
    part = batch.build_part()
    return replace(state, variant=RequestVariant(state.target, part, part), batch=batch)


def _reduce_part(state: RecoveryState, reduce: Callable[[Batch], Batch]) -> Proposal:
    batch = state.batch or parse_batch(state.original)
    if batch is None:
        return None
    reduced = reduce(batch)
    if reduced.end == batch.end:
        return None
    if reduced.part_count > MAX_BATCH_PARTS:
        return StopReason.TOO_MANY_PARTS
    return NextAttempt(build_part_state(state, reduced))
