"""Queue the requests that wait for a rate limiter, oldest first."""

import asyncio
import bisect
from collections.abc import Iterator
from contextlib import contextmanager


class Waiter:
    """A waiter is one queued request. It sleeps until it is woken, and then checks the limiter's state again."""

    def __init__(self, queued_since: float, deadline: float) -> None:
        # This timestamp orders the queue. A rejected request reuses it to regain its position.
        self.queued_since = queued_since
        # The request leaves the queue at this time.
        self.deadline = deadline
        self._wake_event = asyncio.Event()

    def wake(self) -> None:
        self._wake_event.set()

    async def sleep(self, timeout_s: float) -> None:
        """Wait until `wake` is called or `timeout_s` has elapsed."""
        self._wake_event.clear()
        timer = asyncio.get_running_loop().call_later(timeout_s, self.wake)
        try:
            await self._wake_event.wait()
        finally:
            timer.cancel()


class WaitQueue:
    """Only the first waiter in the queue may be released. When any waiter leaves, the first one is woken."""

    def __init__(self) -> None:
        self.waiters: list[Waiter] = []

    @contextmanager
    def enqueue_waiter(self, queued_since: float, deadline: float) -> Iterator[Waiter]:
        """Keep a new waiter in the queue for the duration of the `with` block."""
        waiter = Waiter(queued_since, deadline)
        bisect.insort(self.waiters, waiter, key=lambda other: other.queued_since)
        try:
            yield waiter
        finally:
            self.waiters.remove(waiter)
            self.wake_first()

    def wake_first(self) -> None:
        if self.waiters:
            self.waiters[0].wake()

    def wake_expiring_before(self, timestamp: float) -> None:
        """Wake every waiter whose deadline is earlier than `timestamp`."""
        for waiter in self.waiters:
            if waiter.deadline < timestamp:
                waiter.wake()
