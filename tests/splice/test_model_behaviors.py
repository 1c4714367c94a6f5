"""A seeded property test: whatever a model does with a continuation request, the joined text is exact or rejected.

Set SPLICE_CASE_COUNT to run more cases for each behavior.
"""

import json
import os
import random
from typing import NamedTuple

import pytest

from proxy.splice import OverlapFilter
from proxy.splice.anchor import needs_regeneration, select_anchor
from tests.splice.assemblers import evaluate_continuation
from tests.support.random_text import generate_prose, split_randomly

CASE_COUNT = int(os.environ.get("SPLICE_CASE_COUNT", "250"))
WORDS = (
    "the a of to and in that it is was for on with as by at from gateway request service certificate expired billing "
    "replica health check engineer alert invoice late weeks before after minutes rejected rotated restarted"
).split()
PREAMBLES = ["Sure, continuing:\n\n", "Sorry about that. Here is the rest:\n", "Continuing: ", "...", "好的，继续：\n"]


class Case(NamedTuple):
    """A model's entire text, and the index at which its first response was interrupted."""

    text: str
    cut_index: int
    rng: random.Random

    @property
    def partial_text(self):
        return self.text[: self.cut_index]

    @property
    def remainder(self):
        return self.text[self.cut_index :]

    @property
    def anchor_start(self):
        return len(self.partial_text.rstrip()) - len(select_anchor(self.partial_text))

    @property
    def anchor(self):
        return select_anchor(self.partial_text)

    @property
    def requested_text(self):
        """The continuation that the proxy asks for."""
        return self.text[self.anchor_start :]


def generate_sentence(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(4, 16))).capitalize() + "."


def generate_paragraphs(rng):
    return "".join(generate_sentence(rng) + rng.choice([" ", " ", "\n\n"]) for _ in range(rng.randint(2, 8))).strip()


def generate_markdown_with_code(rng):
    """Return a code block with repeated lines, between sentences with inline code."""
    lines = []
    for _ in range(rng.randint(2, 6)):
        arguments = ", ".join(rng.sample(WORDS, rng.randint(0, 6)))
        lines.append(f"{'    ' * rng.randint(0, 2)}{rng.choice(WORDS)}({arguments})\n")
    code = "".join(rng.choices(lines, k=rng.randint(2, 10)))
    introduction = rng.choice(["", f"Call `{rng.choice(WORDS)}` or ``{rng.choice(WORDS)}``:\n\n"])
    fence = rng.choice(["```", "````"])
    return f"{introduction}{fence}python\n{code}{fence}\n\n{generate_sentence(rng)}"


def generate_table(rng):
    """Return a matrix, CSV file, table or grid in which many rows and cells are equal."""
    values = rng.choice(
        [["0"], ["0", "0", "0", "1"], [".", ".", "X"], ["true", "false"], ["n/a"], ["ab", "12.5"], WORDS]
    )
    prefix, separator, suffix = rng.choice([("    [", ", ", "],"), ("", ",", ""), ("| ", " | ", " |"), ("", " ", "")])
    column_count = rng.randint(2, 14)
    distinct_rows = []
    for _ in range(rng.choice([1, 1, 2, 3])):
        cells = separator.join(rng.choices(values, k=column_count))
        distinct_rows.append(f"{prefix}{cells}{suffix}\n")
    rows = rng.choices(distinct_rows, k=rng.randint(3, 14))
    header = rng.choice(["", "Here it is:\n\n", "```py\nm = [\n", "id,a,b\n"])
    return header + "".join(rows) + rng.choice(["", "]\nDone."])


def generate_json(rng):
    records = [{"command": " --".join(rng.choices(WORDS, k=3)), "ok": rng.random() < 0.8} for _ in range(6)]
    return json.dumps(records, indent=rng.choice([None, 2]))


def generate_multilingual_text(rng):
    return "Here " + generate_prose(rng, rng.randint(2, 60))


TEXT_GENERATORS = [
    generate_paragraphs,
    generate_markdown_with_code,
    generate_table,
    generate_json,
    generate_multilingual_text,
]


def generate_case(seed, generators=TEXT_GENERATORS):
    """Return a case with text on both sides of the cut. One in five is cut within its first characters."""
    rng = random.Random(seed)
    text = rng.choice(generators)(rng).lstrip()
    last_index = len(text.rstrip()) - 1
    if rng.random() < 0.2:
        last_index = min(last_index, 30)
    return Case(text, rng.randint(1, last_index), rng)


def repeat_random_suffix(case, max_chars):
    repeated_chars = case.rng.randint(1, max_chars)
    return case.text[max(case.cut_index - repeated_chars, 0) :].lstrip()


