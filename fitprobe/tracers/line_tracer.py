"""Tracers that handle line events in user code."""

import sys
import threading
from types import CodeType, FrameType

from fitprobe.runtime.signals import is_raised_by_signal_handler
from fitprobe.tracefile.schema import Allocation
from fitprobe.tracers.line_events import LineEventSource, TraceHookEventSource, is_monitoring_tool_active

Line = tuple[str, int]  # file name and line number


class LineEventTracer:
    """Base class that passes the events of target code to a subclass, and defers the subclass's errors to `close`."""

    def __init__(self) -> None:
        self.lines: set[Line] = set()
        self._is_active = True
        self._error_name = ""
        self._event_source: LineEventSource | None = LineEventSource(self._should_trace, self._dispatch_event)
        self._event_source.start()

    @staticmethod
    def is_possible() -> bool:
        """Return False while a debugger, a coverage tool or another line event tracer is active."""
        return LineEventSource.is_available() and not is_monitoring_tool_active()

    @staticmethod
    def get_required_bytes() -> int:
        return 0

    def is_full(self) -> bool:
        return bool(self._error_name)

    def close(self) -> list[Allocation]:
        self.discard_state()
        if self._error_name:
            raise RuntimeError(f"a line event handler raised {self._error_name}")
        return []

    def discard_state(self) -> None:
        """Stop tracing. Safe on any thread."""
        self._is_active = False
        event_source, self._event_source = self._event_source, None  # breaks the reference cycle with the source
        if event_source is not None:
            event_source.stop()

    def _is_target(self, code: CodeType) -> bool:
        raise NotImplementedError

    def _handle_event(self, frame: FrameType, event: str) -> None:
        """Handle one event in target code."""
        raise NotImplementedError

    def _find_user_frame(self, frame: FrameType | None) -> FrameType | None:
        """Return the innermost frame of target code, from `frame` outwards."""
        while frame is not None and not self._is_target(frame.f_code):
            frame = frame.f_back
        return frame

    def _should_trace(self, code: CodeType) -> bool:
        try:
            return self._is_active and self._is_target(code)
        except Exception as error:  # noqa: BLE001  # reported by `close`
            self._record_error(error)
            return False

    def _dispatch_event(self, frame: FrameType, event: str) -> None:
        if self._is_active:
            try:
                self._handle_event(frame, event)
            except Exception as error:  # noqa: BLE001  # reported by `close`
                self._record_error(error)

    def _record_error(self, error: Exception) -> None:
        """Deactivate the tracer, since an exception from a handler would propagate into the job's line.

        Only the type name is stored, because the exception references frames.
        """
        if is_raised_by_signal_handler(error.__traceback__):
            raise error
        if self._is_active:  # otherwise another thread has just closed the tracer and its file
            self._is_active, self._error_name = False, type(error).__name__


class LineTracer(LineEventTracer):
    """Records in `lines` which of `target_lines` are executed."""

    tool = "line events"

    def __init__(self, target_lines: set[Line]) -> None:
        self._target_lines = target_lines
        self._target_files = {filename for filename, _ in target_lines}
        super().__init__()

    def _is_target(self, code: CodeType) -> bool:
        return code.co_filename in self._target_files and any(
            (code.co_filename, line_number) in self._target_lines for *_, line_number in code.co_lines()
        )

    def _handle_event(self, frame: FrameType, event: str) -> None:
        if event == "line" and (line := (frame.f_code.co_filename, frame.f_lineno)) in self._target_lines:
            self.lines.add(line)


def join_active_tracer() -> None:
    """On Python 3.11, trace the current thread too: `threading.settrace` omits threads that native code starts."""
    if TraceHookEventSource.is_profiler_hook(trace_hook := threading.gettrace()) and sys.gettrace() is None:
        sys.settrace(trace_hook)
