"""Faults that reject a request for its size or parameters.

Each error reports a limit that the request exceeds and that a recovery strategy can satisfy.
"""

from collections.abc import Callable
from functools import partial

from proxy.core.errors import UnexpectedShapeError
from proxy.core.offload import run_cpu_bound
from proxy.faults.context import FaultContext, FaultHandler
from proxy.faults.errors import InjectedError
from proxy.protocol.tokens import TokenEstimator
from proxy.transforms.compaction import build_plan, compute_window_budget
from proxy.transforms.media.limits import list_image_sizes
from proxy.transforms.parameters import TUNING_PARAMETERS
from proxy.upstream.http.client import UpstreamResponse

# A request below these sizes is never rejected.
_MIN_INPUT_TOKENS = 2000
_MIN_OUTPUT_LIMIT = 512
_MIN_IMAGE_CHARS = 40_000
# The reported context window is one of these fractions of the request's tokens. The second applies when most of the
# request is content that compaction must keep.
_WINDOW_FRACTIONS = (0.75, 0.95)

# An error builder returns None if no provider would reject the request with its error.
type ErrorBuilder = Callable[[FaultContext], InjectedError | None]


def create_rejection_handler(build_error: ErrorBuilder) -> FaultHandler:
    """Return a handler that responds with the error from `build_error`, or sends the request if there is none."""

    async def handle_attempt(context: FaultContext) -> UpstreamResponse:
        try:
            error = await run_cpu_bound(context.client_request.size_bytes, partial(build_error, context))
        except UnexpectedShapeError:  # No recovery strategy could edit this request either.
            error = None
        if error is None:
            return await context.send_unmodified()
        return await error.reject_request(context)

    return handle_attempt


def build_context_overflow_error(context: FaultContext) -> InjectedError | None:
    request = context.client_request
    input_tokens = TokenEstimator(request.api).estimate_request(request)
    if input_tokens < _MIN_INPUT_TOKENS or request.api.has_server_side_history(request.parsed):
        return None
    for fraction in _WINDOW_FRACTIONS:
        window_tokens = int(fraction * input_tokens)
        budget = compute_window_budget(window_tokens, request.output_limit, scale=1)
        if build_plan(request, budget, context.settings.compact.keep_tail_messages):
            message = (
                f"This model's maximum context length is {window_tokens} tokens, "
                f"but the input has {input_tokens} tokens."
            )
            return InjectedError(400, "context_length_exceeded", message)
    return None


def build_output_limit_error(context: FaultContext) -> InjectedError | None:
    output_limit = context.client_request.output_limit
    if output_limit is None or output_limit < _MIN_OUTPUT_LIMIT:
        return None
    field = context.upstream_request.limit_field
    message = f"{field} is too large: {output_limit}. This model gives at most {output_limit // 2} output tokens."
    return InjectedError(400, "invalid_value", message, parameter=field)


def build_image_size_error(context: FaultContext) -> InjectedError | None:
    size_bytes = max(list_image_sizes(context.client_request), default=0)
    if size_bytes < _MIN_IMAGE_CHARS:
        return None
    message = f"An image exceeds the maximum size: {size_bytes} bytes > {size_bytes // 2} bytes."
    return InjectedError(400, "image_too_large", message)


def build_parameter_error(context: FaultContext) -> InjectedError | None:
    for name in TUNING_PARAMETERS:
        if name == "stream_options":
            continue  # Without this parameter, the client would not receive its usage.
        is_set_by_client = context.client_request.parsed.get(name) is not None
        if is_set_by_client and name in context.upstream_request.parsed:
            message = f"Unsupported parameter: '{name}' is not supported with this model."
            return InjectedError(400, "unsupported_parameter", message, parameter=name)
    return None
