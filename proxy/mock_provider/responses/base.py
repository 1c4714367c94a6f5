"""Define the base class of the mock responses, and the blocks of output that they encode."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from proxy.core import jsonio
from proxy.core.jsonio import Json
from proxy.mock_provider.scenario import HttpError, RecordedRequest


class Block(NamedTuple):
    """A contiguous part of a model's output."""

    kind: str  # "reasoning", "text", "call" for a tool call, or "search" for a hosted web search
    tokens: list[str]  # the tokens of the text, or of the JSON arguments of a tool call or search
    name: str = ""  # the tool's name, for a tool call

    @property
    def text(self) -> str:
        return "".join(self.tokens)


# This is the data of a stream event, and whether the event counts as an output token.
type Event = tuple[Json | str, bool]


class MockResponse(ABC):
    """Encodes `blocks` as the response to `request`. `response_number` makes the ids in the response unique.

    The default error format is that of OpenAI.
    """

    def __init__(
        self, response_number: int, request: RecordedRequest, blocks: list[Block], *, is_truncated: bool
    ) -> None:
        self.response_number = response_number
        self.request = request
        self.blocks = blocks
        self.is_truncated = is_truncated
        self.output_tokens = sum(len(block.tokens) for block in blocks)
        self.has_tool_calls = any(block.kind == "call" for block in blocks)

    @abstractmethod
    def build_body(self) -> Json:
        """Return the body of the buffered response."""

    @abstractmethod
    def generate_events(self) -> Iterator[Event]:
        """Yield the events of the streamed response."""

    @staticmethod
    def build_error_body(error: HttpError) -> Json:
        error_type = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": error.message, "type": error_type, "param": None, "code": error.code}}

    def build_error_event(self, error: HttpError) -> Json:
        """Return the event that reports `error` in the middle of a stream."""
        return self.build_error_body(error)

    def encode_frame(self, event: Json | str, sequence_number: int) -> bytes:
        """Return `event` as a server-sent event. `sequence_number` is its index in the stream."""
        if isinstance(event, str):
            return f"data: {event}\n\n".encode()
        name_line = f"event: {event['type']}\n" if "type" in event else ""
        return b"%bdata: %b\n\n" % (name_line.encode(), jsonio.dumps(event))
