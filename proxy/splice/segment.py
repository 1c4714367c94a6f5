"""A `Segment` records what one upstream response contributes to the client response."""

from dataclasses import dataclass

from proxy.protocol.response import FinishReason, ParsedResponse, TokenCounts
from proxy.splice.overlap import OverlapFilter, OverlapResult
from proxy.splice.validation import OutputDefect

_NO_TOKENS = TokenCounts()


@dataclass(slots=True)
class Segment:
    """One upstream response and the assembler's findings about it. The assembler never modifies `response`."""

    response: ParsedResponse
    overlap_filter: OverlapFilter | None = None  # The filter, if the response continues earlier text.
    generated_chars: int = 0  # The length of the response's text.
    accepted_chars: int = 0  # The part of `generated_chars` that passed `overlap_filter`.
    defect: OutputDefect | None = None
    is_rejected: bool = False  # The response does not validly extend the earlier output.
    billed_tokens: TokenCounts = _NO_TOKENS  # Reported by the provider, or else estimated.

    @property
    def finish_reason(self) -> FinishReason | None:
        """The response's finish reason, or None if it was rejected: a rejected response counts as interrupted."""
        return None if self.is_rejected else self.response.finish_reason

    @property
    def is_complete(self) -> bool:
        return self.response.finish_reason is FinishReason.COMPLETE and not self.is_rejected

    @property
    def is_truncated(self) -> bool:
        return self.response.is_truncated and not self.is_rejected

    @property
    def has_call_after_text(self) -> bool:
        """Whether the response started a tool call after text that is known to be the client's text."""
        is_verified = self.overlap_filter is None or self.overlap_filter.result is OverlapResult.VERIFIED
        return self.response.has_tool_calls and is_verified and not self.is_rejected

    @property
    def has_defective_output(self) -> bool:
        """Whether the response finished with defective but non-empty output, which outranks any truncated output."""
        return self.defect not in (None, OutputDefect.EMPTY)
