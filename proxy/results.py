"""The values that describe how an upstream attempt ended."""

from typing import NamedTuple

from msgspec import Struct

from proxy.classify import Failure
from proxy.core.trace import AttemptRecord
from proxy.routing.targets import Target
from proxy.splice import OutputProgress

type Headers = list[tuple[bytes, bytes]]


class HttpResponse(NamedTuple):
    """An HTTP response whose entire body is in memory."""

    status: int
    headers: Headers
    body: bytes
    is_decoded: bool = False  # The body was decoded or edited, so headers such as Content-Length no longer apply.


class AttemptResult(Struct, frozen=True):
    """The outcome of one attempt, or the reason why the proxy did not send it."""

    target: Target
    failure: Failure | None  # None if the client's response is complete.
    record: AttemptRecord | None = None  # None if no attempt was made.
    progress: OutputProgress = OutputProgress()  # The client's response so far, including this attempt's output.
    error_response: HttpResponse | None = None  # The provider's HTTP error response.
    error_event: object = None  # The provider's error, if it arrived inside a 200 response.
    was_consumed: bool = False  # The responder has read this attempt's output.
    is_replayable: bool = True  # Sending the request again cannot repeat a side effect at the provider.

    @property
    def is_injected(self) -> bool:
        """Whether fault injection caused the failure."""
        return self.record is not None and self.record.injected is not None
