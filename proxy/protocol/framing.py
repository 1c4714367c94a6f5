"""Define how the bytes of a streamed response are divided into frames."""

from abc import ABC, abstractmethod


class FrameSplitter(ABC):
    """A splitter divides one stream into frames, and extracts each frame's payload. It never changes a byte.

    A subclass must implement `feed` and `extract_payload`. The defaults of the other methods suit a binary framing.
    """

    def __init__(self) -> None:
        self.pending = bytearray()  # the bytes after the last complete frame

    @abstractmethod
    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the frames that `chunk` completes, and keep the remaining bytes in `pending`."""

    @abstractmethod
    def extract_payload(self, frame: bytes) -> bytes | None:
        """Return the JSON data of `frame`, or None for a frame without data, such as a comment.

        Raise `UnexpectedShapeError` if the frame is corrupt, which fails the stream.
        """

    def match_single_frame(self, chunk: bytes) -> bytes | None:
        """Return the payload of a `chunk` that is exactly one frame, or None to pass the chunk to `feed`.

        This optional fast path is tried only while `pending` is empty.
        """
        return None

    def extract_error(self, frame: bytes, payload: bytes | None) -> bytes | None:
        """Return the error in `frame` if the framing itself marks it as an error, and None otherwise."""
        return None

    def has_partial_frame(self) -> bool:
        """Return whether a stream that ends here would end inside a frame."""
        return bool(self.pending)

    def has_pending_terminator(self) -> bool:
        """Return whether `pending` contains an end-of-stream marker."""
        return False

    def get_missing_delimiter(self) -> bytes:
        """Return the delimiter that would complete the pending frame, or no bytes if the frame lacks more than that."""
        return b""
