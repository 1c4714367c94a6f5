"""Compare a continuation with the partial text that it continues. `overlap` applies these checks in order."""

import re

from proxy.splice.anchor import ANCHOR_CHARS, WORD, can_follow_itself, count_rare_words, is_unique_suffix
from proxy.splice.text_state import is_finished, is_inside_code_block, is_inside_sentence

# A match that is shorter than this can be a coincidence.
MIN_RELIABLE_OVERLAP_CHARS = 12
# A continuation is discarded once it has this many characters and no overlap has begun.
MAX_PREAMBLE_CHARS = 200
# This much of the text after the anchor is checked before any of it is used.
_LOOKAHEAD_CHARS = 64
# An overlap other than the anchor needs this many rare words, or only one if it includes a unique anchor.
_MIN_RARE_WORDS = 2

# An introduction is a few plain sentences, such as "Sorry about that. Here is the rest:".
_INTRODUCTION_END = re.compile(r"[:.!\uff1a。\uff01][*_)\]]{0,2}+\s++")
_PUNCTUATION = r"[\s,.!:;'\u2019—\uff0c、。\uff01\uff1a-]"
_INTRODUCTION_TEXT = re.compile(rf"[*_(\[]{{0,2}}+(?![a-z])[^\W\d_](?:[^\W\d_]|{_PUNCTUATION})*+")
_QUOTATION_MARKS = "\"'“\u2018`*"
_ELLIPSIS = re.compile(r"(?:\.\.\.(?!\.)|…)\s*")
_OPENING_FENCE = re.compile(r"```[\w+#-]*[^\S\n]*\n\s*")
_REPLY_TO_PROMPT = re.compile(
    r"(?:reply|message|response|answer) (?:was|got) cut off|Those words are:|Begin by repeating|last (?:\w+ )?words"
)

# A paraphrased restart is detected by comparing the first words of both texts.
_COMPARED_CHARS = 400
_COMPARED_NEW_WORDS = 12
_COMPARED_PARTIAL_WORDS = 16
_MIN_COMPARED_WORDS = 4
_MIN_RESTART_SIMILARITY = 0.6
_MIN_RESTART_CHARS = 2 * MIN_RELIABLE_OVERLAP_CHARS


def list_preamble_lengths(partial_text: str, continuation: str) -> list[int]:
    """Return the indexes of `continuation` at which an overlap may start. The first is always 0.

    A preamble is an introduction, a reopened code fence and an ellipsis, each of them optional. Any other text may be
    output of a model that repeated nothing, and skipping it would lose that output.
    """
    head = continuation[:MAX_PREAMBLE_CHARS]
    lengths = [0, *_list_introduction_lengths(partial_text, head)]
    if "```" in head and is_inside_code_block(partial_text):
        lengths += [fence.end() for length in lengths if (fence := _OPENING_FENCE.match(head, length))]
    lengths += [ellipsis.end() for length in lengths if (ellipsis := _ELLIPSIS.match(head, length))]
    return sorted(lengths)


def _list_introduction_lengths(partial_text: str, head: str) -> list[int]:
    introduction = _INTRODUCTION_TEXT.match(head)
    if introduction is None:
        return []
    endings = [ending for ending in _INTRODUCTION_END.finditer(head) if ending.start() < introduction.end()]
    is_short = len(partial_text) < _MIN_RESTART_CHARS
    if endings and (is_short or partial_text.endswith("\n") or is_finished(partial_text)):
        # The same line may contain the anchor by coincidence: as in "Sorry. Here is", or as a quotation in new text.
        endings = [ending for ending in endings if "\n" in ending[0]]
    return [ending.end() for ending in endings]


def find_overlap_length(content: str, anchor: str, candidate: str) -> int:
    """Return the length of the prefix of `candidate` that repeats a suffix of `content`, or 0 if there is none.

    `content` is the partial text without surrounding whitespace. The overlap includes all of `anchor`.
    """
    if candidate.startswith(content):
        return len(content)
    anchor_start = candidate.find(anchor)
    overlap = candidate[: anchor_start + len(anchor)]
    if anchor_start >= 0 and content.endswith(overlap):
        return len(overlap)
    return 0


