"""Classify the position at which a text ends: inside a code block, inside a sentence, or at a possible ending."""

import re

_FENCE = re.compile(r"^[ \t]*(?P<marker>`{3,}+|~{3,}+)(?P<info>[^`\n]*+)$", re.MULTILINE)
_TAIL_CHARS = 80
# Closing quotation marks, brackets and emphasis may follow a terminator. A period after a lone number or letter may
# belong to a list marker, a decimal number or an abbreviation.
_SENTENCE_END = re.compile(r"""(?:[!?。\uff01\uff1f؟।]|(?<!\.)\.)["'”\u2019」』)\]*_]*\Z""")
_NON_TERMINAL_PERIOD = re.compile(r"(?<![^\W_])(?:\d+|[^\W\d_])\.\Z")
_PLAIN_WORDS = re.compile(r"(?:[^\W\d_]+,? ){3}[^\W\d_]+,?\Z")
_MARKDOWN_LINE = re.compile(r"\s*(?:[-*+#>|]|\d+[.)])")


def is_inside_code_block(text: str) -> bool:
    """Return whether `text` ends after the opening fence of a Markdown code block and before its closing fence."""
    opening_marker = ""
    for fence in _FENCE.finditer(text):
        if not opening_marker:
            opening_marker = fence["marker"]
        elif fence["marker"].startswith(opening_marker) and not fence["info"].strip():
            opening_marker = ""
    return bool(opening_marker)


def is_finished(text: str) -> bool:
    """Return whether `text` ends with a complete sentence or a closed code block, so that a response may end there."""
    if is_inside_code_block(text):
        return False
    tail = text.rstrip()[-_TAIL_CHARS:]
    if _FENCE.fullmatch(tail.rpartition("\n")[2]):
        return True
    return _SENTENCE_END.search(tail) is not None and not _NON_TERMINAL_PERIOD.search(tail)


def is_inside_sentence(text: str) -> bool:
    """Return whether `text` ends with plain words of a paragraph, and not in a heading, a list item or code."""
    last_line = text.rpartition("\n")[2]
    if not _PLAIN_WORDS.search(last_line[-_TAIL_CHARS:]) or _MARKDOWN_LINE.match(last_line):
        return False
    return not is_inside_code_block(text)
