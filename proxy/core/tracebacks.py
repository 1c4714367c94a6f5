"""Break the reference cycles that exceptions create.

A traceback refers to the frames that it passed through, and their variables often refer back to the exception, through
a task, a future or a stream reader. Such a cycle would retain a request's buffers until the garbage collector runs,
which depends on the number of allocations and not on their size.
"""

import asyncio
from typing import Any


def discard_tracebacks(error: BaseException) -> None:
    """Remove the tracebacks of `error` and of every exception in its chain. Call this once `error` is handled."""
    pending_errors: list[BaseException | None] = [error]
    visited_ids = set()
    while pending_errors:
        current = pending_errors.pop()
        if current is not None and id(current) not in visited_ids:
            visited_ids.add(id(current))
            current.__traceback__ = None
            pending_errors += [current.__cause__, current.__context__]


def discard_task_traceback(task: asyncio.Task[Any]) -> None:
    """Remove the traceback that the finished `task` stores if it failed or was cancelled. This is a done callback."""
    try:
        error = task.exception()
    except asyncio.CancelledError as cancellation:
        discard_tracebacks(cancellation)
    else:
        if error:
            discard_tracebacks(error)
