"""This module provides an event loop that has real sockets and a fake clock.

When the loop would block until its next timer, it polls the sockets briefly instead. If no socket is ready and no
executor job is running, it advances the clock to that timer. A test of a ten-minute timeout thus takes milliseconds.
"""

import asyncio
import fcntl
import selectors
import sys
from contextlib import suppress

_START_TIME_S = 1000.0
_EXECUTOR_POLL_TIMEOUT_S = 0.05
# The clock advances by up to this much without waiting for data in transit.
_MAX_UNPOLLED_ADVANCE_S = 0.05
_LOOPBACK_POLL_TIMEOUT_S = 0.002
# Before the clock advances by more than this, the loop also checks the kernel's send queues.
_MAX_UNCHECKED_ADVANCE_S = 20
# A large body can wait this long for a delayed TCP acknowledgment on a busy machine.
_UNSENT_DATA_POLL_TIMEOUT_S = 0.3
# This Linux ioctl returns the number of unsent bytes in a socket's send queue.
_SIOCOUTQNSD = 0x894B


class FakeClockLoop(asyncio.SelectorEventLoop):
    """This event loop advances its clock to the next timer whenever no I/O or executor job is pending."""

    def __init__(self):
        self._time_s = _START_TIME_S
        self._executor_job_count = 0
        selector = selectors.DefaultSelector()
        self._descriptors = selector.get_map()
        self._select = selector.select
        selector.select = self._select_or_advance_clock
        super().__init__(selector)

    def time(self):
        return self._time_s

    def run_in_executor(self, executor, func, *args):
        job = super().run_in_executor(executor, func, *args)
        self._executor_job_count += 1
        job.add_done_callback(self._record_job_completion)
        return job

    def _record_job_completion(self, _job):
        self._executor_job_count -= 1

    def _select_or_advance_clock(self, timeout):
        """Return the ready I/O events. If there are none, advance the clock by `timeout` seconds."""
        if timeout is None or timeout <= 0:
            return self._select(timeout)
        if self._executor_job_count or self._executor_shutdown_called:
            return self._select(_EXECUTOR_POLL_TIMEOUT_S)
        events = self._poll_sockets(timeout)
        if not events:
            self._time_s += timeout
        return events

    def _poll_sockets(self, advance_s):
        """Return the ready I/O events, waiting longer in real time for a larger `advance_s`."""
        if advance_s <= _MAX_UNPOLLED_ADVANCE_S:
            return self._select(0)
        events = self._select(_LOOPBACK_POLL_TIMEOUT_S)
        if events or advance_s <= _MAX_UNCHECKED_ADVANCE_S:
            return events
        if any(_has_unsent_bytes(descriptor) for descriptor in self._descriptors):
            return self._select(_UNSENT_DATA_POLL_TIMEOUT_S)
        return []


def _has_unsent_bytes(descriptor):
    if sys.platform != "linux":
        return False
    with suppress(OSError):  # The descriptor is not a TCP connection.
        packed_byte_count = fcntl.ioctl(descriptor, _SIOCOUTQNSD, bytes(4))
        return any(packed_byte_count)
    return False
