"""Faults that produce a truncated or empty response with status 200."""

from proxy.core import jsonio
from proxy.core.errors import UnexpectedShapeError
from proxy.faults.context import FaultContext
from proxy.faults.synthetic_response import (
    EVENT_STREAM_CONTENT_TYPE,
    JSON_CONTENT_TYPE,
    build_synthetic_response,
    generate_response_identity,
)
from proxy.protocol.canonical.identifiers import ToolNameMap
from proxy.protocol.response import FinishReason
from proxy.protocol.usage import Usage
from proxy.upstream.http.client import UpstreamResponse

# The Responses API accepts no lower output limit.
_MIN_TRUNCATION_TOKENS = 16
# A request with tools gets a random limit up to this value, because some models generate dozens of tokens before the
# arguments of a tool call begin.
_MAX_TRUNCATION_TOKENS = 64
_VALIDATION_STATUSES = (400, 422)
_NO_TOOLS = ToolNameMap({}, 0)


async def truncate_response(context: FaultContext) -> UpstreamResponse:
    """Send the request with a low output limit, so that the truncation, finish reason and usage are all real."""
    if not _is_invalid_response_recoverable(context):
        return await context.send_unmodified()
    output_limit = _MIN_TRUNCATION_TOKENS
    if context.upstream_request.metadata.tools:
        output_limit += int(context.random_fraction * (_MAX_TRUNCATION_TOKENS - _MIN_TRUNCATION_TOKENS))
    try:
        limited_request = context.upstream_request.replace_output_limit(output_limit)
    except UnexpectedShapeError:
        return await context.send_unmodified()
    response = await context.send_request(limited_request)
    # llama.cpp reports a truncated Responses API response as completed, so the truncation would go undetected.
    is_llama_cpp = response.headers_by_name.get(b"server") == b"llama.cpp"
    hides_truncation = is_llama_cpp and limited_request.api.name == "responses"
    # The lowered limit may be the cause of a validation error.
    if hides_truncation or response.status in _VALIDATION_STATUSES:
        response.close()
        return await context.send_unmodified()
    context.was_injected = True
    return response


async def return_empty_response(context: FaultContext) -> UpstreamResponse:
    """Return a complete response with no output, without contacting the upstream."""
    # Without tools, an empty response counts as the model's answer and is not retried.
    if not _is_invalid_response_recoverable(context) or not context.client_request.metadata.tools:
        return await context.send_unmodified()
    context.was_injected = True
    request = context.upstream_request
    is_streaming = bool(request.metadata.stream)
    identity = generate_response_identity(request)
    encoder = request.api.create_response_encoder(identity, _NO_TOOLS, is_streaming=is_streaming, includes_usage=False)
    encoder.end_response(FinishReason.COMPLETE, Usage())
    if is_streaming:
        return build_synthetic_response(200, [EVENT_STREAM_CONTENT_TYPE], b"".join(encoder.frames))
    return build_synthetic_response(200, [JSON_CONTENT_TYPE], jsonio.dumps(encoder.build_body()))


def _is_invalid_response_recoverable(context: FaultContext) -> bool:
    """Return whether the proxy would recover from a truncated or empty response to this request.

    It does not if the request has side effects, or if its output limit is so low that short output is intentional.
    """
    if context.has_side_effects:
        return False
    output_limit = context.client_request.output_limit
    min_output_limit = max(context.settings.output.deliberate_below, _MAX_TRUNCATION_TOKENS)
    return output_limit is None or output_limit >= min_output_limit
