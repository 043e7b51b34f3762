"""A counter that walks the heap, and so takes longer the larger and the more fragmented that is."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

from fitprobe.runtime.overhead_budget import Activity, OverheadBudget
from fitprobe.runtime.tuning import TUNING

T = TypeVar("T")


class CachedCounter(Generic[T]):
    """Repeats the read if it is quick, if resident memory has changed by `change_bytes`, or if the budget allows.

    A value also expires with age, since a leak that fills free pages changes no resident size.
    """

    def __init__(
        self,
        read_value: Callable[[], T],
        budget: OverheadBudget,
        activity: Activity,
        *,
        quick_seconds: float,
        change_bytes: int,
    ) -> None:
        self._read_value, self._budget, self._activity = read_value, budget, activity
        self._quick_seconds, self._change_bytes = quick_seconds, change_bytes
        self._is_expired, self._is_quick, self._resident_bytes = True, False, 0
        self._expiry_time = 0.0

    def expire_value(self) -> None:
        self._is_expired = True

    def read(self, resident_bytes: int, *, exact: bool) -> T:
        now = self._budget.clock()
        self._is_expired |= now > self._expiry_time
        has_changed = abs(resident_bytes - self._resident_bytes) > self._change_bytes
        if exact or has_changed or self._is_expired or self._is_quick or self._budget.has_time(self._activity):
            with self._budget.charge_time(self._activity):
                start_time = time.thread_time()
                self._value, self._resident_bytes, self._is_expired = self._read_value(), resident_bytes, False
                max_age_seconds = now * TUNING.backoff_fraction / TUNING.outlier_ratio
                self._expiry_time = now + max(max_age_seconds, TUNING.max_timer_seconds)
                self._is_quick = time.thread_time() - start_time < self._quick_seconds
        return self._value
