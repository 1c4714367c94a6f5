"""`Decompressor` copies a number of bytes that is linear in the size of its input."""

import gzip
import random
from compression import zstd

import pytest

from proxy.upstream.http.compression import Decompressor


class CountingDecoder:
    """This wrapper records the size of each input, all of which the real decoder may copy."""

    def __init__(self, decoder, input_sizes):
        self._decoder = decoder
        self._input_sizes = input_sizes

    def decompress(self, data, max_length):
        self._input_sizes.append(len(data))
        return self._decoder.decompress(data, max_length)

    def __getattr__(self, name):
        return getattr(self._decoder, name)


@pytest.fixture
def count_input_bytes(monkeypatch):
    """Return a function that checks the decoding of `body`, and returns the bytes passed to the decoders."""
    create_decoder = Decompressor._create_decoder
    input_sizes = []
    monkeypatch.setattr(
        Decompressor, "_create_decoder", lambda self: CountingDecoder(create_decoder(self), input_sizes)
    )

    def decode_and_count(encoding, body, expected_content):
        input_sizes.clear()
        is_content_equal = b"".join(Decompressor(encoding).feed(body)) == expected_content
        assert is_content_equal
        return sum(input_sizes)

    return decode_and_count


@pytest.mark.parametrize(("encoding", "compress"), [(b"gzip", gzip.compress), (b"zstd", zstd.compress)])
def test_work_is_linear_in_member_count(count_input_bytes, encoding, compress):
    content = random.Random(0).randbytes(100)
    small_count = count_input_bytes(encoding, compress(content) * 1000, content * 1000)
    large_count = count_input_bytes(encoding, compress(content) * 10_000, content * 10_000)
    assert large_count < 12 * small_count


def test_work_is_linear_in_size_of_one_member(count_input_bytes):
    content = bytes(8 << 20)
    body = gzip.compress(content, compresslevel=0)
    assert count_input_bytes(b"gzip", body, content) < 2 * len(body)
