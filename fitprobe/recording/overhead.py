"""Accounts for the profiler's own time and memory, so that analysis can subtract them from the samples."""

from typing import NamedTuple

from fitprobe.tracefile.schema import Sample
from fitprobe.units import KB, MB

# Limits on the memory that is accounted to the profiler, since other threads allocate during its tasks.
MAX_MEMRAY_BYTES = 24 * MB
MAX_BYTES_PER_MODULE = 100 * KB  # that a snapshot imports; those of numpy and scipy take about half of it
MAX_TRACER_BYTES = 2 * MB  # its modules or its result; the timer can start it while the job allocates
MAX_SNAPSHOT_BYTES = MB // 2
MAX_BASELINE_BYTES, MAX_BASELINE_BYTES_PER_BLOCK = 8 * MB, 10  # the index that the first full-heap snapshot builds
MAX_TASK_BYTES, MAX_TASK_BYTES_PER_BLOCK = 64 * MB, 150  # what a snapshot takes while it runs
MIN_PAGE_RELEASE_BYTES = 8 * MB  # less resident growth is not worth releasing to the operating system


class MemoryUsage(NamedTuple):
    resident_bytes: int
    used_bytes: int  # by malloc and Python's allocator
    free_bytes: int  # in malloc's free lists
    pool_bytes: int


class ProfilerOverhead:
    def __init__(self) -> None:
        self.seconds = 0.0  # spent in the profiler
        self.traced_seconds = 0.0  # spent in user code under an active tracer
        self.resident_bytes = 0
        self.malloc_bytes = self._memray_bytes = 0
        self.free_bytes = 0  # freed by the profiler, and still in malloc's free lists

    def account_traced_time(self, previous: Sample, now: float) -> None:
        self.traced_seconds += max(0.0, now - previous.time - (self.seconds - previous.overhead_seconds))

    def account_reused_pages(self, total_free_bytes: int) -> None:
        """Transfer to the user's program the pages that the profiler freed and malloc has since reused."""
        reused_bytes, self.free_bytes = self.free_bytes - total_free_bytes, total_free_bytes
        self.resident_bytes = max(min(self.resident_bytes, self.malloc_bytes), self.resident_bytes - reused_bytes)

    def account_task(self, before: MemoryUsage, after: MemoryUsage, max_retained_bytes: int) -> None:
        """Add the memory that a profiler task retained. It is capped, since other threads allocate meanwhile."""
        allocated_bytes = max(0, after.used_bytes - before.used_bytes)
        retained_bytes = min(allocated_bytes, max_retained_bytes)
        other_thread_bytes = max(allocated_bytes - retained_bytes, after.pool_bytes - before.pool_bytes)
        self.malloc_bytes += retained_bytes
        resident_growth_bytes = after.resident_bytes - before.resident_bytes - other_thread_bytes
        if resident_growth_bytes < 0:  # as far as other threads have freed memory, the pages were theirs
            resident_growth_bytes = min(0, resident_growth_bytes + max(0, before.used_bytes - after.used_bytes))
        resident_bytes = self.resident_bytes + max(resident_growth_bytes, -self.resident_bytes // 2)
        if before.used_bytes:
            # Where freed pages are released, few stay with the profiler, and the user's program soon reuses those.
            max_resident_bytes = max(self.resident_bytes, 2 * self.malloc_bytes + MIN_PAGE_RELEASE_BYTES)
            resident_bytes = min(resident_bytes, max_resident_bytes)
        self.resident_bytes = resident_bytes
        self.free_bytes = max(0, self.free_bytes + after.free_bytes - before.free_bytes)

    def account_memray_pages(self, previous: Sample, resident_bytes: int, malloc_bytes: int, pool_bytes: int) -> None:
        """Add the resident growth since `previous` that no allocator explains: memray's pages bypass malloc."""
        allocated_bytes = max(0, malloc_bytes - previous.malloc_used) + max(0, pool_bytes - previous.pool)
        accounted_bytes = self.resident_bytes - previous.profiler_bytes
        memray_bytes = resident_bytes - previous.resident - allocated_bytes - accounted_bytes
        added_bytes = min(max(memray_bytes, 0), MAX_MEMRAY_BYTES - self._memray_bytes) if malloc_bytes else 0
        self.resident_bytes, self._memray_bytes = self.resident_bytes + added_bytes, self._memray_bytes + added_bytes
