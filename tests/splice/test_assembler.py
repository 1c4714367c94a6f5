"""Tests for how an assembler evaluates a continuation that has ended."""

import copy

import pytest

from proxy.core.enums import FailureCategory
from proxy.splice import OverlapFilter, OverlapResult
from tests.splice.assemblers import add_response, create_assembler, evaluate_continuation

PARTIAL_TEXT = "Paris is the capital of France and lies on the Seine, which"


def test_rejected_continuation_counts_as_interrupted_and_is_not_modified():
    assembler = create_assembler()
    add_response(assembler, PARTIAL_TEXT, None, is_truncated=True)
    assert assembler.evaluate_segment() is None
    assert assembler.get_progress().is_truncated
    assembler.commit_partial_text()

    restart = "Paris is the capital of France and its largest city."
    response = add_response(assembler, restart, OverlapFilter(PARTIAL_TEXT, is_prefilled=False), is_truncated=True)
    original_response = copy.deepcopy(response)
    failure = assembler.evaluate_segment()

    assert failure.category is FailureCategory.INVALID_RESPONSE
    assert assembler.overlap_result is OverlapResult.RESTARTED
    assert not assembler.get_progress().is_truncated
    assert response == original_response


@pytest.mark.parametrize("is_prefilled", [False, True])
@pytest.mark.parametrize(
    "ending",
    ["", " (as you know)", " is `long`", " has these parts:\n", ":\n1.", " is...", ":\n```py\nprint(a.b)\n# Done."],
)
def test_overlap_without_new_text_does_not_end_unfinished_text(ending, is_prefilled):
    text = PARTIAL_TEXT + ending
    failure, _ = evaluate_continuation(text, text, is_prefilled=is_prefilled)
    assert "did not continue" in failure.description


@pytest.mark.parametrize("ending", [" is long.", ' is "long!"\n', " 很长。", ":\n```py\nprint(1)\n```"])
def test_overlap_without_new_text_ends_finished_text(ending):
    text = PARTIAL_TEXT + ending
    failure, joined_text = evaluate_continuation(text, text)
    assert failure is None
    assert joined_text == text


def test_empty_continuation_does_not_end_finished_text():
    failure, _ = evaluate_continuation(f"{PARTIAL_TEXT} is long.", "")
    assert "no verified overlap" in failure.description


def test_regenerated_response_may_end_without_punctuation():
    failure, joined_text = evaluate_continuation("42", "42", is_regenerated=True)
    assert failure is None
    assert joined_text == "42"
