"""The input of the rules: one job's measurements, and what earlier rules have claimed of them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fitprobe.analysis.growth import Growth, History
from fitprobe.analysis.memory_spaces import MemorySpaces, measure_memory_spaces
from fitprobe.analysis.native_memory import NativeMemorySeries, measure_native_memory
from fitprobe.analysis.phases import Phase, list_phases
from fitprobe.analysis.results import Cause, Finding, FindingKind
from fitprobe.analysis.retainer_growth import RetainerGrowth, find_retainer_growths
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.analysis.timeline import SECOND, Floats, Timeline
from fitprobe.tracefile.labels import NativeFrame
from fitprobe.tracefile.reader import Trace
from fitprobe.tracefile.schema import Allocation, End, MemoryKind, Model, RootKind, Snapshot, Versions, Window
from fitprobe.trend import OUTLIER_FACTOR, REPEAT_FACTOR, TrendStatus

_INTERPRETER_SYMBOL = re.compile(r"_?Py|(list|set|dict)_?\w*resize")


def _is_interpreter_frame(frame: NativeFrame | None) -> bool:
    return frame is not None and (bool(_INTERPRETER_SYMBOL.match(frame.symbol)) or frame.library.endswith("object.c"))


def _list_significant_allocations(window: Window) -> list[Allocation]:
    # memray also records the allocations of Python objects, which the snapshots already account for.
    allocations = [
        allocation for allocation in window.allocations if not _is_interpreter_frame(allocation.native_frame)
    ]
    # Either a significant part of the growth in the window, or most of what the tracer saw of it.
    majority_bytes = THRESHOLDS.majority_fraction * sum(allocation.bytes for allocation in allocations)
    dominant_bytes = max(
        majority_bytes, THRESHOLDS.negligible_fraction * window.growth_bytes, THRESHOLDS.min_tracked_bytes / 2
    )
    min_bytes = min(
        max(THRESHOLDS.significant_fraction * window.growth_bytes, THRESHOLDS.min_allocation_bytes), dominant_bytes
    )
    return [allocation for allocation in allocations if allocation.made_type or allocation.bytes >= min_bytes]


def _measure_concurrent_bytes(history: History, total: Growth) -> float:
    """Return the growth in `history` since `total` began, which may be the step before its first measurement."""
    start_time = next((time for time, size in reversed(total.history) if not size), 0.0)
    return float(history[-1][1] - np.interp(start_time, *np.transpose(history)))


def _sum_space_bytes(parts: list[tuple[History, float]], total: Growth, *, on_device: bool) -> float:
    """Return the growth of `parts` since `total` began. Each is a history and the fraction that is on a device."""
    return sum(
        _measure_concurrent_bytes(history, total) * (fraction if on_device else 1 - fraction)
        for history, fraction in parts
        if history
    )


@dataclass(frozen=True, eq=False)
class AnalysisContext:
    trace: Trace
    timeline: Timeline
    snapshots: list[Snapshot]
    phases: list[Phase]
    spaces: MemorySpaces
    native_memory: NativeMemorySeries
    retainer_growths: list[RetainerGrowth]
    expected_growths: list[RetainerGrowth]  # understood, and no leak
    unclaimed: tuple[RetainerGrowth, ...]
    claimed_native_bytes: Floats  # at each snapshot
    findings: tuple[Finding, ...] = ()

    @cached_property
    def versions(self) -> dict[str, str]:
        return {
            name: version for record in self.trace.get_records(Versions) for name, version in record.versions.items()
        }

    @property
    def has_incomplete_snapshot(self) -> bool:
        """If true, bytes that the snapshots do not account for may still belong to Python objects."""
        return any(snapshot.is_incomplete for snapshot in self.snapshots)

    @property
    def is_complete(self) -> bool:
        return self.trace.end is not None and not self.trace.end.killed_by

    @property
    def clear_session_collects(self) -> bool | None:
        """Whether `clear_session` runs the garbage collector, as it does from Keras 3.2.1; None without Keras."""
        if "tf_keras" in self.versions:
            return False
        return (
            None
            if "keras" not in self.versions
            else not self.versions["keras"].startswith(("2.", "3.0.", "3.1.", "3.2.0"))
        )

    @cached_property
    def min_finding_bytes(self) -> int:
        """The minimum size of a finding. It is lower when only several leaks together reach the minimum."""
        sizes = [
            growth.trend.growth_bytes
            for growth in self.retainer_growths
            if growth.trend.is_sustained and growth.origin is not RootKind.GARBAGE
        ]
        if max(sizes, default=0) < THRESHOLDS.min_leak_bytes <= sum(sizes):
            return round(THRESHOLDS.significant_fraction * max(sizes))
        return THRESHOLDS.min_leak_bytes

    def list_leaking_retainers(self, matches: Callable[[RetainerGrowth], bool]) -> list[RetainerGrowth]:
        """Return the unclaimed retainers that leak and satisfy `matches`."""
        return [
            growth
            for growth in self.unclaimed
            if growth.trend.is_sustained and growth.trend.growth_bytes >= self.min_finding_bytes
            if growth.origin is not RootKind.GARBAGE and matches(growth)
        ]

    def sum_explained_bytes(self, total: Growth, *, on_device: bool) -> float:
        """Return the part of `total` that the findings so far and the other retainers account for."""
        return self._sum_concurrent_bytes(total, on_device, include_sustained=True)

    def sum_bounded_bytes(self, total: Growth, *, on_device: bool) -> float:
        """Return the part of `total` that is known to be no leak."""
        return self._sum_concurrent_bytes(total, on_device, include_sustained=False)

    def _sum_concurrent_bytes(self, total: Growth, on_device: bool, *, include_sustained: bool) -> float:
        parts = [
            (finding.history, finding.device_bytes / max(finding.bytes, 1))
            for finding in self.findings
            if finding.cause not in (Cause.WORKER_PROCESSES, Cause.ALLOCATOR, Cause.UNATTRIBUTED)
            and (include_sustained or finding.kind is FindingKind.ONE_OFF)
        ]
        # A cache that has stopped is no excuse: the estimate of `total` already tells it from sustained growth.
        growths = [
            growth
            for growth in self.unclaimed
            if include_sustained or growth.is_nearly_full or growth.origin is RootKind.GARBAGE
        ]
        parts += [(growth.trend.history, growth.device_fraction) for growth in (*growths, *self.expected_growths)]
        return _sum_space_bytes(parts, total, on_device=on_device)

    def is_too_brief(self, growth: Growth) -> bool:
        """Return whether only a few seconds without steps show `growth`, as the temporaries of one long call do."""
        return growth.unit == SECOND and self.timeline.get_step_counts(SECOND)[-1] < THRESHOLDS.min_timed_seconds

    def is_measurement_error(self, trend: Growth, *, has_library: bool = False) -> bool:
        """Return whether the native growth may be only the error in the size of a leak in the Python heap."""
        owned_bytes = sum(growth.trend.growth_bytes for growth in self.retainer_growths if growth.trend.is_sustained)
        fraction = THRESHOLDS.significant_fraction if has_library else THRESHOLDS.majority_fraction
        return trend.growth_bytes < fraction * owned_bytes

    def measure_native_growth(self, *, includes_mapped: bool = False) -> Growth | None:
        """Return the growth of the native memory that no finding has claimed."""
        series, reference = self.native_memory.in_use, self.timeline.live
        if includes_mapped:
            series, reference = self.native_memory.resident, self.timeline.footprint
        unclaimed_bytes = series - self.claimed_native_bytes + self.claimed_native_bytes[:1].sum()
        growth, total = self.native_memory.estimate_growth(unclaimed_bytes, reference), self.spaces.allocated
        if growth and self.is_too_brief(growth):
            return growth.mark_bounded()
        if growth is None or includes_mapped or not (growth.is_sustained and total.is_sustained):
            return growth
        # The snapshots show that it is native, but they are few; the samples measure all of it.
        factor = (total.growth_bytes - self.sum_explained_bytes(total, on_device=False)) / max(growth.growth_bytes, 1)
        if factor < 1 / OUTLIER_FACTOR and self.claimed_native_bytes.any():  # other findings have most of it
            return None
        # Beside a much larger leak in the heap, the remainder may be what that leak gained after its last snapshot.
        if 1 < factor < OUTLIER_FACTOR**2 and not self.is_measurement_error(growth):
            return growth.scale_bytes(factor)
        return self._limit_to_sampled_growth(growth)

    def list_native_growths(self) -> list[Growth]:
        """Return the unclaimed native growth without and with mapped pages, as far as either has any."""
        return [growth for value in (False, True) if (growth := self.measure_native_growth(includes_mapped=value))]

    def _limit_to_sampled_growth(self, native_growth: Growth) -> Growth | None:
        """Limit `native_growth` to what the heap's leaks leave of the samples' growth.

        Those leaks make the samples grow anyway. A compilation or a temporary at a few snapshots then looks sustained.
        """
        total, mapped = self.spaces.allocated, self.spaces.mapped
        leaks = [
            (growth.trend.history, growth.device_fraction)
            for growth in self.retainer_growths
            if growth.trend.status is TrendStatus.GROWING and growth.origin is not RootKind.GARBAGE
        ]
        owned_bytes = _sum_space_bytes(leaks, total, on_device=False)
        remainder_bytes = total.growth_bytes + mapped.is_sustained * mapped.growth_bytes - owned_bytes
        factor = remainder_bytes / max(_measure_concurrent_bytes(native_growth.history, total), 1)
        if not owned_bytes or factor * REPEAT_FACTOR >= 1:
            return native_growth
        return native_growth.scale_bytes(factor) if remainder_bytes >= THRESHOLDS.min_leak_bytes else None

    def measure_graph_growth(self, growth: RetainerGrowth) -> tuple[Growth, Growth]:
        """Return `growth` with the estimates of its graphs replaced by malloc's measurement, and its native part."""
        graph_fraction = growth.get_kind_fraction(MemoryKind.GRAPH)
        native_fraction = graph_fraction * self._measure_graph_size_ratio(growth.trend)
        return (
            growth.trend.scale_bytes(1 - graph_fraction + native_fraction),
            growth.trend.scale_bytes(native_fraction + growth.get_kind_fraction(MemoryKind.BUFFER)),
        )

    def list_allocations(self, tool: str) -> list[Allocation]:
        """Return, largest first, the allocations that are significant in their window or created a target type."""
        allocations = [
            allocation
            for window in self.trace.get_records(Window)
            if window.tool == tool
            for allocation in _list_significant_allocations(window)
        ]
        return sorted(allocations, key=lambda allocation: -allocation.bytes)

    def _measure_graph_size_ratio(self, trend: Growth) -> float:
        snapshots_by_sample = {snapshot.sample: snapshot for snapshot in self.snapshots}
        first_bytes, peak_bytes = (
            sum(
                root.kinds.get(MemoryKind.GRAPH, 0)
                for root in snapshots_by_sample[sample_index].retainers
                if root.parent < 0
            )
            for sample_index in (trend.first_index, trend.peak_index)
        )
        if peak_bytes <= first_bytes:
            return 1.0
        ratio = self.native_memory.get_growth_between(trend.first_index, trend.peak_index) / (peak_bytes - first_bytes)
        return min(max(ratio, 1 / THRESHOLDS.graph_error_factor), THRESHOLDS.graph_error_factor)


