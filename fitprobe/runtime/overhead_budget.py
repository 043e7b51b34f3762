"""The one time budget for optional recording work. It never decides a snapshot."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum, auto

from fitprobe.runtime.tuning import TUNING


class Activity(IntEnum):
    HOOK_SAMPLES = auto()
    TIMER_SAMPLES = auto()
    MALLOC_COUNTER = auto()
    BLOCK_COUNTER = auto()
    CHILD_SEARCH = auto()
    CHILD_SCAN = auto()


class OverheadBudget:
    def __init__(self, clock: Callable[[], float], cpu_clock: Callable[[], float] = time.thread_time) -> None:
        """`clock` returns the seconds since the recording started, and `cpu_clock` the thread's CPU seconds."""
        self.clock, self._cpu_clock = clock, cpu_clock
        self._total_seconds = 0.0
        self._seconds_by_activity = dict.fromkeys(Activity, 0.0)

    def has_time(self, activity: Activity) -> bool:
        """Return whether `activity` has used less than is still unspent, or less than an equal share.

        So no activity can starve another.
        """
        limit_seconds = TUNING.overhead_base_seconds + TUNING.overhead_fraction * self.clock()
        share_seconds = limit_seconds / len(self._seconds_by_activity)
        return self._seconds_by_activity[activity] < max(limit_seconds - self._total_seconds, share_seconds)

    @contextmanager
    def charge_time(self, activity: Activity) -> Iterator[None]:
        """Charge the CPU time of the block to `activity`, except for what nested blocks charge."""
        start_offset = self._cpu_clock() - self._total_seconds
        yield
        seconds = self._cpu_clock() - self._total_seconds - start_offset
        self._seconds_by_activity[activity] += seconds
        self._total_seconds += seconds
