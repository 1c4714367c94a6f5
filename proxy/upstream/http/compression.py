"""Decode an HTTP content encoding in chunks of bounded size."""

import zlib
from collections.abc import Iterator
from compression import zstd

SUPPORTED_ENCODINGS = frozenset({b"gzip", b"x-gzip", b"deflate", b"zstd"})
_MAX_OUTPUT_CHUNK_BYTES = 1 << 18
# A decoder copies its unconsumed input after each output chunk and each member, so the input must be short.
_MAX_INPUT_CHUNK_BYTES = 1 << 14
_GZIP_FIRST_BYTE = 0x1F
_ZLIB_METHOD_MASK = 0x0F
# These are values of zlib's `wbits` parameter.
_DETECT_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_RAW_DEFLATE = -zlib.MAX_WBITS


class CorruptEncodingError(Exception):
    """The data is not valid in its declared content encoding."""


class Decompressor:
    """Incrementally decodes one body whose encoding is in `SUPPORTED_ENCODINGS`."""

    def __init__(self, encoding: bytes) -> None:
        self._is_zstd = encoding == b"zstd"
        # Some servers send `deflate` without the zlib header. The first byte shows whether it is present.
        self._needs_header_check = encoding == b"deflate"
        self._decoder = self._create_decoder()

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield the decoded chunks of `data`. Raise `CorruptEncodingError` if `data` is invalid."""
        if self._needs_header_check and data:
            self._needs_header_check = False
            if not _is_header_byte(data[0]):
                self._decoder = zlib.decompressobj(_RAW_DEFLATE)
        for start in range(0, len(data), _MAX_INPUT_CHUNK_BYTES):
            yield from self._decode_chunk(data[start : start + _MAX_INPUT_CHUNK_BYTES])

    def _decode_chunk(self, data: bytes) -> Iterator[bytes]:
        try:
            while True:
                decoder = self._decoder
                chunk = decoder.decompress(data, _MAX_OUTPUT_CHUNK_BYTES)
                yield chunk
                data = getattr(decoder, "unconsumed_tail", b"")  # zstd buffers unconsumed input internally.
                if decoder.eof:  # Another gzip member or zstd frame may follow.
                    data = decoder.unused_data
                    self._decoder = self._create_decoder()
                is_output_drained = decoder.eof or len(chunk) < _MAX_OUTPUT_CHUNK_BYTES
                if is_output_drained and not data:
                    return
        except (zlib.error, zstd.ZstdError) as error:
            raise CorruptEncodingError from error

    def _create_decoder(self) -> zstd.ZstdDecompressor | zlib._Decompress:
        if self._is_zstd:
            return zstd.ZstdDecompressor()
        return zlib.decompressobj(_DETECT_GZIP_OR_ZLIB)


def _is_header_byte(first_byte: int) -> bool:
    """Return whether `first_byte` starts a zlib or gzip header."""
    return first_byte & _ZLIB_METHOD_MASK == zlib.DEFLATED or first_byte == _GZIP_FIRST_BYTE
