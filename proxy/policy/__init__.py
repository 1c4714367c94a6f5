"""Decide what to do before an attempt and after a failure.

The policy is pure: its caller passes in everything, including the time and a random number, and it returns values.
`tables` lists every rule in evaluation order. `evaluate` applies those tables to a `DecisionContext`, and returns the
`NextAttempt` to make or a `Stop`. `preflight` applies cached constraints before the first attempt on a target.
"""

from proxy.policy.context import ClientInfo, DecisionContext, PolicyContext, RemainingBudget, TargetSnapshot
from proxy.policy.decisions import NextAttempt, Prerequisite, Stop
from proxy.policy.error_selection import ErrorSelector
from proxy.policy.evaluate import decide_next_action
from proxy.policy.history import AttemptHistory
from proxy.policy.state import RecoveryState
from proxy.policy.stop_details import describe_stop

__all__ = [
    "AttemptHistory",
    "ClientInfo",
    "DecisionContext",
    "ErrorSelector",
    "NextAttempt",
    "PolicyContext",
    "Prerequisite",
    "RecoveryState",
    "RemainingBudget",
    "Stop",
    "TargetSnapshot",
    "decide_next_action",
    "describe_stop",
]
