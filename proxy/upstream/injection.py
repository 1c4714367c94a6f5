"""The interface through which an injected fault replaces an attempt's request. `proxy.faults` implements it."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from proxy.protocol.request import RequestBody
from proxy.protocol.response import ParsedResponse
from proxy.routing.targets import Target
from proxy.upstream.http.client import UpstreamResponse

# The last sentence of each injected error's message.
INJECTED_NOTE = "(Injected by recovery-proxy fault injection.)"

# Sends a body to the attempt's real target.
type SendRequest = Callable[[RequestBody], Awaitable[UpstreamResponse]]


class Fault(Protocol):
    """A fault that was selected for one attempt."""

    async def send(self, client_body: RequestBody, body: RequestBody, send_request: SendRequest, /) -> UpstreamResponse:
        """Return the faulty response. `client_body` is in the client's API, and `body` is in the target's API."""

    def get_injected_kind(self, response: ParsedResponse, /) -> str | None:
        """Return the kind of fault, or None if it had no effect, for example because `response` ended first."""


class FaultInjector(Protocol):
    """Selects the faults for one client request."""

    def sample_fault(self, target: Target, *, is_auxiliary: bool) -> Fault | None:
        """Return the fault for the next attempt on `target`, or None to send that attempt normally."""