def find_short_overlap_length(content: str, candidate: str) -> int:
    """Return the length of the longest prefix of `candidate`, up to `ANCHOR_CHARS`, that `content` ends with."""
    lengths = range(min(len(candidate), ANCHOR_CHARS), 0, -1)
    return next((length for length in lengths if content.endswith(candidate[:length])), 0)


def is_overlap_ambiguous(partial_text: str, anchor: str, overlap_chars: int) -> bool:
    """Return whether an overlap of `overlap_chars` characters could be new text, or match another position."""
    content = partial_text.strip()
    text_before_anchor = content[-overlap_chars : -len(anchor)]
    if text_before_anchor and not text_before_anchor.strip(_QUOTATION_MARKS):
        return True  # The model may have added these marks, and would then close them too.
    if overlap_chars == len(content):
        return anchor != content and content.startswith(anchor)
    if overlap_chars == len(anchor):
        return not is_unique_suffix(partial_text, anchor)
    # The model did not repeat exactly what it was asked to, so it may have repeated nothing.
    overlap = content[-overlap_chars:]
    starts_inside_word = WORD.fullmatch(content[-overlap_chars - 1 : -overlap_chars + 1]) is not None
    if "\n" in overlap or starts_inside_word:  # Lines often recur in groups.
        return True
    includes_unique_anchor = overlap_chars > len(anchor) and is_unique_suffix(partial_text, anchor)
    min_rare_words = 1 if includes_unique_anchor else _MIN_RARE_WORDS
    return count_rare_words(content, overlap) < min_rare_words or can_follow_itself(partial_text, overlap_chars)


def is_lookahead_complete(anchor: str, new_text: str) -> bool:
    """Return whether `is_digression` has the same result for every text that starts with `new_text`."""
    if len(new_text) >= len(anchor) + _LOOKAHEAD_CHARS:
        return True
    return len(new_text) >= _LOOKAHEAD_CHARS and not anchor.startswith(new_text.lstrip())


def is_digression(partial_text: str, anchor: str, new_text: str) -> bool:
    """Return whether a model quoted the anchor as a separate statement, so that `new_text` does not continue it."""
    head = new_text[:_LOOKAHEAD_CHARS]
    first_words = head.lstrip()
    if _REPLY_TO_PROMPT.search(head):
        return True
    if _ELLIPSIS.match(first_words) and not is_inside_code_block(partial_text):
        return True
    if head.startswith("\n\n") and first_words and is_inside_sentence(partial_text):
        return True
    if new_text.lstrip().startswith(anchor):
        return True
    opening = partial_text.lstrip()[:_MIN_RESTART_CHARS]
    return first_words.startswith(opening) and partial_text.count(opening) == 1


def is_restart(partial_text: str, new_text: str) -> bool:
    """Return whether `new_text` returns to an earlier position of `partial_text`, verbatim or paraphrased."""
    new_text = new_text.strip()
    is_long_copy = len(new_text) >= MAX_PREAMBLE_CHARS and new_text in partial_text
    if is_long_copy and partial_text.count(new_text[:ANCHOR_CHARS]) == 1:
        return True
    if len(new_text) >= _MIN_RESTART_CHARS and partial_text.lstrip().startswith(new_text):
        return True
    return _is_paraphrased_restart(partial_text, new_text)


def _is_paraphrased_restart(partial_text: str, new_text: str) -> bool:
    first_words = WORD.findall(partial_text[:_COMPARED_CHARS].lower())
    compared_count = min(_COMPARED_NEW_WORDS, len(first_words))
    new_words = set(WORD.findall(new_text[:_COMPARED_CHARS].lower())[:compared_count])
    if len(new_words) < _MIN_COMPARED_WORDS:
        return False
    start_match_count = len(new_words.intersection(first_words[:_COMPARED_PARTIAL_WORDS]))
    if start_match_count < _MIN_RESTART_SIMILARITY * len(new_words):
        return False
    if len(first_words) < 2 * _COMPARED_NEW_WORDS:
        return True  # The text is too short to have a start that differs from its end.
    # Every row of a list or table resembles the first, so the new text must match the start better than the end.
    last_words = WORD.findall(partial_text[-_COMPARED_CHARS:].lower())
    end_match_count = len(new_words.intersection(last_words[-_COMPARED_PARTIAL_WORDS:]))
    return start_match_count > end_match_count
