"""Collect the responses to an embeddings batch that is sent in parts. The client receives them all at the end."""

from functools import partial

from proxy.classify import build_proxy_failure
from proxy.core.errors import UnexpectedShapeError
from proxy.core.offload import run_cpu_bound
from proxy.core.trace import PART
from proxy.policy import RecoveryState
from proxy.policy.strategies.batching import build_part_state
from proxy.protocol.embeddings import join_embeddings, parse_embeddings
from proxy.recovery.attempts import ActiveAttempt
from proxy.recovery.context import RequestContext
from proxy.results import HttpResponse
from proxy.transforms.batching import Batch
from proxy.transforms.constraints import BatchConstraint

INVALID_PART_FAILURE = build_proxy_failure("did not send one vector for each input")


async def add_part_response(context: RequestContext, active: ActiveAttempt) -> Batch | None:
    """Return the batch with the response of `active` added, or None if that response is invalid."""
    batch = active.state.batch
    assert batch is not None
    response = active.attempt.body
    if not isinstance(response, HttpResponse):
        return None
    input_count = batch.end - batch.start
    try:
        embeddings = await run_cpu_bound(len(response.body), partial(parse_embeddings, response.body, input_count))
    except UnexpectedShapeError:
        return None
    batch = batch.record_response(embeddings)
    context.connection.reserve_response_bytes(_count_buffered_bytes(batch))
    return batch


async def advance_to_next_part(context: RequestContext, active: ActiveAttempt, batch: Batch) -> RecoveryState:
    """End the successful attempt `active`, and return the state that sends the next part."""
    context.tracer.record_step(PART, active.finish(active.attempt.build_result(None)))
    return await run_cpu_bound(active.state.original.size_bytes, partial(build_part_state, active.state, batch))


async def join_parts(context: RequestContext, last: ActiveAttempt, batch: Batch) -> None:
    """Replace the body of the `last` attempt with the joined parts, which the client receives under its headers."""
    if batch.is_limit_new:
        # The limit is cached only now that it has worked. One oversized input could have been the real cause.
        context.targets.get_pool_state(last.state.target).cache_constraint(BatchConstraint(batch.limit))
    joined = await run_cpu_bound(_count_buffered_bytes(batch), partial(join_embeddings, batch.responses))
    last.attempt.replace_buffered_content(joined)


def _count_buffered_bytes(batch: Batch) -> int:
    return sum(response.size_bytes for response in batch.responses)
