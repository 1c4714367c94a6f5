"""Run CPU-bound work without blocking the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# Parsing this many bytes takes about a millisecond. Cheaper work is not worth a thread switch.
_MAX_INLINE_COST_BYTES = 128 << 10
# Image work has its own pool, so that it cannot delay a plain retry. Each worker may hold a decoded image.
_IMAGE_POOL = ThreadPoolExecutor(max_workers=2, thread_name_prefix="images")


async def run_cpu_bound[T](cost_bytes: int, function: Callable[[], T], *, decodes_images: bool = False) -> T:
    """Call `function` inline if it is cheap, and in a worker thread otherwise.

    `cost_bytes` is the size of a JSON body that would take as long to parse as `function` takes to run.
    """
    if decodes_images:
        return await asyncio.get_running_loop().run_in_executor(_IMAGE_POOL, function)
    if cost_bytes < _MAX_INLINE_COST_BYTES:
        return function()
    return await asyncio.get_running_loop().run_in_executor(None, function)
