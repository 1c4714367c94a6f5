"""This module builds inputs for direct calls to the policy."""

import json

from msgspec.structs import replace

from proxy.adapters import APIS_BY_NAME, CHAT
from proxy.classify import Failure, FailureSource
from proxy.config import Settings
from proxy.core.enums import FailureCategory
from proxy.core.trace import AttemptRecord, Step
from proxy.policy import AttemptHistory, ClientInfo, DecisionContext, RecoveryState, RemainingBudget, TargetSnapshot
from proxy.protocol.request import RequestBody
from proxy.results import AttemptResult
from proxy.routing.router import Router
from proxy.splice import OutputProgress
from proxy.transforms.pipeline import prepare_request
from proxy.transforms.variant import RequestVariant

ATTEMPT_RECORD = AttemptRecord("host")
OVERLOADED = Failure(FailureCategory.OVERLOADED)
SERVER_ERROR = Failure(FailureCategory.SERVER_ERROR, may_have_run=True)
INVALID_REQUEST = Failure(FailureCategory.INVALID_REQUEST)
TRUNCATED = Failure(FailureCategory.TRUNCATED)
OVERFLOW = Failure(FailureCategory.CONTEXT_OVERFLOW)
CONTENT_FILTER = Failure(FailureCategory.CONTENT_FILTER)
UNREACHABLE = Failure(FailureCategory.NETWORK, description="could not be reached", source=FailureSource.TRANSPORT)
TRUNCATED_OUTPUT = OutputProgress("Some text", has_output=True, is_truncated=True)
INTERRUPTED_OUTPUT = OutputProgress("Some text", is_committed=True, has_output=True)
FALLBACK_SETTINGS = {"model": {"fallback": "backup"}}


def build_context(failure, fields=None, settings=None, *, client=None, budget=None, **result_fields):
    """Return the context after a Chat request with `fields` failed. `client` and `budget` are field overrides."""
    body = {"model": "primary", "messages": [{"role": "user", "content": "Hi"}]} | (fields or {})
    request = RequestBody.from_bytes(CHAT, json.dumps(body).encode(), is_generation=True)
    context = build_request_context(request, build_settings(**settings or {}), failure, **result_fields)
    return replace(context, client=ClientInfo(**client or {}), budget=replace(context.budget, **budget or {}))


def build_settings(**sections):
    return Settings(upstream={"base_url": "http://127.0.0.1/v1"}, **sections)


def build_request_context(request, settings, failure, record=ATTEMPT_RECORD, **result_fields):
    """Return the context after the first attempt of `request` failed on the model "primary"."""
    router = Router(settings, APIS_BY_NAME)
    target = router.route_model("primary")
    fallbacks = router.list_fallbacks(target, None) if request.is_generation else ()
    return DecisionContext(
        settings,
        ClientInfo(),
        RecoveryState(request, RequestVariant(target, request, request), fallbacks),
        AttemptHistory(),
        RemainingBudget(wait_remaining_s=120),
        TargetSnapshot(settings.get_profile("primary")),
        AttemptResult(target, failure, record, **result_fields),
    )


def advance_context(context, next_attempt, failure):
    """Return the context after `next_attempt` was made and ended in `failure`."""
    budget = context.budget
    rank = context.state.target.rank
    step = Step(0, budget.elapsed_s * 1000, context.category, next_attempt.action, None, None, 0, ATTEMPT_RECORD, rank)
    return replace(
        context,
        state=next_attempt.state,
        result=replace(context.result, target=next_attempt.state.target, failure=failure),
        history=AttemptHistory((*context.history.steps, step)),
        budget=replace(
            budget,
            elapsed_s=budget.elapsed_s + next_attempt.delay_s,
            wait_remaining_s=budget.wait_remaining_s - next_attempt.delay_s,
        ),
    )


def prepare_body(context, state):
    """Return the body that an attempt with `state` would send."""
    return prepare_request(state.variant, context.target.profile, state.continuation).body
