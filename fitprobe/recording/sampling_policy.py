"""Decides which events get a sample, so that neither overhead nor trace size grows with the number of steps.

All times are seconds since the start of the recording.
"""

from fitprobe.recording.growth_trigger import HighWaterMark
from fitprobe.runtime.overhead_budget import Activity, OverheadBudget
from fitprobe.runtime.tuning import TUNING
from fitprobe.tracefile.steps import Boundary

# Limits the memory that a trace takes: beyond this many, samples become sparser in proportion to the job's length.
MAX_DENSE_SAMPLES = 10_000
MAX_DENSE_BOUNDARIES = 256  # the same for each kind of mark or epoch; a sample takes up to 0.5 ms
SPARSE_COUNT_BITS = 6  # a later boundary is sampled if its number has only so many significant bits


def is_sampled_number(number: int) -> bool:
    """Return whether the required boundary with this number gets a sample at any speed. Logarithmically many do."""
    return number <= MAX_DENSE_BOUNDARIES or not number % (1 << number.bit_length() - SPARSE_COUNT_BITS)


class SamplingPolicy:
    def __init__(self, budget: OverheadBudget, activity: Activity) -> None:
        self.activity, self._budget = activity, budget
        self.next_poll_time = 0.0  # until then, an event between boundaries reads no counter
        self._last_sample_time = self._last_change_time = self._last_growth_time = 0.0
        self._last_sample_bytes = self._growth_bytes = self._sample_count = self._unnumbered_count = 0
        self._mark = HighWaterMark()

    def should_sample(self, now: float, memory_bytes: int) -> bool:
        """Return whether the polled `memory_bytes` call for a sample, and schedule the next poll."""
        has_changed = self._observe_memory(now, memory_bytes)
        self.next_poll_time = now + self.get_poll_interval(now)
        min_gap = 0.0 if self._sample_count < MAX_DENSE_SAMPLES else now / MAX_DENSE_SAMPLES
        return has_changed and now - self._last_sample_time >= min_gap

    def is_overdue(self, now: float) -> bool:
        """Return whether a sample is due even if memory is flat."""
        min_gap = TUNING.max_timer_seconds / 2 if self._is_unthrottled(now) else 2 * TUNING.max_timer_seconds
        return now - self._last_sample_time >= max(min_gap, now / TUNING.dense_sample_count)

    def is_sampling_calls(self, now: float) -> bool:
        """Return whether every call still gets a sample, so that a job of few calls is recorded completely."""
        return self._sample_count < TUNING.dense_sample_count and self._is_unthrottled(now)

    def should_sample_call(self, now: float) -> bool:
        return self.is_sampling_calls(now) and now >= self.next_call_time

    @property
    def next_call_time(self) -> float:
        """The earliest time at which a call gets a sample of its own."""
        return self._last_sample_time + self._get_min_interval()

    def should_sample_required(self, boundary: Boundary | None) -> bool:
        """Return whether a required event gets a sample. Each kind of step is thinned by its own count."""
        self._unnumbered_count += boundary is None
        return is_sampled_number(boundary.number if boundary else self._unnumbered_count)

    def record_sample(self, now: float, memory_bytes: int) -> None:
        self._observe_memory(now, memory_bytes)
        # Over budget, a sample replaces the scheduled poll.
        keeps_scheduled_poll = self.next_poll_time > now and self._budget.has_time(self.activity)
        new_poll_time = now + self.get_poll_interval(now)
        self.next_poll_time = min(self.next_poll_time, new_poll_time) if keeps_scheduled_poll else new_poll_time
        self._last_sample_time, self._last_sample_bytes = now, memory_bytes
        self._sample_count += 1

    def get_poll_interval(self, now: float) -> float:
        """Return an interval that grows while memory is flat. Over budget, only growth resets it."""
        reference_time = self._last_change_time if self._budget.has_time(self.activity) else self._last_growth_time
        interval = (now - reference_time) * TUNING.backoff_fraction
        return min(max(interval, self._get_min_interval()), TUNING.max_timer_seconds / 2)

    def _observe_memory(self, now: float, memory_bytes: int) -> bool:
        """Update the high-water mark, and return whether `memory_bytes` differs from the last sample."""
        self._growth_bytes += self._mark.observe_value(memory_bytes)
        if self._growth_bytes >= TUNING.resolution_bytes:
            self._growth_bytes, self._last_growth_time = 0, now
        min_change_bytes = TUNING.resolution_bytes * (1 + self._sample_count // TUNING.dense_sample_count)
        if has_changed := abs(memory_bytes - self._last_sample_bytes) >= min_change_bytes:
            self._last_change_time = now
        return has_changed

    def _is_unthrottled(self, now: float) -> bool:
        return now - self._last_growth_time < 2 * TUNING.max_timer_seconds or self._budget.has_time(self.activity)

    def _get_min_interval(self) -> float:
        return TUNING.min_poll_seconds if self._budget.has_time(self.activity) else TUNING.min_timer_seconds
