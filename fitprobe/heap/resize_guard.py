"""Prevents `ndarray.resize` from raising because of a reference that the profiler adds.

A traversal refers to containers, and so to the arrays in a container that another thread has since released. That
thread's `resize` therefore waits for the traversal to end.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from fitprobe.runtime.type_patching import patch_extension_type

WAIT_TIMEOUT_SECONDS = 60  # the waiting thread may hold a lock that the traversal needs

_RESIZE = vars(np.ndarray)["resize"]
_UNASSIGNED_TOOL_IDS = (4, 3)  # of `sys.monitoring`

_traversing_threads: set[tuple[int, int]] = set()  # process and thread ids; a forked child must not wait


@contextmanager
def delay_array_resize() -> Iterator[None]:
    """Make `ndarray.resize` in other threads wait for the end of the block."""
    with ExitStack() as exit_stack:
        exit_stack.callback(_traversing_threads.discard, key := (os.getpid(), threading.get_ident()))
        _traversing_threads.add(key)
        exit_stack.enter_context(bind_array_resize())
        if sys.version_info >= (3, 12):
            monitoring = sys.monitoring
            tool_id = next((tool_id for tool_id in _UNASSIGNED_TOOL_IDS if not monitoring.get_tool(tool_id)), None)
            if tool_id is not None:
                monitoring.use_tool_id(tool_id, "fitprobe")
                exit_stack.callback(monitoring.free_tool_id, tool_id)
                exit_stack.callback(monitoring.register_callback, tool_id, monitoring.events.CALL, None)
                exit_stack.callback(monitoring.set_events, tool_id, 0)
                monitoring.register_callback(tool_id, monitoring.events.CALL, _handle_call)
                monitoring.set_events(tool_id, monitoring.events.CALL)
        yield


@contextmanager
def bind_array_resize() -> Iterator[None]:
    """Keep `ndarray.resize` working under a trace or profile hook on Python 3.11.

    There the interpreter adds a reference to `self` to report a call of a method descriptor, but none for a method
    that is already bound.
    """
    with ExitStack() as exit_stack:
        if sys.version_info < (3, 12):
            exit_stack.enter_context(patch_extension_type(np.ndarray, "resize", _RESIZE_DESCRIPTOR))
        yield


class _ResizeDescriptor:
    def __get__(self, array: Any, owner: object = None) -> Any:
        _wait_for_traversals()
        return _call_resize if array is None else _RESIZE.__get__(array)


_RESIZE_DESCRIPTOR = _ResizeDescriptor()


def _call_resize(array: Any, /, *arguments: Any, **keywords: Any) -> None:
    """Replace the unbound `ndarray.resize`, adding no reference to `array`."""
    resize = _RESIZE.__get__(array)
    del array
    resize(*arguments, **keywords)


def _handle_call(code: object, offset: int, function: Any, first_argument: object) -> object:
    is_bound = type(function) is type(len) and function.__name__ == "resize"
    if function is not _RESIZE and not is_bound:
        return sys.monitoring.DISABLE  # type: ignore[attr-defined, unused-ignore]
    _wait_for_traversals()
    return None


def _wait_for_traversals() -> None:
    process_id, thread_id = os.getpid(), threading.get_ident()
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while time.monotonic() < deadline and (process_id, thread_id) not in _traversing_threads:
        if all(pid != process_id for pid, _ in _traversing_threads.copy()):
            return
        time.sleep(0.001)
