"""Track the output that a Responses client has accumulated from the events that it has received."""

from dataclasses import dataclass, field

from proxy.adapters.responses.events import EMPTY_TEXT_PART, split_event_type
from proxy.core import jsonio
from proxy.core.jsonio import Json
from proxy.protocol.response import MIN_EVENT_BYTES

# The events of each subject add parts to this list of their item.
_PART_LISTS_BY_SUBJECT = {"content_part": "content", "reasoning_summary_part": "summary"}


@dataclass
class OpenPart:
    """The part of an output item that deltas are being appended to."""

    item_index: int
    subject: str  # the subject of the events that open and close this part
    part_index: int  # the index in the item's list `list_name`
    text: bytearray = field(default_factory=bytearray)
    annotations: list[Json] = field(default_factory=list)

    @property
    def list_name(self) -> str:
        return _PART_LISTS_BY_SUBJECT[self.subject]


class OutputAccumulator:
    """An accumulator rebuilds the output as a client SDK does, because the closing events must repeat all of it."""

    def __init__(self) -> None:
        self.items: list[Json] = []  # these do not include the text of `open_part`
        self.open_indexes: set[int] = set()
        self.open_part: OpenPart | None = None
        self._stored_bytes = 0  # this counts a value even after a later event has replaced it

    @property
    def retained_bytes(self) -> int:
        return self._stored_bytes + (len(self.open_part.text) if self.open_part else 0)

    def record_event(self, data: Json, item_index: int) -> None:
        """Apply the event `data` to the item at `item_index`."""
        subject, step = split_event_type(data.get("type", ""))
        if subject == "output_item":
            self._record_item(data["item"], item_index, is_open=step == "added")
        elif subject in _PART_LISTS_BY_SUBJECT:
            self._record_part(data["part"], subject, item_index, is_open=step == "added")
        else:
            self._record_content(data, subject, step, item_index)

    def build_output(self) -> list[Json]:
        """Return all items, including the text of the open part."""
        output = list(self.items)
        open_part = self.open_part
        if open_part:
            item = output[open_part.item_index]
            parts = list(item[open_part.list_name])
            parts[open_part.part_index] = self.build_part(open_part)
            output[open_part.item_index] = item | {open_part.list_name: parts}
        return output

    def build_part(self, open_part: OpenPart) -> Json:
        """Return `open_part` as a native part with its accumulated text."""
        part: Json = self.items[open_part.item_index][open_part.list_name][open_part.part_index]
        text = jsonio.to_text(open_part.text)
        if part.get("type") == "refusal":
            return part | {"refusal": text}
        if part.get("type") == "output_text":  # strict clients require `annotations`, which llama.cpp adds last
            return part | {"text": text, "annotations": open_part.annotations}
        return part | {"text": text}

    def get_open_part(self, item_index: int) -> OpenPart | None:
        """Return the open part if it belongs to the item at `item_index`."""
        if self.open_part and self.open_part.item_index == item_index:
            return self.open_part
        return None

    def _record_item(self, item: Json, item_index: int, *, is_open: bool) -> None:
        self._count_stored_value(item)
        # `_record_part` modifies the lists of parts, which must not be shared with an event.
        item = item | {name: list(item[name]) for name in _PART_LISTS_BY_SUBJECT.values() if item.get(name)}
        self.items[item_index : item_index + 1] = [item]  # this replaces the item, or appends a new one
        if is_open:
            self.open_indexes.add(item_index)
        else:
            self.open_indexes.discard(item_index)
        if self.get_open_part(item_index):
            self.open_part = None

    def _record_part(self, part: Json, subject: str, item_index: int, *, is_open: bool) -> None:
        """Append a `part` that is being opened, or replace the last part with one that is being closed."""
        list_name = _PART_LISTS_BY_SUBJECT[subject]
        item = self.items[item_index]
        self._count_stored_value(part)
        parts = item.get(list_name) or []
        part_index = len(parts) if is_open else max(len(parts) - 1, 0)
        parts[part_index:] = [part]
        self.items[item_index] = item | {list_name: parts}
        self.open_part = OpenPart(item_index, subject, part_index) if is_open else None

    def _record_content(self, data: Json, subject: str, step: str, item_index: int) -> None:
        if subject == "output_text" and step == "delta" and not self.get_open_part(item_index):
            # Some servers omit `content_part.added`.
            self._record_part(EMPTY_TEXT_PART, "content_part", item_index, is_open=True)
        open_part = self.get_open_part(item_index)
        if open_part is None:
            return
        if step == "delta":
            open_part.text += jsonio.to_bytes(data["delta"])
        elif step == "annotation.added":
            self._count_stored_value(data["annotation"])
            open_part.annotations.append(data["annotation"])

    def _count_stored_value(self, value: Json) -> None:
        self._stored_bytes += len(jsonio.dumps(value)) + MIN_EVENT_BYTES
