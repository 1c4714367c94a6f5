"""Property tests for splitting a byte stream into server-sent event frames."""

from hypothesis import given
from hypothesis import strategies as st

from proxy.protocol.sse import SseFrameSplitter, extract_data
from tests.support.random_text import split_randomly

# U+2028 and U+0085 end a line in Unicode, but not in server-sent events.
DATA_LINES = st.lists(st.text("ab: \u2028\x85é", max_size=6), min_size=1, max_size=3)
SYNTAX_CHUNKS = st.sampled_from([b"\r", b"\n", b"data:", b" ", b"\xff", b":"])


@given(st.lists(DATA_LINES, max_size=6), st.sampled_from(["\n", "\r\n", "\r"]), st.randoms(use_true_random=False))
def test_frames_are_reassembled_from_chunks_split_at_any_byte(events, newline, rng):
    text = ""
    for lines in events:
        text += "".join(f"data: {line}{newline}" for line in lines) + newline
    body = text.encode()
    splitter = SseFrameSplitter()

    frames = [frame for chunk in split_randomly(rng, body) for frame in splitter.feed(chunk)]

    assert [extract_data(frame).decode() for frame in frames] == ["\n".join(lines) for lines in events]
    assert b"".join(frames) + splitter.pending == body


@given(st.lists(SYNTAX_CHUNKS | st.binary(max_size=4)))
def test_splitter_preserves_arbitrary_bytes(chunks):
    splitter = SseFrameSplitter()
    frames = [frame for chunk in chunks for frame in splitter.feed(chunk)]
    assert b"".join(frames) + splitter.pending == b"".join(chunks)
