"""Sources of line and return events for selected code objects: `sys.monitoring`, or `sys.settrace` on Python 3.11."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CodeType, FrameType
from typing import Any
from weakref import WeakValueDictionary

from fitprobe.runtime.monitoring_tool import TOOL_NAME
from fitprobe.runtime.user_code import get_innermost_frames, iterate_frames

TOOL_ID = 3  # CPython leaves 3 and 4 unassigned, and `heap.resize_guard` prefers 4
TOOL_ID_COUNT = 6

CodeFilter = Callable[[CodeType], bool]
EventHandler = Callable[[FrameType, str], None]  # takes an event name of `sys.settrace`, such as "line" or "return"


class MonitoringEventSource:
    """Reports the events of all threads. Only the code objects that `is_target` accepts get line instrumentation."""

    def __init__(self, is_target: CodeFilter, on_event: EventHandler) -> None:
        self._is_target, self._on_event = is_target, on_event
        self._target_codes: WeakValueDictionary[int, CodeType] = WeakValueDictionary()  # by id: code compares by value
        self._cleanup = ExitStack()

    @staticmethod
    def is_available() -> bool:
        return sys.monitoring.get_tool(TOOL_ID) is None and sys.gettrace() is None and threading.gettrace() is None

    def start(self) -> None:
        monitoring, events = sys.monitoring, sys.monitoring.events
        callbacks: dict[int, Callable[..., object]] = {
            events.PY_START: self._handle_start,
            events.PY_RESUME: self._handle_start,
            events.PY_THROW: self._handle_start,
            events.LINE: self._handle_line,
            events.JUMP: self._handle_jump,
            events.PY_RETURN: self._handle_return,
            events.PY_YIELD: self._handle_return,
            events.PY_UNWIND: self._handle_return,
        }
        with ExitStack() as cleanup:
            monitoring.use_tool_id(TOOL_ID, TOOL_NAME)
            cleanup.callback(monitoring.free_tool_id, TOOL_ID)  # before Python 3.14 this clears no event or callback
            cleanup.callback(self._remove_instrumentation)
            for event, callback in callbacks.items():
                cleanup.callback(monitoring.register_callback, TOOL_ID, event, None)
                monitoring.register_callback(TOOL_ID, event, callback)
            monitoring.set_events(TOOL_ID, events.PY_START | events.PY_RESUME | events.PY_THROW | events.PY_UNWIND)
            for innermost_frame in get_innermost_frames().values():
                for frame in iterate_frames(innermost_frame):
                    self._handle_start(frame.f_code)
            self._cleanup = cleanup.pop_all()

    def stop(self) -> None:
        self._cleanup.close()

    def _remove_instrumentation(self) -> None:
        sys.monitoring.set_events(TOOL_ID, 0)
        while self._target_codes:
            sys.monitoring.set_local_events(TOOL_ID, self._target_codes.popitem()[1], 0)

    def _handle_start(self, code: CodeType, *_: object) -> None:
        # Never returns `DISABLE`: that would persist into the next tracer, which has other targets.
        if self._is_target(code) and id(code) not in self._target_codes:
            events = sys.monitoring.events
            self._target_codes[id(code)] = code
            with suppress(ValueError):  # another thread has called `stop` and freed the tool id
                sys.monitoring.set_local_events(
                    TOOL_ID, code, events.LINE | events.JUMP | events.PY_RETURN | events.PY_YIELD
                )

    def _handle_line(self, code: CodeType, line_number: int) -> None:
        if id(code) in self._target_codes:
            self._on_event(sys._getframe(1), "line")

    def _handle_jump(self, code: CodeType, source_offset: int, target_offset: int) -> None:
        """Report each iteration of a loop on one line, for which there is no `LINE` event."""
        if target_offset < source_offset and id(code) in self._target_codes:
            frame = sys._getframe(1)
            if any(start <= target_offset < end and line == frame.f_lineno for start, end, line in code.co_lines()):
                self._on_event(frame, "line")

    def _handle_return(self, code: CodeType, *_: object) -> None:
        if id(code) in self._target_codes:
            self._on_event(sys._getframe(1), "return")


class TraceHookEventSource:
    """Reports the events of the current thread and of threads that start later."""

    def __init__(self, is_target: CodeFilter, on_event: EventHandler) -> None:
        self._is_target, self._on_event = is_target, on_event
        self._is_active = False

    @classmethod
    def is_available(cls) -> bool:
        trace_hook = sys.gettrace()
        return (trace_hook is None or cls.is_profiler_hook(trace_hook)) and threading.gettrace() is None

    @classmethod
    def is_profiler_hook(cls, trace_hook: object) -> bool:
        return isinstance(getattr(trace_hook, "__self__", None), cls)

    def start(self) -> None:
        self._is_active = True
        for frame in iterate_frames():
            if self._is_target(frame.f_code):
                frame.f_trace = self._handle_frame_event
        threading.settrace(self._handle_call)
        sys.settrace(self._handle_call)

    def stop(self) -> None:
        """Remove the current thread's hook. Every other thread removes its hook at its next function call."""
        self._is_active = False
        if threading.gettrace() == self._handle_call:
            threading.settrace(None)
        self._remove_thread_hook()

    def _remove_thread_hook(self) -> None:
        if sys.gettrace() == self._handle_call:
            sys.settrace(None)
        for frame in iterate_frames():
            if frame.f_trace == self._handle_frame_event:
                frame.f_trace = None

    def _handle_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if not self._is_active:
            self._remove_thread_hook()
            return None
        return self._handle_frame_event if self._is_target(frame.f_code) else None

    def _handle_frame_event(self, frame: FrameType, event: str, argument: object) -> Any:
        self._on_event(frame, event)
        return self._handle_frame_event if self._is_active else None


if sys.version_info >= (3, 12):
    LineEventSource = MonitoringEventSource
else:
    LineEventSource = TraceHookEventSource


def is_monitoring_tool_active() -> bool:
    """Return whether a debugger, coverage tool or profiler uses `sys.monitoring`, as cProfile does from Python 3.12."""
    if sys.version_info < (3, 12):
        return False
    return any(sys.monitoring.get_tool(tool_id) not in (None, TOOL_NAME) for tool_id in range(TOOL_ID_COUNT))
