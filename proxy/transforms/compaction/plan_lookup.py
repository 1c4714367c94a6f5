"""Find the cached plan of a conversation on a later turn.

A plan's key is a hash of the instructions and the history for which it was built. A later turn computes the key of
every prefix of its own history, and the longest prefix with a cached plan wins.

Each item is hashed in the proxy's JSON encoding and without cache breakpoints, so the key does not depend on the
client's formatting. That requires parsing every item. To avoid the cost, a `HashCheckpoint` saves the hash state at the
end of the plan's history. If a later turn starts with exactly the same bytes, only its newer items are parsed.
"""

import hashlib
import re
from collections.abc import Callable
from typing import NamedTuple

from proxy.core import jsonio
from proxy.core.jsonio import Json
from proxy.protocol.request import RequestBody
from proxy.transforms.compaction.clients import compute_conversation_key
from proxy.transforms.compaction.plan import CompactionPlan

# A lookup returns the cached value for the first of the given keys that has one, or None.
type CacheLookup = Callable[[list[bytes]], object]

_HASH_BATCH_ITEMS = 64
# `find_plan_by_checkpoint` runs on the event loop, so it parses at most this many bytes.
_MAX_BYTES_AFTER_CHECKPOINT = 256 * 1024
# Clients move cache breakpoints between turns, so the hash excludes them.
_CACHE_BREAKPOINT = re.compile(rb',?"(?:cache_control|prompt_cache_breakpoint)":\{[^{}]*\},?')


class HashCheckpoint(NamedTuple):
    """A checkpoint is the hash state at one item index of a history, from which hashing can resume."""

    item_index: int
    hasher: hashlib._Hash  # The state after hashing the items before `item_index`. Only copies of it are updated.
    prefix_length: int  # The number of bytes of the client's raw history that contain those items.
    prefix_digest: bytes  # The result of `_hash_raw_prefix` for `prefix_length`.
    memory_bytes: int = 800  # The approximate size of a checkpoint in the cache.

    def compute_prefix_keys(self, request: RequestBody) -> list[bytes]:
        """Return the key of each history prefix of `request` that has at least `item_index` items, longest first."""
        return _compute_prefix_keys(request, self.item_index, self.hasher.copy())


class PlanMatch(NamedTuple):
    """This is the result of a successful lookup."""

    plan: CompactionPlan
    # The checkpoints to cache for the next turn, by key. This is empty if the cached checkpoint is still current.
    checkpoints: dict[bytes, HashCheckpoint]


def compute_plan_key(plan: CompactionPlan, request: RequestBody) -> bytes:
    """Return the cache key of `plan`, which was built for `request`.

    The key omits the last item unless the plan edits it, because clients often modify the last item for one turn only.
    """
    items = request.items
    last_index = len(items) - 1
    is_last_item_edited = last_index in plan.edits or last_index == plan.note_index
    if not is_last_item_edited:
        items = items[:last_index]
    return _hash_items(request, items).digest()


def find_plan_by_content(request: RequestBody, lookup: CacheLookup) -> PlanMatch | None:
    """Return the latest plan that was built for an earlier turn of the conversation in `request`, or None.

    If no checkpoint leads to a plan, this parses the entire history.
    """
    plan = None
    checkpoint_index = 0
    if checkpoint := _find_checkpoint(request, lookup):
        plan = lookup(checkpoint.compute_prefix_keys(request))
        checkpoint_index = checkpoint.item_index
    if plan is None:
        plan = lookup(_compute_prefix_keys(request, 0, _hash_instructions(request)))
        checkpoint_index = 0
    if not isinstance(plan, CompactionPlan) or not plan.can_apply_to(request):
        return None

    # The plan's key covers at least the items before this index, so the next turn can resume hashing from it.
    resume_index = plan.item_count - 1
    if resume_index == checkpoint_index:
        return PlanMatch(plan, {})
    new_checkpoint = _create_checkpoint(request, resume_index)
    if new_checkpoint is None:
        return PlanMatch(plan, {})
    return PlanMatch(plan, {_compute_checkpoint_key(request): new_checkpoint})


