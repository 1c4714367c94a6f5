"""Split an embeddings request into parts that are each within a provider's batch limit."""

import math
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from proxy.classify.batch_limits import BatchLimit
from proxy.core import jsonio
from proxy.protocol.byte_estimate import BYTES_PER_TOKEN
from proxy.protocol.embeddings import EmbeddingsResponse
from proxy.protocol.request import RequestBody
from proxy.protocol.validation import convert_shape_errors

MAX_BATCH_PARTS = 256
# A part targets this fraction of a token limit, because some inputs have more tokens per byte than others.
_TOKEN_LIMIT_FRACTION = 0.9
# If a rejection reports no usable limit, the next part is this fraction of the rejected one.
_SHRINK_FACTOR = 1 / 3


class Batch(Struct, frozen=True):
    """A batch tracks the progress of an embeddings request that is sent in parts.

    The current part consists of the inputs from `start` up to `end`. All token counts are the proxy's estimates.
    """

    request: RequestBody  # The client's complete request.
    input_tokens: list[int]  # The size of each input.
    limit: BatchLimit = BatchLimit()
    is_limit_new: bool = False  # The limit comes from a rejection of this request, not from the cache.
    start: int = 0
    responses: tuple[EmbeddingsResponse, ...] = ()  # The responses to the parts before `start`.

    @property
    def end(self) -> int:
        return next(self._iter_part_ends())

    @property
    def part_count(self) -> int:
        """This is the number of completed parts plus the number that remain under the current limit."""
        remaining_count = sum(1 for _ in self._iter_part_ends())
        return len(self.responses) + remaining_count

    def build_part(self) -> RequestBody:
        """Return the request for the current part."""
        body = self.request.parsed
        part_inputs = body["input"][self.start : self.end]
        raw = jsonio.dumps(body | {"input": part_inputs})
        part = RequestBody.from_bytes(self.request.api, raw, is_generation=False)
        part.is_batch_part = True
        return part

    def record_response(self, response: EmbeddingsResponse) -> Batch:
        """Return a batch that stores `response` for the current part and advances to the next part."""
        return replace(self, start=self.end, responses=(*self.responses, response))

    def apply_limit(self, limit: BatchLimit) -> Batch:
        """Return a batch whose parts are within both `limit` and the current limit."""
        max_inputs = _select_lower_limit(limit.max_inputs, self.limit.max_inputs)
        max_tokens = _select_lower_limit(limit.max_tokens, self.limit.max_tokens)
        return replace(self, limit=BatchLimit(max_inputs, max_tokens))

    def shrink_after_rejection(self, reported_limit: BatchLimit) -> Batch:
        """Return a batch within `reported_limit`, or within an estimated limit if that does not shrink the part."""
        part_input_count = self.end - self.start
        part_tokens = sum(self.input_tokens[self.start : self.end])
        max_tokens = None
        if reported_limit.max_tokens:
            # Convert the limit from the provider's tokens to estimated tokens.
            scale = part_tokens / reported_limit.tokens if reported_limit.tokens else 1
            max_tokens = math.ceil(reported_limit.max_tokens * scale * _TOKEN_LIMIT_FRACTION)
        batch = self.apply_limit(BatchLimit(reported_limit.max_inputs, max_tokens))

        if batch.end == self.end:
            if reported_limit.counts_tokens:
                estimated_limit = BatchLimit(max_tokens=math.ceil(part_tokens * _SHRINK_FACTOR))
            else:
                estimated_limit = BatchLimit(max_inputs=math.ceil(part_input_count * _SHRINK_FACTOR))
            batch = self.apply_limit(estimated_limit)
        return replace(batch, is_limit_new=True)

    def _iter_part_ends(self) -> Iterator[int]:
        """Yield the end index of each remaining part.

        An input whose estimate alone exceeds the limit becomes its own part, because the provider may still accept it.
        """
        max_inputs = self.limit.max_inputs or math.inf
        max_tokens = self.limit.max_tokens or math.inf
        part_input_count = 0
        part_tokens = 0
        for index in range(self.start, len(self.input_tokens)):
            token_count = self.input_tokens[index]
            is_part_full = part_input_count >= max_inputs or part_tokens + token_count > max_tokens
            if is_part_full and part_input_count:
                yield index
                part_input_count = 0
                part_tokens = 0
            part_input_count += 1
            part_tokens += token_count
        yield len(self.input_tokens)


@convert_shape_errors
def parse_batch(request: RequestBody) -> Batch | None:
    """Return a batch for `request`, or None unless it has a list of inputs that are embedded independently."""
    inputs = request.parsed["input"]
    if not isinstance(inputs, list) or not inputs:
        return None
    if isinstance(inputs[0], int):
        # A list of integers is the token ids of a single input.
        return None
    if request.parsed.get("late_chunking"):
        # With late chunking, each vector depends on the other inputs.
        return None
    return Batch(request, [_estimate_input_tokens(value) for value in inputs])


def _select_lower_limit(first: int | None, second: int | None) -> int | None:
    known_limits = [limit for limit in (first, second) if limit]
    return min(known_limits, default=None)


def _estimate_input_tokens(value: object) -> int:
    if isinstance(value, list):
        return len(value)
    raw = jsonio.to_bytes(value) if isinstance(value, str) else jsonio.dumps(value)
    return 1 + len(raw) // BYTES_PER_TOKEN
