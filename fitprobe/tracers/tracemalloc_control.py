"""Starts tracemalloc so that it can be stopped safely, and yields it to a job that starts it too."""

import _tracemalloc
import ctypes
import tracemalloc
from collections import deque
from functools import partial
from operator import call
from typing import Any

_RAW_DOMAIN = 0

is_tracing = _tracemalloc.is_tracing


def start(frames: int) -> None:
    """Start tracemalloc without its hook on raw allocations. Python's and numpy's memory is still traced.

    Stopping tracemalloc crashes a native thread that waits for the GIL inside that hook, so the hook is removed
    within the same C call that installs it.
    """
    raw_allocator = (ctypes.c_void_p * 5)()
    calls = [
        partial(ctypes.pythonapi.PyMem_GetAllocator, _RAW_DOMAIN, raw_allocator),
        partial(_tracemalloc.start, frames),
        partial(ctypes.pythonapi.PyMem_SetAllocator, _RAW_DOMAIN, raw_allocator),
        partial(vars(tracemalloc).update, start=_start_user_tracing, is_tracing=_is_user_tracing),
    ]
    deque(map(call, calls), 0)


def stop() -> None:
    """Stop tracemalloc if `start` started it."""
    if is_started_by_profiler():
        _tracemalloc.stop()
        vars(tracemalloc).update(start=_tracemalloc.start, is_tracing=is_tracing)


def is_started_by_profiler() -> bool:
    return tracemalloc.start is _start_user_tracing


def get_traced_bytes() -> int:
    return tracemalloc.get_traced_memory()[0]


def get_overhead_bytes() -> int:
    """Estimate tracemalloc's memory. Its own counter omits the block behind each table entry, and malloc's headers."""
    return tracemalloc.get_tracemalloc_memory() * 9 // 5 if is_tracing() else 0


def _start_user_tracing(*arguments: Any) -> None:
    """Restart tracemalloc for the job, which would otherwise read fitprobe's traces and lose its own at `stop`."""
    stop()
    _tracemalloc.start(*arguments)


def _is_user_tracing() -> bool:
    return is_tracing() and not is_started_by_profiler()
