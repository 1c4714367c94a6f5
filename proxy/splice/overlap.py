"""Join a continuation to the partial text before it, only at a position that is verified.

The model is asked to begin its continuation with the anchor (see `anchor`). Text that does not repeat the anchor may be
an introduction, a rewording or a reply to that request, and it may lack its leading space, so it is never used.
`OverlapFilter` works in three steps:

1. Buffer the continuation for as long as it may be a preamble, or a copy of a part of the partial text.
2. Find the overlap between the buffer and the end of the partial text. It must be impossible as new text.
3. Check the first characters after the overlap, and then pass all text through.

If a step fails, the entire continuation is discarded.

With prefill, the upstream continues a trailing assistant message. It either repeats nothing or echoes all of the text.
A regenerated response answers the original request again, and must start with all of the text.
"""

from enum import StrEnum
from functools import cached_property

from proxy.core.text import count_common_prefix
from proxy.splice.anchor import needs_regeneration, select_anchor
from proxy.splice.matching import (
    MAX_PREAMBLE_CHARS,
    MIN_RELIABLE_OVERLAP_CHARS,
    find_overlap_length,
    find_short_overlap_length,
    is_digression,
    is_lookahead_complete,
    is_overlap_ambiguous,
    is_restart,
    list_preamble_lengths,
)
from proxy.splice.text_state import is_inside_sentence


class OverlapResult(StrEnum):
    """How a continuation relates to the partial text. Only verified text is used. The values appear in traces."""

    VERIFIED = "verified"  # An overlap or the upstream's prefill support confirms the position.
    UNVERIFIED = "unverified"  # The continuation has no overlap, or does not continue directly after it.
    RESTARTED = "restarted"  # The continuation paraphrases or repeats earlier text.
    AMBIGUOUS = "ambiguous"  # Its first words may be a repeat or new text.


