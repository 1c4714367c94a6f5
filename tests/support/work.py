"""This module measures work by counting executed lines, which unlike CPU time is the same in every run."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import proxy

_PACKAGE_DIRECTORY = str(Path(proxy.__file__).parent)


@dataclass
class WorkCounter:
    line_count: int = 0


@contextmanager
def count_work():
    """Yield a `WorkCounter` of the lines of the `proxy` package that the current thread executes in the block.

    A line counts again for each iteration of a loop or a comprehension.
    """
    counter = WorkCounter()

    def trace_frame(frame, event, _argument):
        if event == "line":
            counter.line_count += 1
        return trace_frame if frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY) else None

    previous_trace_function = sys.gettrace()
    sys.settrace(trace_frame)
    try:
        yield counter
    finally:
        sys.settrace(previous_trace_function)
