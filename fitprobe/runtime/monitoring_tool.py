"""Reports raised exceptions and the calls of chosen functions through `sys.monitoring`, which replaces no method.

Without `sys.monitoring`, as on Python 3.11, or if another tool has the id, no event is reported.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

from fitprobe.runtime.error_guard import ErrorGuard
from fitprobe.runtime.step_count import StepCount
from fitprobe.runtime.user_code import get_innermost_frames, iterate_frames

TOOL_NAME = "fitprobe"
TOOL_ID = 5  # meant for an optimizer; the tracers and the snapshots use the unassigned 3 and 4
# An event costs about 0.3 microseconds. A job that raises more often than this after its imports is no longer watched.
MAX_EXCEPTION_COUNT, MAX_EXCEPTIONS_PER_SECOND = 500_000, 30_000
CALLBACK_EXIT_SECONDS = 0.001
_CALLBACK_NAMES = ("handle_raise", "handle_code_event", "handle_line_event")
_CODE_EVENT_NAMES = ("PY_START", "PY_RETURN", "LINE")


class MonitoringTool:
    def __init__(self, guard: ErrorGuard) -> None:
        self._guard = guard
        self.error_types: tuple[type, ...] = ()  # those that are reported
        self._is_open = sys.version_info >= (3, 12) and sys.monitoring.get_tool(TOOL_ID) is None
        # By id, since hashing a code object reads all of it.
        self._codes: dict[int, CodeType] = {}
        self._callbacks: dict[str, dict[int, Callable[[], None] | None]] = {name: {} for name in _CODE_EVENT_NAMES}
        self._counted_lines: dict[int, tuple[int, StepCount]] = {}
        self._is_paused = False
        self._handle_raise: Callable[..., None] | None = None
        if self._is_open:
            sys.monitoring.use_tool_id(TOOL_ID, TOOL_NAME)
            for name in _CODE_EVENT_NAMES:
                handler = self._create_line_handler() if name == "LINE" else self._create_code_handler(name)
                sys.monitoring.register_callback(TOOL_ID, getattr(sys.monitoring.events, name), handler)

    def watch_exceptions(self, on_error: Callable[[BaseException], None]) -> None:
        """Call `on_error` in each frame that one of `error_types` is raised in or passes through."""
        started_at, count, max_count = time.monotonic(), 0, MAX_EXCEPTION_COUNT

        def handle_raise(code: CodeType, offset: int, error: BaseException) -> None:
            nonlocal count, max_count
            if (count := count + 1) > max_count:
                max_count = MAX_EXCEPTION_COUNT + round(MAX_EXCEPTIONS_PER_SECOND * (time.monotonic() - started_at))
                if count > max_count and self._is_open:
                    sys.monitoring.set_events(TOOL_ID, 0)
            if issubclass(type(error), self.error_types):
                on_error(error)

        if self._is_open:
            self._handle_raise = handle_raise
            self.mute_exceptions(False)
            sys.monitoring.set_events(TOOL_ID, sys.monitoring.events.RAISE)

    def mute_exceptions(self, is_muted: bool) -> None:
        """Unlike `set_events`, replacing the callback makes Python instrument no code again."""
        if self._is_open:
            sys.monitoring.register_callback(
                TOOL_ID, sys.monitoring.events.RAISE, None if is_muted else self._handle_raise
            )

    def watch_code(self, code: CodeType, on_event: Callable[[], None], *, at_return: bool = False) -> None:
        """Call `on_event` whenever `code` starts, or returns."""
        self._set_callback(code, "PY_RETURN" if at_return else "PY_START", on_event)

    def unwatch_code(self, code: CodeType, *, at_return: bool = False) -> None:
        self._set_callback(code, "PY_RETURN" if at_return else "PY_START", None)

    def count_line(self, code: CodeType, line_number: int, counter: StepCount, on_event: Callable[[], None]) -> None:
        """Whenever the line starts, increment `counter` or, at its limit, call `on_event`. A code has one such line."""
        self._set_callback(code, "LINE", None)  # enables the lines that earlier events have disabled
        self._counted_lines[id(code)] = line_number, counter
        self._set_callback(code, "LINE", on_event)

    def call_at_next_line(self, codes: list[CodeType], on_event: Callable[[], None]) -> bool:
        """Call `on_event` once, when any line of `codes` starts. Return whether that is possible."""
        codes = [code for code in codes if not self._callbacks["LINE"].get(id(code))]

        def handle_line() -> None:
            for code in codes:
                self._set_callback(code, "LINE", None)
            on_event()

        for code in codes:
            self._counted_lines.pop(id(code), None)
            self._set_callback(code, "LINE", handle_line)
        return self._is_open and bool(codes)

    @contextmanager
    def pause_events(self) -> Iterator[bool]:
        """Report no event in the block, and yield whether no thread is still inside a callback.

        Python sends no profile event from a callback. memray would keep the frames that it finds there as it starts,
        and crash on reading them after they have returned.
        """
        if not self._is_open or _is_in_callback(sys._getframe()):
            yield not self._is_open
            return
        global_events = sys.monitoring.get_events(TOOL_ID)
        sys.monitoring.set_events(TOOL_ID, 0)
        self._set_paused(True)
        try:
            time.sleep(CALLBACK_EXIT_SECONDS)
            yield not any(map(_is_in_callback, get_innermost_frames().values()))
        finally:
            self._set_paused(False)
            if self._is_open:
                sys.monitoring.set_events(TOOL_ID, global_events)

    def close(self) -> None:
        if self._is_open:
            for code in list(self._codes.values()):
                sys.monitoring.set_local_events(TOOL_ID, code, 0)
            self._is_open = False
            self._codes.clear()
            for callbacks in self._callbacks.values():
                callbacks.clear()
            sys.monitoring.set_events(TOOL_ID, 0)
            for name in ("RAISE", *_CODE_EVENT_NAMES):
                sys.monitoring.register_callback(TOOL_ID, getattr(sys.monitoring.events, name), None)
            sys.monitoring.free_tool_id(TOOL_ID)

    def _set_callback(self, code: CodeType, event_name: str, on_event: Callable[[], None] | None) -> None:
        if self._is_open:
            self._codes[id(code)], self._callbacks[event_name][id(code)] = code, on_event
            self._update_local_events(code)

    def _update_local_events(self, code: CodeType) -> None:
        names = [name for name in _CODE_EVENT_NAMES if self._callbacks[name].get(id(code)) and not self._is_paused]
        sys.monitoring.set_local_events(TOOL_ID, code, sum(getattr(sys.monitoring.events, name) for name in names))

    def _set_paused(self, is_paused: bool) -> None:
        if self._is_open:
            self._is_paused = is_paused
            for code in list(self._codes.values()):
                self._update_local_events(code)

    def _create_code_handler(self, event_name: str) -> Callable[..., object]:
        """A step evicts the CPU caches, so each object that the handler touches costs a cache miss."""
        callbacks = self._callbacks[event_name]

        def handle_code_event(code: CodeType, position: int, returned_value: object = None) -> None:
            if on_event := callbacks.get(id(code)):
                try:
                    on_event()
                except Exception:  # entering the guard only now saves three calls in each step
                    with self._guard("watching a framework's calls"):
                        raise

        return handle_code_event

    def _create_line_handler(self) -> Callable[..., object]:
        """The latest counted line is recognized without a lookup."""
        handle_code_event = self._create_code_handler("LINE")
        counted_code, counted_line_number, counter = None, 0, StepCount()

        def handle_line_event(code: CodeType, line_number: int) -> object:
            nonlocal counted_code, counted_line_number, counter
            if code is counted_code and line_number == counted_line_number and counter.count < counter.limit:
                counter.count += 1
                return None
            if counted_line := self._counted_lines.get(id(code)):
                if line_number != counted_line[0]:
                    return sys.monitoring.DISABLE
                counted_code, (counted_line_number, counter) = code, counted_line
            return handle_code_event(code, line_number)

        return handle_line_event


def _is_in_callback(innermost_frame: FrameType) -> bool:
    codes = (frame.f_code for frame in iterate_frames(innermost_frame))
    return any(code.co_filename == __file__ and code.co_name in _CALLBACK_NAMES for code in codes)
