"""Reads the memory counters of the process, its children and its frameworks into samples."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fitprobe.adapters.base import Adapter
from fitprobe.collectors import malloc
from fitprobe.collectors.cached_counter import CachedCounter
from fitprobe.collectors.child_processes import ChildProcessCollector
from fitprobe.collectors.process_memory import ProcessMemory
from fitprobe.recording.overhead import (
    MAX_TASK_BYTES,
    MAX_TASK_BYTES_PER_BLOCK,
    MIN_PAGE_RELEASE_BYTES,
    MemoryUsage,
    ProfilerOverhead,
)
from fitprobe.recording.peak_tracker import PeakTracker
from fitprobe.recording.record_queue import RecordQueue
from fitprobe.recording.worker_channel import WorkerChannel
from fitprobe.runtime.background_thread import is_background_thread
from fitprobe.runtime.overhead_budget import Activity, OverheadBudget
from fitprobe.runtime.tuning import TUNING
from fitprobe.tracefile.schema import BYTES_PER_BLOCK, Sample, Workers
from fitprobe.tracefile.steps import Boundary
from fitprobe.tracers import tracemalloc_control


class Sampler:
    def __init__(
        self, adapters: Sequence[Adapter], record_queue: RecordQueue, channel: WorkerChannel | None, peaks: PeakTracker
    ) -> None:
        self.peaks = peaks
        self.process = ProcessMemory()
        self.budget = OverheadBudget(lambda: self.elapsed_seconds)
        self.children = ChildProcessCollector(self.budget)
        self.overhead = ProfilerOverhead()
        self._adapters, self._record_queue, self._channel = adapters, record_queue, channel
        self.started_at = time.perf_counter()
        self._peak_bytes = 0
        self._background_cpu_seconds = 0.0
        self._malloc_counter = CachedCounter(
            malloc.read_malloc_usage,
            self.budget,
            Activity.MALLOC_COUNTER,
            quick_seconds=TUNING.min_poll_seconds / 2,
            change_bytes=TUNING.min_growth_bytes // 2,
        )
        # The block count is more expensive and barely changes within a step, so it is cached while memory is flat.
        self._block_counter = CachedCounter(
            sys.getallocatedblocks,
            self.budget,
            Activity.BLOCK_COUNTER,
            quick_seconds=0,
            change_bytes=TUNING.resolution_bytes,
        )

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self.started_at

    def poll_memory_bytes(self) -> int:
        """Return resident, pool and child-process bytes, without the slower malloc and block counters."""
        return self._read_resident_bytes() + self._read_pool()[0] + self._read_children()[0]

    def take_sample(
        self, boundary: Boundary | None, steps: dict[int, int], *, warming: bool, exact: bool = False
    ) -> Sample:
        """Return a sample without writing it. With `exact`, no counter is read from its cache."""
        overhead, resident_bytes = self.overhead, self._read_resident_bytes()
        used_bytes, free_bytes = self._malloc_counter.read(resident_bytes, exact=exact)
        if boundary or exact:  # a framework's threads free the temporaries of a step just as it ends
            resident_bytes = min(resident_bytes, self.process.read_after_unmapping())
        if free_bytes < overhead.free_bytes:
            overhead.account_reused_pages(free_bytes)
        pool_bytes, pool_peak_bytes = self._read_pool()
        child_bytes, child_count = self._read_children(exact=exact)
        devices = tuple(device for adapter in self._adapters for device in adapter.list_devices())
        self.peaks.observe_devices(devices)
        return Sample(
            index=self._record_queue.sample_count,
            time=self.elapsed_seconds,
            boundary=boundary,
            steps=steps,
            resident=resident_bytes,
            peak=self._peak_bytes,
            malloc_used=used_bytes,
            malloc_free=max(0, free_bytes - overhead.free_bytes),
            blocks=self._block_counter.read(resident_bytes, exact=exact),
            pool=pool_bytes,
            pool_peak=pool_peak_bytes,
            children=child_bytes,
            child_count=child_count,
            profiler_bytes=overhead.resident_bytes,
            profiler_malloc_bytes=overhead.malloc_bytes + tracemalloc_control.get_overhead_bytes(),
            overhead_seconds=overhead.seconds,
            devices=devices,
            warming=warming,
            buffers=sum(adapter.get_buffer_bytes() for adapter in self._adapters),
            traced_seconds=overhead.traced_seconds,
            rss=self.process.rss_bytes,
            cpu_seconds=self._read_job_cpu_seconds(),
            copied_bytes=self.children.copied_bytes,
        )

    def write_sample(self, boundary: Boundary | None, steps: dict[int, int], *, warming: bool, exact: bool) -> Sample:
        """Take a sample and write it to the trace, followed by the adapters' pending records."""
        sample = self.take_sample(boundary, steps, warming=warming, exact=exact)
        self._peak_bytes = 0
        adapter_records = [adapter.drain_records(self._record_queue.sample_count) for adapter in self._adapters]
        if self.children.pop_startup_flag():
            self._record_queue.enqueue_records(Workers(0, None))
        self._record_queue.write_sample(sample, itertools.chain(*adapter_records))
        return sample

    def wait_for_queued_work(self) -> bool:
        return sum(adapter.wait_for_queued_work() for adapter in self._adapters) > 0

    @contextmanager
    def track_profiler_memory(self, get_max_retained_bytes: Callable[[], int]) -> Iterator[None]:
        """Account the memory that the block retains to the profiler."""
        before = MemoryUsage(self._read_resident_bytes(), *_read_allocator_usage(), self._read_pool()[0])
        try:
            yield
        finally:
            self.expire_counters()
            allocator_usage, pool_bytes = _read_allocator_usage(), self._read_pool()[0]
            after = MemoryUsage(self._read_after_task(before.resident_bytes), *allocator_usage, pool_bytes)
            self.overhead.account_task(before, after, get_max_retained_bytes())

    def expire_counters(self) -> None:
        self._malloc_counter.expire_value()
        self._block_counter.expire_value()

    def account_memray_pages(self, previous: Sample) -> None:
        malloc_bytes, pool_bytes = malloc.read_malloc_usage()[0], self._read_pool()[0]
        self.overhead.account_memray_pages(previous, self._read_resident_bytes(), malloc_bytes, pool_bytes)

    @contextmanager
    def release_freed_pages(self) -> Iterator[None]:
        """Release the pages that the block freed. It must run on the thread that allocated them."""
        resident_bytes, free_bytes = self._read_resident_bytes(), malloc.read_malloc_usage()[1]
        yield
        if self._read_after_task(resident_bytes) - resident_bytes > MIN_PAGE_RELEASE_BYTES:
            from fitprobe.runtime import page_release

            page_release.release_pages(self.overhead.free_bytes + malloc.read_malloc_usage()[1] - free_bytes)

    def _read_children(self, *, exact: bool = False) -> tuple[int, int]:
        if self._channel and (exact or self.children.has_children):
            for status in self._channel.receive_statuses():
                self.children.update_worker(
                    status.pid,
                    is_starting=status.is_starting,
                    profiler_bytes=status.profiler_bytes,
                    inherited_bytes=status.inherited_bytes,
                )
                if status.snapshot:
                    self._record_queue.enqueue_records(status.snapshot)
        return self.children.read(exact=exact)

    def _read_resident_bytes(self) -> int:
        resident_bytes, peak_bytes = self.process.read()
        self._observe_peak(resident_bytes, peak_bytes)
        return resident_bytes

    def _read_after_task(self, previous_bytes: int) -> int:
        """Return the resident bytes. A peak during the task is discarded, unless it is too large to be the task's."""
        resident_bytes, peak_bytes = self.process.read()
        excess_bytes = peak_bytes - previous_bytes - MAX_TASK_BYTES
        if excess_bytes > 0 and excess_bytes > MAX_TASK_BYTES_PER_BLOCK * sys.getallocatedblocks():
            self._observe_peak(resident_bytes, peak_bytes)
        return resident_bytes

    def _observe_peak(self, resident_bytes: int, peak_bytes: int) -> None:
        self._peak_bytes, profiler_bytes = max(self._peak_bytes, peak_bytes), self.overhead.resident_bytes
        self.peaks.observe_host(resident_bytes - profiler_bytes, peak_bytes - profiler_bytes)

    def _read_job_cpu_seconds(self) -> float:
        if is_background_thread():
            self._background_cpu_seconds = time.thread_time()
        return time.process_time() - self._background_cpu_seconds

    def _read_pool(self) -> tuple[int, int]:
        return max((adapter.get_pool_bytes() for adapter in self._adapters), default=(0, 0))


def _read_allocator_usage() -> tuple[int, int]:
    """Return the bytes in use, including Python's blocks and excluding tracemalloc's tables, and the free bytes."""
    used_bytes, free_bytes = malloc.read_malloc_usage()
    block_bytes = sys.getallocatedblocks() * BYTES_PER_BLOCK
    return used_bytes + block_bytes - tracemalloc_control.get_overhead_bytes(), free_bytes
