"""Detect an error that reports too many inputs or tokens in one batch, and extract the limit.

The limit is extracted whatever the error's category is. The policy uses it only if the request is a batch.
"""

import re

from msgspec import Struct

from proxy.classify.patterns import compile_patterns, find_first_match, has_match


class BatchLimit(Struct, frozen=True, omit_defaults=True):
    """A batch limit is the maximum size of one request. A number that the error does not report is None."""

    max_inputs: int | None = None
    max_tokens: int | None = None
    tokens: int | None = None  # The token count of the rejected batch.
    counts_tokens: bool = False  # True if the limit counts tokens rather than inputs.


_ITEMS = r"(?:inputs|texts|items|instances|documents|strings|sentences|elements|entries|embeddings|prompts)"
_PER_REQUEST = r"(?:per|in (?:a|one|the|this|your)|for (?:a|one|each)|in) (?:\w+ )?(?:batch|request|call)"
_COMPARISON = r"(?:more|larger|greater|less|fewer) than"
_BOUND = rf"(?:max|limit|exceed|at most|up to|too (?:many|large|big|long)|{_COMPARISON}|or (?:less|fewer)|<=|>)"

_TOO_MANY_TOKENS = compile_patterns(
    r"tokens.(?:per|in).(?:\w+ )?batch|batch.tokens|tokens.per.request",
    rf"{_BOUND}.{{0,60}}tokens? {_PER_REQUEST}",
    rf"(?:batch|per.request)\b~{_BOUND}~tokens|(?:batch|per.request) token",
    rf"(?:total|combined|sum of|overall)~tokens?\b.{{0,60}}{_BOUND}|{_BOUND}~(?:total|combined)~tokens",
    r"tokens (?:overall|in total|across)|input token count.{0,30}supports up to",
    r"request too large.{0,200}tokens per min",
)
_TOO_MANY_INPUTS = compile_patterns(
    rf"batch.{{0,60}}{_BOUND}|{_BOUND}~batch|(?:smaller|more|multiple) batches",
    r"batch.?size.{0,60}(?:range|between)",
    rf"{_BOUND}\w* (?:[\w,]+ ){{0,4}}{_ITEMS}\b",
    rf"(?:number|count|list|array) of (?:input )?{_ITEMS}.{{0,60}}{_BOUND}",
    rf"\d {_ITEMS}\b~(?:allowed|{_BOUND}|{_PER_REQUEST})",
    rf"input\W{{0,3}}(?:array|list|count)\b.{{0,60}}{_BOUND}",
    r"(?:数组|批量|批次|条数|数量).{0,12}(?:超过|超出|大于|最[大多]|过[大多])|(?:超过|最多).{0,8}\d ?条",
)
# These errors resemble a batch limit, but report that a single input is too long.
_SINGLE_INPUT_TOO_LONG = compile_patterns(
    r"physical batch|\b(?:each|every|single|per|individual) (?:input|text|item)\b"
)

_NUMBER = r"(?<![\w.\[-])(\d{1,3}(?:,\d{3}){1,3}|\d{1,9})(?![\d\]a-z]|,\d{3})"
# The first match is used, so phrases that always precede the limit come before those that may precede the actual size.
_LIMIT_VALUE = compile_patterns(
    rf"\d+ \(inclusive\) to {_NUMBER}|between 1 and {_NUMBER}",
    rf"(?:at most|up to|{_COMPARISON}|<=)[^\d|]{{0,40}}{_NUMBER}",
    rf"(?:max|limit|\bcap\b)(?:(?!got|has|sent|received|requested)[^\d|]){{0,60}}{_NUMBER}",
    rf"{_NUMBER} or (?:less|fewer)",
    rf"(?:exceeds?|only|>|超过|大于|最多) ?{_NUMBER}",
    r"(?:超过|大于|最多)\D{0,4}(\d{1,9})",
)


def extract_batch_limit(text: str) -> BatchLimit | None:
    """Return the batch limit that the error message `text` reports, or None if it is not about a batch."""
    counts_tokens = has_match(_TOO_MANY_TOKENS, text)
    is_batch_error = counts_tokens or has_match(_TOO_MANY_INPUTS, text)
    if not is_batch_error or has_match(_SINGLE_INPUT_TOO_LONG, text):
        return None
    limit = _extract_limit_value(text)
    if not counts_tokens:
        return BatchLimit(max_inputs=limit)
    return BatchLimit(max_tokens=limit, tokens=_extract_batch_tokens(text, limit), counts_tokens=True)


def _extract_limit_value(text: str) -> int | None:
    match = find_first_match(_LIMIT_VALUE, text)
    if match is None:
        return None
    limit = _parse_integer(match[match.lastindex or 0])
    if f"{limit} (exclusive)" in text:
        return limit - 1
    return limit


def _extract_batch_tokens(text: str, limit: int | None) -> int | None:
    """Return the token count of the rejected batch: the largest number in `text`, if it exceeds `limit`."""
    numbers = [_parse_integer(digits) for digits in re.findall(_NUMBER, text)]
    max_number = max(numbers, default=0)
    if limit and max_number > limit:
        return max_number
    return None


def _parse_integer(digits: str) -> int:
    return int(digits.replace(",", ""))
