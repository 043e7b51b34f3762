"""Catches fitprobe's internal errors, so that they never propagate into the job."""

import os
import traceback
from collections.abc import Callable
from types import TracebackType

from fitprobe.runtime.messages import print_message
from fitprobe.runtime.signals import is_raised_by_signal_handler
from fitprobe.tracefile.notes import Note, NoteCode


class ErrorGuard:
    """`with guard(activity):` suppresses an exception in the block, and reports the first one of each activity."""

    def __init__(self, on_note: Callable[[Note], None] = lambda note: None) -> None:
        self.on_note = on_note
        self.failed: set[str] = set()
        self._has_warned = False

    def report_error(self, note: Note) -> None:
        """Pass `note` to `on_note`, and print it if it is the first."""
        if not self._has_warned:
            self._has_warned = True
            print_message(f"{note} Training goes on.")
        self.on_note(note)

    def __call__(self, activity: str) -> "_GuardContext":
        return _GuardContext(self, activity)


class _GuardContext:
    def __init__(self, guard: ErrorGuard, activity: str) -> None:
        self._guard, self._activity = guard, activity

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, error_traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or is_raised_by_signal_handler(error_traceback):
            return False
        if self._activity not in self._guard.failed:
            self._guard.failed.add(self._activity)
            # The exception's message is omitted, because it can contain user data.
            frame, line_number = list(traceback.walk_tb(error_traceback))[-1]
            location = f"{os.path.basename(frame.f_code.co_filename)}:{line_number}"
            self._guard.report_error(Note(NoteCode.INTERNAL_ERROR, (self._activity, type(error).__name__, location)))
        return True
