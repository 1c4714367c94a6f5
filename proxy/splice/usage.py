"""Compute the token usage that a spliced response reports."""

from proxy.core.jsonio import Json
from proxy.protocol.api import ClientApi
from proxy.protocol.byte_estimate import BYTES_PER_TOKEN
from proxy.splice.segment import Segment


def merge_usage(api: ClientApi, segments: list[Segment]) -> Json | None:
    """Return one `usage` object for `segments`, or None if there is only one segment or none reported usage.

    The input count is that of the first segment that reported usage, because agents measure their history by it. The
    output count covers only the output that the client received.
    """
    reported_usages = [segment.response.usage for segment in segments if segment.response.usage]
    if len(segments) < 2 or not reported_usages:
        return None
    return api.replace_output_tokens(reported_usages[0], _count_delivered_tokens(api, segments))


def _count_delivered_tokens(api: ClientApi, segments: list[Segment]) -> int:
    finished = [segment for segment in segments if segment.finish_reason]
    interrupted = [segment for segment in segments if not segment.finish_reason]
    token_counts = [api.parse_token_counts(segment.response.usage).output for segment in finished]
    generated_chars = sum(segment.generated_chars for segment in finished)
    tokens_per_char = 1 / BYTES_PER_TOKEN
    if generated_chars:
        tokens_per_char = min(sum(token_counts) / generated_chars, 1)

    # An interrupted response reports no output count, so its text is counted at the ratio of the finished responses.
    delivered_tokens = sum(segment.accepted_chars * tokens_per_char for segment in interrupted)
    for segment, token_count in zip(finished, token_counts, strict=True):
        repeated_tokens = _count_billed_repeat_chars(segment) * tokens_per_char
        delivered_tokens += max(token_count - repeated_tokens, 0)
    return round(delivered_tokens)


def _count_billed_repeat_chars(segment: Segment) -> int:
    """Return the length of the repeated text that the segment's output count includes. An echoed prefill is input."""
    if segment.overlap_filter and segment.overlap_filter.is_prefilled:
        return 0
    return segment.generated_chars - segment.accepted_chars