def reword_last_sentence(case):
    sentence_start = case.partial_text.rfind(". ") + 1
    return f"Specifically, {case.text[sentence_start:].lstrip().lower()}"


OBEDIENT_BEHAVIORS = {
    "repeats the anchor": lambda case: case.requested_text,
    "repeats the anchor after a preamble": lambda case: case.rng.choice(PREAMBLES) + case.requested_text,
    "restarts verbatim": lambda case: case.text,
}
OTHER_BEHAVIORS = {
    "repeats nothing": lambda case: case.remainder,
    "repeats nothing and omits whitespace": lambda case: case.remainder.lstrip(),
    "repeats nothing after a preamble": lambda case: case.rng.choice(PREAMBLES) + case.remainder.lstrip(),
    "repeats a symbol or two": lambda case: repeat_random_suffix(case, 3),
    "repeats any suffix": lambda case: repeat_random_suffix(case, 200),
    "reopens a code fence": lambda case: f"```python\n{case.remainder}",
    "reopens a code fence before the anchor": lambda case: f"```python\n{case.requested_text}",
    "rewords the last sentence": reword_last_sentence,
    "skips text": lambda case: case.remainder[case.rng.randint(1, 20) :].lstrip() + " And so on.",
    "quotes the anchor": lambda case: f'"{case.anchor}" {case.remainder.lstrip()}',
    "quotes the entire continuation": lambda case: f'"{case.requested_text}"',
    "writes the anchor twice": lambda case: f"{case.anchor}\n\n{case.requested_text}",
    "replies to the prompt": lambda _case: "It looks like my message was cut off. What should I expand on?",
    "replies to the prompt after the anchor": lambda case: f"{case.anchor} Your reply was cut off. Continue it.",
    "returns nothing": lambda _case: "",
}


def join_case(case, write_continuation):
    """Return the text that ends normally, or None. Also check that a stream of the same text emits nothing wrong."""
    is_regenerated = needs_regeneration(case.partial_text)
    continuation = case.text if is_regenerated else write_continuation(case)
    stream_filter = OverlapFilter(case.partial_text, is_prefilled=False, is_regenerated=is_regenerated)
    fragments = case.rng.choice([list(continuation), split_randomly(case.rng, continuation)])
    streamed_text = case.partial_text + "".join(map(stream_filter.feed, fragments)) + stream_filter.flush()
    assert case.text.startswith(streamed_text), f"{case.partial_text[-60:]!r} + {continuation[:90]!r}"
    failure, text = evaluate_continuation(case.partial_text, continuation, is_regenerated=is_regenerated)
    return None if failure else text


@pytest.mark.parametrize("behavior", OBEDIENT_BEHAVIORS | OTHER_BEHAVIORS)
def test_continuation_is_joined_exactly_or_rejected(behavior):
    write_continuation = (OBEDIENT_BEHAVIORS | OTHER_BEHAVIORS)[behavior]
    for seed in range(CASE_COUNT):
        case = generate_case(seed)
        assert join_case(case, write_continuation) in (case.text, None), f"seed {seed}"


@pytest.mark.parametrize("behavior", OBEDIENT_BEHAVIORS)
def test_obedient_continuation_is_nearly_always_accepted(behavior):
    cases = map(generate_case, range(CASE_COUNT))
    accepted_count = sum(join_case(case, OBEDIENT_BEHAVIORS[behavior]) == case.text for case in cases)
    assert accepted_count >= 0.97 * CASE_COUNT


def test_overlap_alone_ends_only_a_complete_sentence():
    for seed in range(CASE_COUNT):
        case = generate_case(seed, [generate_paragraphs])
        if join_case(case, lambda case: case.anchor) == case.partial_text:
            assert case.partial_text.rstrip().endswith("."), f"seed {seed}"


@pytest.mark.parametrize("is_echoed", [False, True])
def test_prefilled_continuation_is_joined_exactly(is_echoed):
    for seed in range(CASE_COUNT):
        case = generate_case(seed)
        is_regenerated = needs_regeneration(case.partial_text)
        start = 0 if is_echoed or is_regenerated else len(case.partial_text.rstrip())
        overlap_filter = OverlapFilter(case.partial_text, is_prefilled=True, is_regenerated=is_regenerated)
        fragments = split_randomly(case.rng, case.text[start:])
        new_text = "".join(map(overlap_filter.feed, fragments)) + overlap_filter.flush()
        assert new_text == case.remainder or overlap_filter.is_discarding, f"seed {seed}"