def find_plan_by_checkpoint(request: RequestBody, lookup: CacheLookup) -> CompactionPlan | None:
    """Return the plan that `find_plan_by_content` would find, or None unless a checkpoint makes the lookup cheap."""
    checkpoint = _find_checkpoint(request, lookup)
    if checkpoint is None or request.size_bytes - checkpoint.prefix_length > _MAX_BYTES_AFTER_CHECKPOINT:
        return None
    plan = lookup(checkpoint.compute_prefix_keys(request))
    if not isinstance(plan, CompactionPlan) or not plan.can_apply_to(request):
        return None
    if plan.item_count - 1 != checkpoint.item_index:
        # The plan is newer than the checkpoint, which `find_plan_by_content` must replace.
        return None
    return plan


def _compute_checkpoint_key(request: RequestBody) -> bytes:
    return b"checkpoint " + compute_conversation_key({}, request)


def _find_checkpoint(request: RequestBody, lookup: CacheLookup) -> HashCheckpoint | None:
    checkpoint = lookup([_compute_checkpoint_key(request)])
    if not isinstance(checkpoint, HashCheckpoint):
        return None
    # Conversations with the same first messages share a key, so the checkpoint may belong to another conversation.
    if checkpoint.prefix_digest != _hash_raw_prefix(request, checkpoint.prefix_length):
        return None
    return checkpoint


def _create_checkpoint(request: RequestBody, item_index: int) -> HashCheckpoint | None:
    """Return a checkpoint at `item_index`, or None if the client's raw bytes for the history are unavailable."""
    prefix_length = request.history.count_bytes_before(item_index)
    if prefix_length is None:
        return None
    hasher = _hash_items(request, request.items[:item_index])
    return HashCheckpoint(item_index, hasher, prefix_length, _hash_raw_prefix(request, prefix_length))


def _hash_instructions(request: RequestBody) -> hashlib._Hash:
    api = request.api
    instructions = request.fields.get(api.history_editor.instructions_key or "")
    return hashlib.sha256(jsonio.dumps((api.name, instructions)))


def _hash_raw_prefix(request: RequestBody, prefix_length: int) -> bytes:
    """Return the digest of the instructions and the first `prefix_length` bytes of the client's raw history."""
    hasher = _hash_instructions(request)
    hasher.update(request.history.raw[:prefix_length])
    return hasher.digest()


def _hash_items(request: RequestBody, items: list[Json]) -> hashlib._Hash:
    """Return the hash state after the instructions of `request` and `items`."""
    hasher = _hash_instructions(request)
    for start in range(0, len(items), _HASH_BATCH_ITEMS):
        encoded_items = b"".join(map(jsonio.dumps, items[start : start + _HASH_BATCH_ITEMS]))
        hasher.update(_remove_cache_breakpoints(encoded_items))
    return hasher


def _compute_prefix_keys(request: RequestBody, start_index: int, hasher: hashlib._Hash) -> list[bytes]:
    """Return the key of each history prefix with at least `start_index` items, longest first.

    `hasher` must be the state after the items before `start_index`. This function updates it.
    """
    keys = [hasher.digest()]
    for item in request.history.get_items_from(start_index):
        hasher.update(_remove_cache_breakpoints(jsonio.dumps(item)))
        keys.append(hasher.digest())
    keys.reverse()
    return keys


def _remove_cache_breakpoints(encoded_items: bytes) -> bytes:
    if b'cache_control"' in encoded_items or b'cache_breakpoint"' in encoded_items:
        return _CACHE_BREAKPOINT.sub(_get_field_separator, encoded_items)
    return encoded_items


def _get_field_separator(match: re.Match[bytes]) -> bytes:
    """Return the replacement for a removed field: a comma if it was between two other fields, or else nothing."""
    if match[0].startswith(b",") and match[0].endswith(b","):
        return b","
    return b""
