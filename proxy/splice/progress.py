"""`OutputProgress` is the snapshot of an assembler that the recovery policy reads."""

from typing import NamedTuple

from proxy.protocol.response import TokenCounts
from proxy.splice.validation import OutputDefect


class OutputProgress(NamedTuple):
    """The state of the client response after the latest upstream response."""

    text: str = ""  # All text so far, including that of the latest response.
    reasoning: str = ""  # The latest response's reasoning, if the provider requires it in a continuation.
    is_committed: bool = False  # The client has received output, so the response cannot restart.
    is_spliceable: bool = True  # A continuation can be appended to what the client has received.
    has_output: bool = False  # The latest response produced text, reasoning or a tool call.
    is_stalled: bool = False  # The latest response was a continuation that added no new text.
    has_pending_tool_call: bool = False  # A tool call was started and has not been delivered.
    is_truncated: bool = False  # A limit or a content filter ended the latest response.
    is_window_full: bool = False  # The context window ended the latest response.
    tokens: TokenCounts = TokenCounts()  # The usage that the latest response reported.
    defect: OutputDefect | None = None  # Why the latest response is unusable although it finished normally.
    has_retained_defective_response: bool = False  # The retained response has a defect.
    has_retained_buffered_response: bool = False  # The retained response is not a stream, so no later one may be.

    @property
    def is_deliverable(self) -> bool:
        """Whether the latest response reached its end, so that it can be sent if no later response is better."""
        return self.is_truncated or self.defect is not None

    @property
    def is_stream_interrupted(self) -> bool:
        """Whether the latest response failed after it had added to the output that the client received."""
        return self.is_committed and self.has_output and not self.is_deliverable