class OverlapFilter:
    """Removes repeated text from one continuation. It buffers text only until `result` is known."""

    def __init__(self, partial_text: str, *, is_prefilled: bool, is_regenerated: bool = False) -> None:
        self.result: OverlapResult | None = None
        self.is_prefilled = is_prefilled
        self.is_regenerated = is_regenerated
        self._partial_text = partial_text
        self._content = partial_text.strip()
        # Trailing whitespace is in neither the anchor nor a prefill, so the model must generate it again.
        self._trailing_whitespace = partial_text[len(partial_text.rstrip()) :]
        self._fragments: list[str] = []
        self._is_buffer_blank = True
        # While the buffer copies a part of the partial text, the index in that text of the next expected character.
        self._copy_index: int | None = None
        self._overlap_end: int | None = None  # The index in the buffer after the overlap, once it is known.
        self._needs_lookahead = False
        self.is_prefix_blank = not self._content
        if self.is_prefix_blank:  # Only whitespace can be repeated.
            self.result = OverlapResult.VERIFIED

    @property
    def is_discarding(self) -> bool:
        """Whether no text of the continuation is used."""
        return self.result not in (None, OverlapResult.VERIFIED)

    def feed(self, fragment: str) -> str:
        """Add the next `fragment` of the continuation, and return the text that is known to be new."""
        if self.result is OverlapResult.VERIFIED:
            return self._skip_repeated_whitespace(fragment)
        if self.result:
            return ""
        self._fragments.append(fragment)
        self._is_buffer_blank = self._is_buffer_blank and not fragment.strip()
        if self._is_buffer_blank or self._extend_copy(fragment):
            return ""
        return self._resolve_buffer(is_final=False)

    def flush(self, *, is_truncated: bool = False) -> str:
        """Return the remaining new text at the end of the continuation."""
        if self.result:
            return ""
        may_be_repeating = self._is_buffer_blank or self._copy_index is not None
        if is_truncated and may_be_repeating:
            return ""  # The continuation may have been truncated while it was still repeating.
        return self._resolve_buffer(is_final=True)

    def flush_block(self) -> str:
        """Resolve the buffer at the end of a content block, if it has reached the end of the partial text."""
        if self.result:
            return ""
        if self._overlap_end is None and self._copy_index != len(self._partial_text):
            return ""
        return self._resolve_buffer(is_final=True)

    @cached_property
    def _anchor(self) -> str:
        return select_anchor(self._partial_text)

    def _extend_copy(self, fragment: str) -> bool:
        """Return whether `fragment` continues the copy of the partial text, which takes no search."""
        if self._copy_index is not None and self._partial_text.startswith(fragment, self._copy_index):
            self._copy_index += len(fragment)
            return True
        self._copy_index = None
        return False

    def _resolve_buffer(self, *, is_final: bool) -> str:
        """Set `result` if the buffer determines it, and return the new text. `is_final` means that no text follows."""
        buffer = "".join(self._fragments)
        self._fragments = [buffer]
        if self._overlap_end is None:
            if self.is_prefilled or self.is_regenerated:
                self._locate_echo(buffer, is_final=is_final)
            else:
                self._locate_overlap(buffer, is_final=is_final)
        if self._overlap_end is None:
            return ""
        return self._resolve_remainder(buffer[self._overlap_end :], is_final=is_final)

    def _locate_echo(self, buffer: str, *, is_final: bool) -> None:
        """Find the end of the entire partial text in `buffer`. A prefilled continuation may omit that text."""
        candidate = buffer.lstrip()
        content_start = len(self._partial_text) - len(self._partial_text.lstrip())
        if not is_final and self._partial_text.startswith(candidate, content_start):
            self._copy_index = content_start + len(candidate)
        elif candidate.startswith(self._content):
            self._record_overlap(len(buffer) - len(candidate), len(self._content))
        elif self.is_regenerated:
            self.result = OverlapResult.RESTARTED
        elif count_common_prefix(candidate, self._content) < MIN_RELIABLE_OVERLAP_CHARS:
            self._overlap_end = 0
        elif is_final or len(candidate) >= MAX_PREAMBLE_CHARS:
            if is_restart(self._partial_text, candidate):  # The upstream ignored the prefill.
                self.result = OverlapResult.RESTARTED
            else:
                self._overlap_end = 0

    def _locate_overlap(self, buffer: str, *, is_final: bool) -> None:
        """Find the overlap in `buffer`, or discard the continuation once it can no longer have one."""
        text = buffer.lstrip()
        for preamble_chars in list_preamble_lengths(self._partial_text, text):
            candidate = text[preamble_chars:]
            if not is_final and (copy_start := self._partial_text.find(candidate)) >= 0:
                self._copy_index = copy_start + len(candidate)
                return
            if overlap_chars := self._find_anchor_overlap_length(candidate):
                self._record_overlap(len(buffer) - len(candidate), overlap_chars)
                return
        short_overlap_chars = find_short_overlap_length(self._content, text)
        if short_overlap_chars >= MIN_RELIABLE_OVERLAP_CHARS:
            self._record_overlap(len(buffer) - len(text), short_overlap_chars)
        elif is_final or len(text) >= MAX_PREAMBLE_CHARS:
            if is_restart(self._partial_text, text):
                self.result = OverlapResult.RESTARTED
            else:
                self.result = OverlapResult.AMBIGUOUS if short_overlap_chars else OverlapResult.UNVERIFIED

    def _find_anchor_overlap_length(self, candidate: str) -> int:
        """Return the length of an overlap that includes the anchor. Inside a sentence, a model may capitalize it."""
        overlap_chars = find_overlap_length(self._content, self._anchor, candidate)
        lowercase_candidate = candidate[:1].lower() + candidate[1:]
        if overlap_chars or len(lowercase_candidate) != len(candidate):
            return overlap_chars
        if lowercase_candidate.startswith(self._anchor) and is_inside_sentence(self._partial_text.rstrip(" ")):
            return len(self._anchor)
        return 0

    def _record_overlap(self, start: int, overlap_chars: int) -> None:
        """Accept the `overlap_chars` characters at index `start` of the buffer as a repeat, unless that is unclear."""
        if not self.is_regenerated:
            is_whole_text = overlap_chars == len(self._content)
            is_ambiguous = is_whole_text and needs_regeneration(self._partial_text)
            if not self.is_prefilled:
                is_ambiguous = is_ambiguous or is_overlap_ambiguous(self._partial_text, self._anchor, overlap_chars)
                self._needs_lookahead = not is_whole_text or self._anchor == self._content
            if is_ambiguous:
                self.result = OverlapResult.AMBIGUOUS
                return
        self._overlap_end = start + overlap_chars

    def _resolve_remainder(self, remainder: str, *, is_final: bool) -> str:
        """Return the new text in `remainder`, which follows the overlap, if it continues the partial text."""
        whitespace = self._trailing_whitespace
        if not remainder.startswith(whitespace) and not whitespace.startswith(remainder):
            self.result = OverlapResult.UNVERIFIED  # "theory" does not continue "the ".
            return ""
        new_text = remainder[len(whitespace) :]
        can_decide = is_lookahead_complete(self._anchor, new_text) if self._needs_lookahead else bool(new_text)
        if not can_decide and not is_final:
            return ""
        if self._needs_lookahead and is_digression(self._partial_text, self._anchor, new_text):
            self.result = OverlapResult.UNVERIFIED
            return ""
        self.result = OverlapResult.VERIFIED
        self._trailing_whitespace = whitespace[len(remainder) :]
        return new_text

    def _skip_repeated_whitespace(self, text: str) -> str:
        """Return `text` without the leading whitespace that the partial text already ends with."""
        if not self._trailing_whitespace:
            return text
        repeated_chars = count_common_prefix(self._trailing_whitespace, text)
        if repeated_chars == len(text):  # The next fragment may repeat the rest.
            self._trailing_whitespace = self._trailing_whitespace[repeated_chars:]
        else:
            self._trailing_whitespace = ""
        return text[repeated_chars:]
