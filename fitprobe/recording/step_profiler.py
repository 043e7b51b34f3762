"""Follows malloc's bytes in use during the second training step on the host.

Resident memory also has the free pages between small blocks, so it overstates what a larger batch would need.
"""

import time

from fitprobe.collectors import malloc
from fitprobe.recording.peak_tracker import PeakTracker
from fitprobe.tracefile.peak_records import Stage, Workload
from fitprobe.tracefile.schema import Sample

MAX_GAP_FRACTION = 0.08  # of the step; its peak may lie in a longer gap between two polls, as on a busy machine
MAX_POLL_COUNT = 2_000


class StepProfiler:
    def __init__(self, peaks: PeakTracker) -> None:
        self.is_requested = self.is_active = False
        self._peaks, self._has_run = peaks, False
        self._first_step = self._poll_count = self._max_bytes = 0
        self._started_at = self._poll_seconds = self._polled_at = self._max_gap_seconds = 0.0

    @property
    def poll_interval(self) -> float:
        elapsed_seconds = time.perf_counter() - self._started_at
        return max(malloc.get_poll_interval(self._poll_seconds), elapsed_seconds / (MAX_POLL_COUNT / 10))

    def poll_memory(self) -> None:
        start_time = time.perf_counter()
        self._max_gap_seconds = max(self._max_gap_seconds, start_time - max(self._polled_at, self._started_at))
        used_bytes, self._polled_at = malloc.read_malloc_usage()[0], start_time
        self._poll_count, self._poll_seconds = self._poll_count + 1, time.perf_counter() - start_time
        self.is_active &= self._poll_count < MAX_POLL_COUNT
        if used_bytes > self._max_bytes and self._peaks.find_position().stage not in (None, Stage.UPDATE):
            self._max_bytes = used_bytes

    def observe_hook_sample(self, sample: Sample) -> Workload | None:
        """Start after the first step, and return the result after the next one."""
        step = sample.sum_step_counts()
        if self.is_active and step > self._first_step:
            self.is_active = False
            size_bytes = self._max_bytes - malloc.read_malloc_usage()[0]
            step_seconds = time.perf_counter() - self._started_at
            if self._poll_count and self._max_gap_seconds <= MAX_GAP_FRACTION * step_seconds and size_bytes > 0:
                return Workload(malloc_step_bytes=size_bytes, is_addition=True)
        elif not self.is_requested:
            self._first_step = self._first_step if self.is_active else step
        elif step > self._first_step and not self._has_run:
            self._has_run, self._first_step, self._started_at = True, step, time.perf_counter()
            self.is_active = bool(sample.malloc_used) and not sample.devices and not sample.pool_peak
        return None
