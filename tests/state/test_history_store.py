"""Test the memory accounting and the eviction of `HistoryStore`."""

import random

from proxy.state.history_store import HISTORY_TTL_S, HistoryStore
from proxy.transforms.expansion import RetainedTurn

MAX_BYTES = 1 << 30
TURN_BYTES = 20_000


def add_turn(store, key, data, parent=None, *, account="account", max_bytes=MAX_BYTES):
    blocks = store.split_into_blocks(account, memoryview(data))
    turn = RetainedTurn(parent, blocks, b"{}", b"[]", origin=None, is_stored=False)
    store.add_turn(account, turn, [key], max_bytes, is_displaced=True)
    return turn


def create_store():
    return HistoryStore(lambda: 0)


def test_chain_of_previous_ids_grows_linearly():
    store = create_store()
    turn = None
    for index in range(200):
        turn = add_turn(store, f"resp_{index}", random.Random(index).randbytes(TURN_BYTES), turn)
    assert 200 * TURN_BYTES < store.size_bytes < 1.2 * 200 * TURN_BYTES


def test_repeated_history_shares_blocks_and_keeps_its_content():
    store = create_store()
    history = random.Random(0).randbytes(100 * TURN_BYTES)
    for index in range(1, 101):
        turn = add_turn(store, f"resp_{index}", history[: index * TURN_BYTES])
        assert b"".join(turn.input_blocks) == history[: index * TURN_BYTES]
    # Each turn has its own last block. Copies of the history would take 50 times its size.
    assert store.size_bytes < 3 * len(history)


def test_blocks_with_equal_sample_are_not_shared():
    store = create_store()
    add_turn(store, "first", b"a".center(1000))
    assert add_turn(store, "second", b"b".center(1000)).input_blocks == (b"b".center(1000),)


def test_least_recently_used_turn_is_evicted_at_limit():
    store = create_store()
    for key in ("first", "second"):
        add_turn(store, key, random.Random(key).randbytes(TURN_BYTES))
    store.find_turn("account", "first")
    add_turn(store, "third", random.Random(0).randbytes(TURN_BYTES), max_bytes=50_000)
    assert store.find_turn("account", "second") is None
    assert store.find_turn("account", "first") is not None
    assert store.size_bytes <= 50_000


def test_turn_above_limit_evicts_no_other_turn():
    store = create_store()
    add_turn(store, "small", b"[]")
    add_turn(store, "large", random.Random(0).randbytes(TURN_BYTES), max_bytes=10_000)
    assert store.find_turn("account", "large") is None
    assert store.find_turn("account", "small") is not None


def test_deleted_parent_is_counted_until_its_child_is_deleted():
    store = create_store()
    parent = add_turn(store, "parent", random.Random(0).randbytes(TURN_BYTES))
    add_turn(store, "child", b"[]", parent)
    store.delete_turn("account", "parent")
    assert store.size_bytes > TURN_BYTES
    store.delete_turn("account", "child")
    assert store.size_bytes == 0


def test_expiry_releases_long_chain_of_every_account():
    now = 0
    store = HistoryStore(lambda: now)
    for account in ("first", "second"):
        turn = None
        for index in range(3000):
            turn = add_turn(store, f"resp_{index}", b"[]", turn, account=account)
    now = HISTORY_TTL_S
    assert store.find_turn("first", "resp_2999") is None
    assert store.size_bytes == 0
    assert store.get_account("second").displaced_count == 0
