"""This module generates and splits random text for the tests of splicing and framing."""

# The vocabulary covers scripts with and without spaces, code fences and nonstandard whitespace.
_WORDS = [
    "the",
    "quick",
    "naïve",
    "слово",
    "日本語のテキスト",
    "😀",
    "x=1;",
    "\n\n",
    "```py\n",
    "\n```\n",
    "\u2028",
    "  ",
    "مرحبا",
    "ก็ได้",
]
_SEPARATORS = ["", " ", " ", ", "]


def generate_prose(rng, word_count):
    """Return `word_count` random words. Each has a numeric suffix, so the text rarely repeats."""
    text = ""
    for index in range(word_count):
        word = rng.choice(_WORDS)
        suffix = index * rng.randint(1, 9)
        separator = rng.choice(_SEPARATORS)
        text += f"{word}{suffix}{separator}"
    return text


def split_randomly(rng, data):
    """Split the string or bytes `data` into at most seven non-empty parts."""
    offsets = sorted(rng.randrange(len(data) + 1) for _ in range(rng.randint(0, 6)))
    parts = [data[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]
    return [part for part in parts if part]
