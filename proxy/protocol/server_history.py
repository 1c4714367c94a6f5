"""Define how a request refers to history that its provider stores, so that the proxy can supply that history instead.

A request can name the previous response, whose entire conversation precedes its own items. An item can also stand for
an output item of an earlier response, or be a compaction item: an encrypted summary of the items before it.
"""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from proxy.core.errors import ProxyHttpError
from proxy.core.jsonio import Json
from proxy.protocol.metadata import RequestMetadata

# Every response id that the proxy generates contains this marker, by which any replica recognizes it after a restart.
GENERATED_ID_MARKER = "rproxy"


def is_generated_id(response_id: str) -> bool:
    """Return whether the proxy generated `response_id`, so that no provider knows it."""
    return response_id.partition("_")[2].startswith(GENERATED_ID_MARKER)


class DeliveredOutput(NamedTuple):
    """A finished response, as the client received it."""

    response_id: str
    items: list[Json]  # The history items that the response adds to its conversation.


class ItemKind(Enum):
    """How a history item depends on the provider that generated it."""

    INLINE = auto()  # It contains its content.
    REFERENCE = auto()  # It only names an output item that the provider stores.
    COMPACTION = auto()  # It replaces earlier items, and only its provider can read it.


class OutputCollector(ABC):
    """Rebuilds the output of one response from the stream that the client receives."""

    @abstractmethod
    def feed(self, frames: bytes) -> DeliveredOutput | None:
        """Consume complete `frames`. Return the output if they finish the response, or raise `UnexpectedShapeError`."""


class ServerHistoryApi(ABC):
    """The part of a client API that refers to stored history."""

    # The paths, besides that of generation, whose requests can refer to stored history.
    other_paths: ClassVar[tuple[str, ...]] = ()
    # The top-level fields that a request inherits from the previous turn if it omits them.
    inherited_fields: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def get_previous_id(self, metadata: RequestMetadata) -> str | None:
        """Return the id of the response that the request continues, if there is one."""

    @abstractmethod
    def is_stored(self, metadata: RequestMetadata) -> bool:
        """Return whether the request asks the provider to store its response for later requests."""

    def can_be_referenced(self, metadata: RequestMetadata) -> bool:
        """Return whether a later request could depend on the response to this request."""
        return self.is_stored(metadata)

    def has_untracked_history(self, metadata: RequestMetadata) -> bool:
        """Return whether the request uses stored history that can change without a response passing the proxy."""
        return False

    def detach_metadata(self, metadata: RequestMetadata) -> RequestMetadata:
        """Return `metadata` without the fields whose side effects an expansion can make up for."""
        return metadata

    @abstractmethod
    def detach_fields(self, fields: Json, *, can_store: bool) -> Json:
        """Return `fields` without the previous id. `can_store` says whether the target may start a new history."""

    def may_have_item_references(self, raw: bytes) -> bool:
        """Return False only if every item of the request body `raw` is inline."""
        return False

    def get_item_kind(self, item: Json) -> ItemKind:
        return ItemKind.INLINE

    def get_item_key(self, item: Json) -> str | None:
        """Return the key that an output item shares with every later copy of it and reference to it."""
        return None

    def restore_input(self, items: list[Json]) -> list[Json]:
        """Return the input `items` of an earlier turn, without the parts that applied only to that request."""
        return items

    def is_self_contained(self, output: list[Json]) -> bool:
        """Return whether the account that generated `output` accepts it as input without having stored it."""
        return True

    def make_portable(self, items: list[Json]) -> list[Json]:
        """Return the output `items` in a form that any provider accepts as input."""
        return items

    @abstractmethod
    def parse_output(self, raw: bytes) -> DeliveredOutput | None:
        """Return the output of the buffered response `raw`, or None if it is not a finished response."""

    @abstractmethod
    def create_output_collector(self) -> OutputCollector:
        """Return a collector for one streamed response."""

    @abstractmethod
    def is_missing_history_error(self, search_text: str) -> bool:
        """Return whether an error with `search_text` says that the provider cannot use the referenced history."""

    @abstractmethod
    def build_not_found_error(self) -> ProxyHttpError:
        """Return the error with which the API rejects an unknown previous id."""
