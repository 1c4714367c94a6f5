"""`FaultContext` is the input of every fault handler."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from proxy.config import Settings
from proxy.protocol.request import RequestBody
from proxy.upstream.http.client import UpstreamResponse
from proxy.upstream.injection import SendRequest


@dataclass(slots=True)
class FaultContext:
    """The attempt for which a fault was selected."""

    client_request: RequestBody  # The request in the client's API, which recovery strategies edit.
    upstream_request: RequestBody  # The request in the upstream's API, ready to send.
    send_request: SendRequest
    settings: Settings
    random_fraction: float  # A uniform random number in [0, 1), derived from the seed.
    was_injected: bool = False  # A handler sets this when it applies its fault.

    @property
    def has_side_effects(self) -> bool:
        """Whether the request has side effects. If so, corrupting its response could run a hosted tool twice."""
        return self.client_request.api.has_side_effects(self.client_request.metadata)

    async def send_unmodified(self) -> UpstreamResponse:
        """Send the request to the real upstream without a fault."""
        return await self.send_request(self.upstream_request)


type FaultHandler = Callable[[FaultContext], Awaitable[UpstreamResponse]]
