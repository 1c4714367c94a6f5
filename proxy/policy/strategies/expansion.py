"""Send the retained history in place of a reference that the current target or key cannot use."""

from msgspec.structs import replace

from proxy.core.enums import Action
from proxy.policy.context import DecisionContext
from proxy.policy.decisions import NextAttempt, define_strategy
from proxy.transforms.pipeline import expand_variant


@define_strategy(Action.REPAIR, can_be_disabled=False)
def expand_missing_history(context: DecisionContext) -> NextAttempt | None:
    """Expand the history that the target was expected to store. A retry by the proxy may have used it up."""
    variant = expand_variant(context.variant)
    return NextAttempt(replace(context.state, variant=variant)) if variant else None


@define_strategy(Action.RETRY)
def unpin_key(context: DecisionContext) -> NextAttempt | None:
    """Expand the history that only the failed key can read, so that the loop may select another key of the pool."""
    variant = expand_variant(context.variant)
    if variant is None:
        return None
    target = replace(variant.target, is_key_pinned=False)
    return NextAttempt(replace(context.state, variant=replace(variant, target=target)))
