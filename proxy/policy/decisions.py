"""The outputs of the policy."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec import Struct

from proxy.core.enums import Action, StopReason
from proxy.policy.context import DecisionContext
from proxy.policy.state import RecoveryState
from proxy.protocol.history_editor import InlineImage
from proxy.results import AttemptResult
from proxy.transforms.compaction import HashCheckpoint
from proxy.transforms.constraints import Constraint
from proxy.transforms.media.audio_video import TranscodeJob


class CacheConstraint(Struct, frozen=True):
    """Cache `constraint` for later requests to the target that failed."""

    constraint: Constraint


class CacheContent(Struct, frozen=True):
    """Cache `entries` for later turns, under the keys that `TargetSnapshot.find_cached` takes."""

    entries: Mapping[bytes, InlineImage | HashCheckpoint]


class CachePlan(Struct, frozen=True):
    """Cache the variant's compaction plan for later turns of the conversation."""


class CachePrefillRejection(Struct, frozen=True):
    """Remember that the target cannot continue an assistant message."""


class Summarize(Struct, frozen=True):
    """Add a summary of the removed messages to the variant's plan, if `compact.summary_model` is set."""


class Probe(Struct, frozen=True):
    """After the delay, find out whether the model responds to any request."""


type Effect = CacheConstraint | CacheContent | CachePlan | CachePrefillRejection | Summarize | Probe


class NextAttempt(Struct, frozen=True):
    """The decision to execute `effects`, wait for `delay_s`, and make another attempt with `state`."""

    state: RecoveryState
    delay_s: float = 0
    effects: tuple[Effect, ...] = ()
    action: Action = Action.RETRY  # `evaluate` sets this from the strategy.


class Stop(Struct, frozen=True):
    """The decision to make no further attempt."""

    reason: StopReason
    state: RecoveryState
    result: AttemptResult  # The last failure.


class Prerequisite(Struct, frozen=True):
    """Transcode jobs that must finish before the policy can decide. The loop runs them and asks again."""

    jobs: Mapping[bytes, TranscodeJob]


# What one strategy returns: an attempt, jobs, the reason why it cannot help, or None if it does not apply.
type Proposal = NextAttempt | Prerequisite | StopReason | None
type StrategyFunction = Callable[[DecisionContext], Proposal]


class Strategy(NamedTuple):
    """One way to recover from a failure, and the action under which it is reported."""

    action: Action
    propose: StrategyFunction
    can_be_disabled: bool = True  # False if the strategy only reverts one of the proxy's own steps.


def define_strategy(action: Action, *, can_be_disabled: bool = True) -> Callable[[StrategyFunction], Strategy]:
    """Return a decorator that turns a function into a `Strategy`."""
    return lambda propose: Strategy(action, propose, can_be_disabled)
