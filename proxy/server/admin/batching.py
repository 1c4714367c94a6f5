"""Iterate over a long list without blocking the requests that share the event loop."""

import asyncio
from collections.abc import AsyncIterator

_BATCH_SIZE = 200


async def iterate_in_batches[T](items: list[T]) -> AsyncIterator[list[T]]:
    """Yield consecutive slices of `items`, and let other tasks run after each slice."""
    for start in range(0, len(items), _BATCH_SIZE):
        yield items[start : start + _BATCH_SIZE]
        await asyncio.sleep(0)
