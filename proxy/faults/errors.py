"""Encode an injected error in the format of the upstream's API."""

from typing import NamedTuple

from proxy.core import jsonio
from proxy.core.jsonio import Json
from proxy.faults.context import FaultContext
from proxy.faults.synthetic_response import JSON_CONTENT_TYPE, build_synthetic_response
from proxy.protocol.request import RequestBody
from proxy.translation.errors import translate_error
from proxy.upstream.http.client import UpstreamResponse
from proxy.upstream.injection import INJECTED_NOTE


class InjectedError(NamedTuple):
    """An API-neutral description of a provider error."""

    status: int
    code: str
    message: str
    messages_api_status: int | None = None  # The status in the Messages API, if that differs.
    parameter: str | None = None  # The request parameter that the error names.
    retry_after_s: int | None = None

    def get_status(self, request: RequestBody) -> int:
        """Return the HTTP status of this error in the API of `request`."""
        if request.api.name == "messages" and self.messages_api_status:
            return self.messages_api_status
        return self.status

    def build_body(self, request: RequestBody) -> Json:
        """Return the response body of this error in the API of `request`."""
        error = {"message": f"{self.message} {INJECTED_NOTE}", "code": self.code}
        if self.parameter:
            error["param"] = self.parameter
        body = translate_error(request, self.get_status(request), {"error": error})
        assert body is not None
        return body

    async def reject_request(self, context: FaultContext) -> UpstreamResponse:
        """Return this error as the response, without contacting the upstream."""
        context.was_injected = True
        body = jsonio.dumps(self.build_body(context.upstream_request))
        headers = [JSON_CONTENT_TYPE, (b"content-length", b"%d" % len(body))]
        if self.retry_after_s:
            headers.append((b"retry-after", b"%d" % self.retry_after_s))
        return build_synthetic_response(self.get_status(context.upstream_request), headers, body)
