"""End a translated response at a stop sequence, for a target whose API has no stop sequences."""

from collections.abc import Sequence


class StopSequenceFilter:
    """A filter passes text until the first of `sequences`, which may span several fragments."""

    def __init__(self, sequences: Sequence[str]) -> None:
        self.matched_sequence: str | None = None
        self._sequences = [sequence for sequence in sequences if sequence]
        self._max_pending_chars = max(map(len, self._sequences), default=1) - 1
        self._pending = ""

    def feed(self, fragment: str) -> str:
        """Return the text that is known to precede any stop sequence. The rest waits for the next fragment."""
        text = self._pending + fragment
        matches = [sequence for sequence in self._sequences if sequence in text]
        if matches:
            # A model stops at the sequence that it completes first.
            self.matched_sequence = min(matches, key=lambda sequence: text.index(sequence) + len(sequence))
            self._pending = ""
            return text.partition(self.matched_sequence)[0]
        pending_start = max(len(text) - self._max_pending_chars, 0)
        self._pending = text[pending_start:]
        return text[:pending_start]

    def flush(self) -> str:
        """Return the text that is still waiting, at the end of a block."""
        pending = self._pending
        self._pending = ""
        return pending
