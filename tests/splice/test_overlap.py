"""Tests for joining a continuation to partial text with `OverlapFilter`. See also `test_model_behaviors`."""

import random

import pytest

from proxy.splice import OverlapFilter, OverlapResult
from proxy.splice.anchor import needs_regeneration, select_anchor
from tests.support.random_text import generate_prose

PROSE = "It was a dark night and the cold wind"
CODE = "Run this:\n```py\ntotal = add(first, second, third, fourth, fifth"

parametrize_fragments = pytest.mark.parametrize(
    "split_text", [list, lambda text: [text]], ids=["single characters", "one fragment"]
)


def join_continuation(partial_text, fragments, *, is_prefilled=False, is_regenerated=False):
    """Return `partial_text` followed by the filtered `fragments`, and the filter's result."""
    overlap_filter = OverlapFilter(partial_text, is_prefilled=is_prefilled, is_regenerated=is_regenerated)
    new_text = "".join(map(overlap_filter.feed, fragments)) + overlap_filter.flush()
    return partial_text + new_text, overlap_filter.result


@pytest.mark.parametrize(
    ("partial_text", "continuation", "expected_new_text"),
    [
        pytest.param(PROSE, "dark night and the cold wind blew.", " blew.", id="anchor"),
        pytest.param(PROSE, "Dark night and the cold wind blew.", " blew.", id="capitalized anchor"),
        pytest.param(PROSE, "dark night and the cold window shook.", "ow shook.", id="inside a word"),
        pytest.param(PROSE, "the cold wind blew.", " blew.", id="three rare words"),
        pytest.param(PROSE, "was a dark night and the cold wind blew.", " blew.", id="more than the anchor"),
        pytest.param(PROSE, "... dark night and the cold wind blew.", " blew.", id="ellipsis"),
        pytest.param(PROSE, "Sure! Here it is: dark night and the cold wind blew.", " blew.", id="introduction"),
        pytest.param(PROSE, f"Sorry.\n\n{PROSE} blew.", " blew.", id="introduction and restart"),
        pytest.param(CODE, "Sure:\n\n```py\nadd(first, second, third, fourth, fifth)", ")", id="reopened fence"),
        pytest.param("Use this if x:\n    ", "Use this if x:\n        y()", "    y()", id="indentation"),
        pytest.param("我们今天去公园", "们今天去公园散步。", "散步。", id="no spaces"),
    ],
)
@parametrize_fragments
def test_overlap_is_verified_and_removed(partial_text, continuation, expected_new_text, split_text):
    joined_text, result = join_continuation(partial_text, split_text(continuation))
    assert joined_text == partial_text + expected_new_text
    assert result is OverlapResult.VERIFIED


@pytest.mark.parametrize(
    ("partial_text", "continuation", "expected_result"),
    [
        pytest.param(PROSE, " blew.", "unverified", id="no overlap"),
        pytest.param(PROSE, "Sure, continuing:\n\nblew.", "unverified", id="preamble alone"),
        pytest.param(f"{PROSE} ", "dark night and the cold window shook.", "unverified", id="missing whitespace"),
        pytest.param(PROSE, "dark night and the cold wind... blew.", "unverified", id="ellipsis after the anchor"),
        pytest.param(PROSE, "dark night and the cold wind\n\nIt blew.", "unverified", id="anchor as a paragraph"),
        pytest.param(PROSE, f"dark night and the cold wind {PROSE} blew.", "unverified", id="restart after the anchor"),
        pytest.param(CODE, ")\nadd(first, second, third, fourth, fifth)", "restarted", id="anchor in later text"),
        pytest.param(
            f"{PROSE}.", "I repeat: dark night and the cold wind. End.", "restarted", id="anchor in the next sentence"
        ),
        pytest.param("Here i", "Sorry. Here is the rest:\nt is.", "unverified", id="text inside the preamble"),
        pytest.param(PROSE, "wind blew.", "ambiguous", id="one word"),
        pytest.param("Call the function named `", "`main` first.", "ambiguous", id="one backtick"),
        pytest.param("Here is the code:\n\n``", "```py\nx = 1", "ambiguous", id="two backticks"),
        pytest.param("id,a,b\ntrue,", "true,false\n", "ambiguous", id="repeated cell"),
        pytest.param("true,", "true,false\n", "ambiguous", id="repeated first cell"),
    ],
)
@parametrize_fragments
def test_continuation_without_verified_overlap_is_discarded(partial_text, continuation, expected_result, split_text):
    joined_text, result = join_continuation(partial_text, split_text(continuation))
    assert joined_text == partial_text
    assert result == expected_result


@pytest.mark.parametrize("partial_text", ["`", "0,", "| true | ", "a,b,c,d,e,f", "Row one\nRow one\nRow"])
def test_text_that_can_follow_itself_needs_regeneration(partial_text):
    assert needs_regeneration(partial_text)


@pytest.mark.parametrize(
    "partial_text", ["On it.", "Sure, here", "The French Revolution, which began in", "Да, это так", PROSE, CODE]
)
def test_prose_needs_no_regeneration(partial_text):
    assert not needs_regeneration(partial_text)


def test_regenerated_response_with_other_text_is_discarded():
    joined_text, result = join_continuation("0,", ["1,0,0"], is_regenerated=True)
    assert joined_text == "0,"
    assert result is OverlapResult.RESTARTED


def test_prefilled_continuation_that_omits_trailing_whitespace_is_discarded():
    joined_text, result = join_continuation("We know the ", ["ory well."], is_prefilled=True)
    assert joined_text == "We know the "
    assert result is OverlapResult.UNVERIFIED


@pytest.mark.parametrize("is_restart", [False, True])
def test_matrix_is_completed_from_any_offset(is_restart):
    text = "Here is the matrix:\n\nm = [\n" + "    [0, 0, 0, 0, 0, 0, 0, 0],\n" * 8 + "]\nThat is all."
    for offset in range(len("Here is"), len(text)):
        partial_text = text[:offset]
        start = 0 if is_restart else len(partial_text.rstrip()) - len(select_anchor(partial_text))
        joined_text, result = join_continuation(partial_text, text[start:])
        assert joined_text == text
        assert result is OverlapResult.VERIFIED


def test_list_of_similar_lines_is_not_classified_as_restart():
    lines = [f"Item {number}: the value of this item is set to its default.\n" for number in range(40)]
    _, result = join_continuation("".join(lines[:20]), lines[20:])
    assert result is OverlapResult.UNVERIFIED


def test_paraphrased_restart_is_rejected():
    partial_text = "Paris is the capital of France and lies on the Seine. " + generate_prose(random.Random(0), 40)
    joined_text, result = join_continuation(partial_text, "Paris is the capital of France and its largest city. " * 5)
    assert joined_text == partial_text
    assert result is OverlapResult.RESTARTED


@pytest.mark.parametrize("separator", [" ", "\u2028 "])
def test_short_overlap_in_numbered_list_is_verified(separator):
    items = [f"item {number}{separator}" for number in range(200)]
    joined_text, result = join_continuation("".join(items[:100]), items[97:])
    assert joined_text == "".join(items)
    assert result == "verified"


@pytest.mark.parametrize(
    "word_count", [pytest.param(52, id="longer than the anchor"), pytest.param(53, id="shorter than the anchor")]
)
def test_overlap_with_two_unique_numbers_is_verified(word_count):
    text = " ".join(f"Test {number} took several seconds." for number in range(1, 21))
    words = text.split()
    partial_text = " ".join(words[:word_count])
    continuation = " ".join(words[word_count - 8 :])
    assert join_continuation(partial_text, [continuation]) == (text, OverlapResult.VERIFIED)
