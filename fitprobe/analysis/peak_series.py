"""Locates the peak of one memory space, and tells what lasts around it from what a step allocates and frees."""

from functools import cached_property
from itertools import pairwise

import numpy as np
from msgspec.structs import asdict, replace

from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.native_memory import measure_free_resident_bytes
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.analysis.timeline import Floats
from fitprobe.tracefile.peak_records import HOST, Peak, Workload
from fitprobe.tracefile.reader import Trace
from fitprobe.tracefile.schema import Sample
from fitprobe.tracefile.steps import STEP_IDS, BoundaryKind, Step


def get_host_peak_bytes(sample: Sample) -> int:
    """Return the most that the job has used since the previous sample."""
    return max(sample.peak - sample.profiler_bytes, sample.footprint - sample.children) + sample.children


def get_usable_host_bytes(trace: Trace) -> int:
    """Return the part of the limit that other processes had left to the job when it began."""
    return min(trace.start.limit, trace.start.headroom + trace.samples[0].footprint)


def merge_workloads(records: list[Workload]) -> list[Workload]:
    """Return one workload for each record that is no addition, with the sizes that its additions give."""
    workloads: list[Workload] = []
    for record in records:
        if record.is_addition and workloads:
            known = {name: value for name, value in asdict(record).items() if value and name != "sample"}
            workloads[-1] = replace(workloads[-1], **known)
        else:
            workloads.append(record)
    return workloads


class PeakSeries:
    def __init__(self, context: AnalysisContext, name: str) -> None:
        self.context, self.name, timeline = context, name, context.timeline
        self.is_host = name == HOST
        self._workloads = merge_workloads(context.trace.get_records(Workload))
        # A compiled step runs and frees its buffers asynchronously, so its hook can precede its end.
        is_compiled = any(workload.step_bytes for workload in self._workloads)
        self._asynchronous_indexes = [
            sample.index
            for sample in timeline.samples
            if sample.boundary
            and sample.is_at(BoundaryKind.STEP)
            and (is_compiled or sample.boundary.step_id == STEP_IDS[Step.JIT_CALL])
        ]
        if self.is_host:
            self.peaks = timeline.get_column(get_host_peak_bytes)
            self.reserve: Floats = np.add(*measure_free_resident_bytes(timeline))
            self.in_use: Floats = timeline.footprint - self.reserve
            self._exclude_pending_releases()
        else:
            self.in_use = timeline.get_device_bytes(name)
            peaks = timeline.get_column(
                lambda sample: sum(device.peak for device in sample.devices if device.name == name)
            )
            # The counter is a high-water mark, which may be older than the trace.
            self.peaks = np.maximum(self.in_use, np.where(np.diff(peaks, prepend=peaks[0]) > 0, peaks, 0))
            self.reserve = np.zeros(len(peaks))
        self.index = int(self.peaks.argmax())
        self.bytes = max(0, round(self.peaks[self.index]))
        self.records = [record for record in context.trace.get_records(Peak) if record.memory_space == name]

    def _exclude_pending_releases(self) -> None:
        """malloc counts a release on another thread before the pages are unmapped."""
        timeline, indexes = self.context.timeline, self._asynchronous_indexes
        if self._workloads and timeline.samples[0].malloc_used and indexes:
            # The last step may be counted only at the end of the block.
            indexes = [*indexes, timeline.last_index] if timeline.samples[-1].is_at(BoundaryKind.END) else indexes
            first = next((workload for workload in self._workloads if workload.step_bytes), self._workloads[0])
            start = min(first.sample, timeline.last_index)
            allocated = timeline.live + timeline.get_column(lambda sample: sample.children)
            max_bytes = self.in_use[start] + np.maximum(allocated[indexes] - allocated[start], 0)
            self.in_use[indexes] = np.minimum(self.in_use[indexes], max_bytes)

    @cached_property
    def record(self) -> Peak | None:
        """The best record of the peak. Later steps often add a little, at no particular line."""
        children = self.context.trace.samples[self.index].children if self.is_host else 0
        min_bytes = (self.bytes - children) * (1 - THRESHOLDS.negligible_fraction)
        candidates = [record for record in self.records if record.bytes >= min_bytes and record.location]
        best = max(candidates, key=lambda record: (record.stage is not None, record.bytes), default=None)
        # Otherwise the last record, if the peak was then still building up.
        min_bytes = (self.bytes - children) * (1 - THRESHOLDS.significant_fraction)
        recent = [
            record for record in self.records if record.bytes >= min_bytes and 0 <= self.index - record.sample <= 1
        ]
        return best or next((record for record in reversed(recent) if record.location), None)

    @cached_property
    def workload(self) -> Workload | None:
        """The workload that was running at the peak, or else the first one."""
        earlier = (workload for workload in reversed(self._workloads) if workload.sample <= self.index)
        return next(earlier, next(iter(self._workloads), None))

    @cached_property
    def training_workload(self) -> Workload | None:
        """The workload at the peak if it trains, or else the largest that does."""
        candidates = [
            workload for workload in (self.workload, *self._workloads) if workload and workload.gradient_bytes
        ]
        return candidates[0] if candidates else self.workload

    def has_model(self, workload: Workload | None) -> bool:
        """Return whether the steps of `workload` run here: on the devices that can hold its weights, else the host."""
        if workload is None:
            return False
        min_bytes = THRESHOLDS.significant_fraction * workload.weight_bytes
        names = {
            device.name for sample in self.context.trace.samples for device in sample.devices if device.peak > min_bytes
        }
        return self.name in (names or {HOST})

    @cached_property
    def step_end_indexes(self) -> list[int]:
        """The samples between two steps."""
        samples = self.context.trace.samples
        indexes = [index for index, sample in enumerate(samples) if sample.is_at(BoundaryKind.STEP)]
        asynchronous_indexes = set(self._asynchronous_indexes)
        for position, (index, next_index) in enumerate(pairwise([*indexes, len(samples)])):
            if index in asynchronous_indexes:  # it has ended at the next minimum
                indexes[position] += int(self.in_use[index:next_index].argmin())
        return indexes

    def find_steady_index(self, workload: Workload) -> int | None:
        """Return a sample between steps at which the optimizer has its state, or None if no step has completed."""
        later = [index for index in self.step_end_indexes if index > workload.sample]
        if later:
            return later[workload.keeps_gradients and len(later) > 1]
        samples = self.context.trace.samples
        has_failed = any(sample.is_at(BoundaryKind.OUT_OF_MEMORY) for sample in samples) or not self.context.is_complete
        # A jitted function has no hook. Its state exists, and it is compiled, when its workload is recorded.
        return workload.sample if workload.step_bytes and not has_failed else None

    def measure_level(self, index: int, *, is_in_step: bool) -> float:
        """Return the bytes in use around the sample `index` that are not temporary."""
        later_workloads = [workload.sample for workload in self._workloads if workload.sample > index]
        earlier = [end for end in self.step_end_indexes if end < index][-1:]
        later = [end for end in self.step_end_indexes if end >= index][:1]
        if is_in_step:
            starts = [workload.sample for workload in self._workloads if workload.sample <= index][-1:]
            return float(self.in_use[[*earlier, *later, *starts] or [0]].max())
        last_index = min([*later, *later_workloads, len(self.in_use) - 1])
        return float(max(self.in_use[index : last_index + 1].min(), self.in_use[earlier or [0]][0]))
