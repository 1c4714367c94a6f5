"""Compare, decode and buffer strings."""

import base64
from collections import deque
from collections.abc import Iterator

# A string in a list takes about this much memory besides its characters.
FRAGMENT_OVERHEAD_BYTES = 64
_MAX_RECENT_FRAGMENTS = 4096
_MAX_RECENT_CHARS = 1 << 18


class RecentFragments:
    """The end of a streamed text. It has at least the latest fragment, and a bounded amount of text before that."""

    def __init__(self) -> None:
        self._fragments: deque[str] = deque()
        self._char_count = 0

    def __iter__(self) -> Iterator[str]:
        return iter(self._fragments)

    def append(self, fragment: str) -> None:
        while self._char_count > _MAX_RECENT_CHARS or len(self._fragments) >= _MAX_RECENT_FRAGMENTS:
            self._char_count -= len(self._fragments.popleft())
        self._fragments.append(fragment)
        self._char_count += len(fragment)


def count_common_prefix(first: str, second: str) -> int:
    """Return the length of the longest common prefix of `first` and `second`."""
    for index, (first_character, second_character) in enumerate(zip(first, second, strict=False)):
        if first_character != second_character:
            return index
    return min(len(first), len(second))


def decode_base64(encoded: str) -> bytes:
    """Decode base64 in the standard or the URL-safe alphabet, with or without padding.

    Raises `ValueError` if `encoded` is not base64.
    """
    standard = encoded.replace("-", "+").replace("_", "/")
    return base64.b64decode(standard, padded=False)
