"""Build the responses that the proxy gives in place of a target that cannot serve a request."""

import structlog

from proxy.classify import Failure, FailureSource
from proxy.core import jsonio
from proxy.core.enums import FailureCategory, StopReason
from proxy.core.offload import run_cpu_bound
from proxy.protocol.request import RequestBody
from proxy.protocol.tokens import TokenEstimator
from proxy.results import HttpResponse
from proxy.routing.targets import Target
from proxy.translation import select_target_api
from proxy.upstream.request import ClientRequest

UNTRANSLATABLE_FAILURE = Failure(
    FailureCategory.INVALID_REQUEST, code=StopReason.NOT_TRANSLATABLE.value, source=FailureSource.PROXY
)

# Estimating a body's tokens takes about this many times as long as parsing it.
_ESTIMATE_COST_FACTOR = 2

log = structlog.get_logger()


def build_untranslatable_response(body: RequestBody, target: Target, reason: str) -> HttpResponse:
    """Log a skipped target, and return the 400 that the client receives unless another target serves it."""
    target_api = select_target_api(body, target.upstream.apis)
    api_name = (target_api or body.api).name
    log.warning("not_translatable", upstream=target.upstream.host, api=api_name, reason=reason)
    operation = f"translated to the {api_name} API" if target_api else "sent to the fallback"
    error = {
        "message": f"recovery-proxy: this request cannot be {operation}: {reason}.",
        "type": "invalid_request_error",
        "code": UNTRANSLATABLE_FAILURE.code,
    }
    return _build_json_response(400, body.api.encode_error(error))


def needs_local_token_count(request: ClientRequest, target: Target) -> bool:
    """Return whether `request` asks for a token count that `target` has no endpoint for."""
    client_api = request.body.api
    if request.path.api_path != client_api.token_count_path:
        return False
    target_apis = target.upstream.apis
    return bool(target_apis) and client_api not in target_apis


async def build_token_count_response(body: RequestBody) -> HttpResponse:
    """Return the response to a token count request, with the proxy's own estimate."""

    def estimate_tokens() -> int:
        return TokenEstimator(body.api).estimate_request_or_bytes(body)

    token_count = await run_cpu_bound(body.size_bytes * _ESTIMATE_COST_FACTOR, estimate_tokens)
    return _build_json_response(200, body.api.encode_token_count(token_count))


def _build_json_response(status: int, body: jsonio.Json) -> HttpResponse:
    return HttpResponse(status, [(b"content-type", b"application/json")], jsonio.dumps(body), is_decoded=True)