def build_context(trace: Trace) -> AnalysisContext:
    timeline, snapshots = Timeline(trace), trace.distinct_snapshots
    phases = list_phases(timeline)
    spaces = measure_memory_spaces(trace, timeline, phases)
    totals = [growth for growth, _ in spaces.list_own_growths()]
    # Only Keras records its models.
    is_sweep = len(trace.get_records(Model)) > 1 or any(
        "torch" in record.versions for record in trace.get_records(Versions)
    )
    growths, expected = find_retainer_growths(timeline, phases, snapshots, totals, is_sweep=is_sweep)
    if trace.end == End():
        expected += filter(_is_predict_output, growths)
        growths = [growth for growth in growths if not _is_predict_output(growth)]
    native_memory = measure_native_memory(timeline, phases, snapshots)
    return AnalysisContext(
        trace,
        timeline,
        snapshots,
        phases,
        spaces,
        native_memory,
        growths,
        expected,
        tuple(growths),
        np.zeros(len(snapshots)),
    )


def _is_predict_output(growth: RetainerGrowth) -> bool:
    """Return whether `growth` is the output that `predict` accumulates by batch, and returns if it succeeds."""
    root = growth.retainer_path[0]
    return (
        root.origin is RootKind.LIBRARY_CALL and root.edge.function == "predict" and root.edge.name.startswith("output")
    )
