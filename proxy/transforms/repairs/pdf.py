"""Count the pages of a PDF without parsing its structure."""

import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

_PAGE_OBJECT = re.compile(rb"/Type\s{0,8}/Page\b")
# Since PDF 1.5, page objects can be inside compressed object streams.
_OBJECT_STREAM_START = re.compile(rb"/ObjStm\b.{0,400}?stream\r?\n", re.DOTALL)
# These limits bound the CPU time and the memory for one document.
_MAX_PAGE_COUNT = 100_000
_MAX_STREAM_COUNT = 500
_MAX_STREAM_BYTES = 128 * 1024


def count_pages(data: bytes) -> int:
    """Return the number of page objects in the PDF `data`, or 0 if none can be found."""
    page_count = 0
    for section in _iter_object_sections(data):
        page_count += sum(1 for _ in islice(_PAGE_OBJECT.finditer(section), _MAX_PAGE_COUNT - page_count))
    return page_count


def _iter_object_sections(data: bytes) -> Iterator[bytes]:
    yield data
    start = 0
    for _ in range(_MAX_STREAM_COUNT):
        start = data.find(b"/ObjStm", start + 1)
        if start < 0:
            return
        if match := _OBJECT_STREAM_START.match(data, start):
            compressed = data[match.end() : match.end() + _MAX_STREAM_BYTES]
            with suppress(zlib.error):
                yield zlib.decompressobj().decompress(compressed, _MAX_STREAM_BYTES)
