"""Select the anchor of a continuation, and detect overlaps that are ambiguous.

The anchor is the suffix of the partial text that the model is asked to repeat before it continues. In prose, new text
that matches a suffix is a repeat. In tables, lists and grids it can equally be the next row. The anchor therefore grows
until a match can only be a repeat, and an overlap that could also be new text is treated as ambiguous. If even the
entire text could be new text, there is no anchor, and the response is regenerated.
"""

import re
from collections import Counter

from proxy.core.text import count_common_prefix

_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese kana and Han characters.
WORD = re.compile(rf"[{_UNSPACED_SCRIPTS}]|[^\W{_UNSPACED_SCRIPTS}]+")
_SPACES = re.compile(r"[^\S\n\t]+")
_WORD_START = re.compile(r"(?<=\s)\S")

# The default anchor is the last `_ANCHOR_WORD_COUNT` words within the last `ANCHOR_CHARS` characters.
_ANCHOR_WORD_COUNT = 6
ANCHOR_CHARS = 80
# A model does not copy longer text reliably, and the copy is billed.
_MAX_ANCHOR_CHARS = 2560
_SEARCH_WINDOW_CHARS = 2 * _MAX_ANCHOR_CHARS
# A suffix with this many distinct words, or of this length, does not recur by coincidence.
_MIN_DISTINCT_WORDS = 5
_MIN_DISTINCTIVE_CHARS = 120
_ROW_START_CHARS = 24
# Two copies of a string are two rows or cells if this many equal characters, or the same symbol, precede both.
_MIN_SHARED_CONTEXT_CHARS = 4
# A capitalized word is followed by a lowercase word, or later in the line by two. A table row does not start like this.
_LOWERCASE_WORD = r"[^\W\dA-Z_]++"
_SENTENCE_START = re.compile(
    rf"[#*> ]*(?![a-z])[^\W\d_](?:[\w'\u2019]*[,!.]?|[^\n]* {_LOWERCASE_WORD}) {_LOWERCASE_WORD}"
)


def select_anchor(partial_text: str) -> str:
    """Return the last few words of `partial_text`, or a longer suffix if those do not identify a unique position."""
    anchor = get_last_words(partial_text)
    max_chars = ANCHOR_CHARS // 2
    while not is_unique_suffix(partial_text, anchor) and max_chars < _MAX_ANCHOR_CHARS:
        max_chars *= 2
        suffix = _get_word_aligned_suffix(partial_text, max_chars)
        anchor = max(anchor, suffix, key=len)
    return anchor


def needs_regeneration(partial_text: str) -> bool:
    """Return whether all of `partial_text` could be followed by a copy of itself, as the first cells of a table can.

    A continuation that starts with such a text may be repeating it or adding to it.
    """
    content = partial_text.strip()
    if is_periodic(content):
        return True
    if len(content) >= _MAX_ANCHOR_CHARS or _SENTENCE_START.match(content[:_MIN_DISTINCTIVE_CHARS]):
        return False
    if not _has_distinct_words(content):
        return True
    return len(content) < _MIN_DISTINCTIVE_CHARS and (_has_cell_separator(content) or partial_text.endswith("\n"))


def get_last_words(partial_text: str) -> str:
    """Return the default anchor of `partial_text`."""
    tail = partial_text[-ANCHOR_CHARS:]
    word_starts = [word.start() for word in WORD.finditer(tail)]
    if tail != partial_text and 0 in word_starts:
        word_starts.remove(0)  # The slice may have split this word.
    if not word_starts:
        return tail.strip()
    anchor_start = word_starts[-_ANCHOR_WORD_COUNT:][0]
    return tail[anchor_start:].strip()


def is_unique_suffix(partial_text: str, suffix: str) -> bool:
    """Return whether `suffix` occurs only once near the end of `partial_text` and cannot also be the next text."""
    if suffix == partial_text.strip():
        return True
    # With few distinct cell values, the same short sequence can recur by coincidence.
    if not _has_distinct_words(suffix) and len(suffix) < _MIN_DISTINCTIVE_CHARS:
        return False
    window = partial_text[-_SEARCH_WINDOW_CHARS:].rstrip()
    if window.find(suffix) != len(window) - len(suffix):
        return False
    return not can_follow_itself(partial_text, len(suffix))


def count_rare_words(partial_text: str, suffix: str) -> int:
    """Return how many words of `suffix` occur only once near the end of `partial_text`, as list numbers do."""
    word_counts = Counter(WORD.findall(partial_text[-_SEARCH_WINDOW_CHARS:]))
    return sum(word_counts[word] == 1 for word in WORD.findall(suffix))


def can_follow_itself(partial_text: str, suffix_chars: int) -> bool:
    """Return whether a suffix of `partial_text` could plausibly occur again as the next text.

    The suffix is the last `suffix_chars` characters before any trailing whitespace.
    """
    suffix_start = len(partial_text.rstrip()) - suffix_chars
    suffix = partial_text[suffix_start:]
    if is_periodic(suffix) or _ends_with_own_start(suffix):
        return True
    # Compare the text that precedes each copy. Indentation is ignored, because a model may omit it.
    context_start = max(suffix_start - ANCHOR_CHARS, 0)
    first_context = _SPACES.sub("", partial_text[context_start:suffix_start])
    if not first_context or first_context.endswith("\n"):
        return True  # Any line can be repeated, and a model omits the line break at the start of its response.
    second_context = _SPACES.sub("", partial_text[-ANCHOR_CHARS:])
    shared_chars = count_common_prefix(first_context[::-1], second_context[::-1])
    if shared_chars >= _MIN_SHARED_CONTEXT_CHARS:
        return True
    return shared_chars > 0 and not first_context[-1].isalnum()


def is_periodic(text: str) -> bool:
    """Return whether `text`, ignoring whitespace, is two or more copies of a string, and perhaps a partial copy."""
    compact_text = "".join(text.split())
    # If the text is periodic, its first half next occurs after exactly one period.
    first_half = compact_text[: (len(compact_text) + 1) // 2]
    period = compact_text.find(first_half, 1)
    return period > 0 and compact_text.startswith(compact_text[period:])


def _has_distinct_words(text: str) -> bool:
    return len(set(WORD.findall(text))) >= _MIN_DISTINCT_WORDS


def _ends_with_own_start(text: str) -> bool:
    """Return whether `text` ends with its own first words or row, so that a repeat of those resembles all of `text`."""
    content = text.rstrip()
    last_words = WORD.finditer(content, max(len(content) - ANCHOR_CHARS, 1))
    starts = [word.start() for word in last_words]
    if (next_row_start := text.find(text[:_ROW_START_CHARS], 1)) > 0:
        starts.append(next_row_start)
    return any(text.startswith(text[start:]) for start in starts)


def _has_cell_separator(text: str) -> bool:
    return any(separator in text for separator in "\t,;|")


def _get_word_aligned_suffix(partial_text: str, max_chars: int) -> str:
    """Return at most the last `max_chars` characters of `partial_text`, starting at a word boundary if there is one."""
    if max_chars >= len(partial_text):
        return partial_text.strip()
    tail = partial_text[-max_chars:]
    if word_start := _WORD_START.search(tail):
        tail = tail[word_start.start() :]
    return tail.strip()
