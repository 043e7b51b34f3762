"""Measures the growth of each memory space from the samples alone, before anything is attributed."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from fitprobe.analysis.growth import Growth, measure_series_growth
from fitprobe.analysis.native_memory import measure_free_resident_bytes
from fitprobe.analysis.phases import Phase
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.analysis.timeline import TRAINING_UNITS, Floats, Timeline
from fitprobe.tracefile.reader import Trace
from fitprobe.tracefile.schema import BYTES_PER_BLOCK, MAX_BLOCK_BYTES, Workers
from fitprobe.trend import OUTLIER_FACTOR, PART_COUNT, QUANTILE_COUNT, TrendStatus


class MemorySpaces(Struct, frozen=True):
    """The host is measured in four disjoint parts, since each has its own noise."""

    allocated: Growth  # in use in the traced process's allocators
    mapped: Growth  # resident in the traced process, outside its allocators
    reserve: Growth  # freed, and kept by the allocators
    workers: Growth
    devices: dict[str, Growth]

    def list_own_growths(self) -> list[tuple[Growth, bool]]:
        """Return the growths of what the traced process uses, each with whether it is on a device."""
        return [(self.allocated, False), (self.mapped, False), *((growth, True) for growth in self.devices.values())]


def measure_memory_spaces(trace: Trace, timeline: Timeline, phases: list[Phase]) -> MemorySpaces:
    devices = {name: timeline.get_device_bytes(name) for name in timeline.device_names}
    allocated = timeline.live - sum(devices.values())
    reserve = np.add(*measure_free_resident_bytes(timeline))
    resident = timeline.get_column(lambda sample: sample.resident - sample.profiler_bytes)
    mapped = _exclude_snapshot_pages(trace, _exclude_pending_releases(resident - allocated - reserve, allocated))
    block_excess = _measure_block_excess(timeline, phases, mapped)
    allocated_growth, mapped = measure_series_growth(timeline, phases, allocated + block_excess), mapped - block_excess
    mapped_growth = _measure_mapped_growth(timeline, phases, mapped, reserve)
    mapped_growth = _exclude_reserve_error(mapped_growth, _measure_usual_level(reserve))
    return MemorySpaces(
        allocated_growth,
        _exclude_preallocated_pages(trace, mapped_growth, np.minimum(mapped[0] - mapped, allocated - allocated[0])),
        _measure_reserve_growth(timeline, phases, reserve),
        measure_series_growth(timeline, phases, measure_worker_bytes(trace, timeline)),
        {name: measure_series_growth(timeline, phases, sizes) for name, sizes in devices.items()},
    )


def _measure_block_excess(timeline: Timeline, phases: list[Phase], mapped: Floats) -> Floats:
    """Return the part of `mapped` that belongs to accumulating Python objects larger than `BYTES_PER_BLOCK`.

    Otherwise a leak of such objects is divided between two spaces, and can be under the minimum size in both.
    """
    blocks = timeline.get_column(lambda sample: sample.blocks)
    max_growth = measure_series_growth(timeline, phases, (MAX_BLOCK_BYTES - BYTES_PER_BLOCK) * blocks)
    if max_growth.status is TrendStatus.GROWING:
        mapped_growth = measure_series_growth(timeline, phases, mapped)
        if 0 < mapped_growth.growth_bytes <= max_growth.growth_bytes:
            return np.asarray(np.interp(timeline.time, *np.transpose(mapped_growth.history)), float)
    return np.zeros(len(blocks))


def _measure_reserve_growth(timeline: Timeline, phases: list[Phase], reserve: Floats) -> Growth:
    """Pages that the training inside each step uses again, as for a larger model in each trial, are not idle."""
    growth = measure_series_growth(timeline, _list_outer_phases(timeline, phases), reserve)
    ends = timeline.get_step_ends(growth.unit)
    step_start = ends[ends < growth.peak_index].max(initial=0)
    training_ends = np.concatenate([timeline.get_step_ends(unit) for unit in TRAINING_UNITS])
    training_ends = training_ends[(training_ends > step_start) & (training_ends < growth.peak_index)]
    idle_bytes = round(reserve[[*training_ends, growth.peak_index]].min())
    if idle_bytes * OUTLIER_FACTOR < reserve[growth.peak_index]:
        growth = growth.mark_bounded()
    return replace(growth, upper_bound_bytes=min(growth.upper_bound_bytes, idle_bytes))


def _list_outer_phases(timeline: Timeline, phases: list[Phase]) -> list[Phase]:
    """Return the phases in the job's own unit. Within each of its steps, the allocators' reserve rises and falls."""
    return [phase for phase in phases if phase.unit == timeline.unit or timeline.is_named_mark(phase.unit)] or phases


def measure_worker_bytes(trace: Trace, timeline: Timeline) -> Floats:
    """Return the children's bytes without their imports, which a `Workers` record with no location flags."""
    child_bytes = timeline.get_column(lambda sample: sample.children)
    child_counts = timeline.get_column(lambda sample: sample.child_count)
    flagged_samples = {record.sample for record in trace.get_records(Workers) if record.location is None}
    sizes, startup_bytes = child_bytes.copy(), 0.0
    for index in range(1, len(child_bytes) if flagged_samples else 0):
        if child_counts[index] < child_counts[index - 1]:
            startup_bytes *= child_counts[index] / child_counts[index - 1]
        elif index in flagged_samples:
            startup_bytes += max(0.0, child_bytes[index] - child_bytes[index - 1])
        sizes[index] = max(0.0, child_bytes[index] - startup_bytes)
    return sizes


def _exclude_pending_releases(mapped: Floats, allocated: Floats) -> Floats:
    """malloc counts a release on another thread before the pages are unmapped, which then look like mapped memory."""
    indexes = 1 + np.flatnonzero(np.diff(allocated[:-1]) <= -THRESHOLDS.min_leak_bytes)
    limits = np.maximum(mapped[indexes - 1], mapped[indexes + 1])
    # Both neighbors can be too low, since malloc also counts an allocation before its pages are written. A size that
    # the last two releases have left is no pending one.
    limits[2:] = np.maximum(limits[2:], np.minimum(mapped[indexes[:-2]], mapped[indexes[1:-1]]))
    sizes = mapped.copy()
    sizes[indexes] = np.minimum(mapped[indexes], limits)
    return sizes


def _exclude_snapshot_pages(trace: Trace, sizes: Floats) -> Floats:
    """Limit each increase across a snapshot, which leaves pages behind, to a large increase elsewhere."""
    increments = np.diff(sizes, append=sizes[-1])
    has_snapshot = np.isin(np.arange(len(sizes)), [snapshot.sample for snapshot in trace.snapshots])
    if np.count_nonzero(~has_snapshot) > PART_COUNT:
        increments[has_snapshot] = np.minimum(
            increments[has_snapshot], np.quantile(increments[~has_snapshot], 1 - 1 / QUANTILE_COUNT)
        )
    return np.cumsum(np.append(sizes[0], increments[:-1]))


def _measure_usual_level(sizes: Floats) -> float:
    """Return the largest median of any part of the run. Unlike the maximum, it ignores the teeth of a sawtooth."""
    return float(max(map(np.median, np.array_split(sizes, min(PART_COUNT, len(sizes))))))


def _exclude_reserve_error(growth: Growth, reserve_bytes: float) -> Growth:
    """The counters miss some free pages, which then look like mapped memory. They are fewer than the counted ones."""
    if growth.upper_bound_bytes - reserve_bytes >= THRESHOLDS.min_leak_bytes or not reserve_bytes:
        return growth
    return replace(growth.mark_bounded(), upper_bound_bytes=max(0, round(growth.upper_bound_bytes - reserve_bytes)))


def _measure_mapped_growth(timeline: Timeline, phases: list[Phase], mapped: Floats, reserve: Floats) -> Growth:
    """Free bytes that malloc has gained beyond `reserve` may be resident too, and then they are part of `mapped`."""
    growth = measure_series_growth(timeline, phases, mapped)
    uncounted = timeline.get_column(lambda sample: sample.malloc_free) - reserve
    remainder = mapped - uncounted
    # They are known to be resident if memory is level without them.
    is_level = abs(remainder[growth.peak_index] - remainder[growth.first_index]) < THRESHOLDS.min_leak_bytes
    if is_level and growth.upper_bound_bytes >= THRESHOLDS.min_leak_bytes:
        remainder_growth = measure_series_growth(timeline, phases, remainder)
        if remainder_growth.upper_bound_bytes < THRESHOLDS.min_leak_bytes:
            return remainder_growth
    rise_bytes = uncounted[growth.peak_index] - uncounted[growth.first_index]
    if growth.status is TrendStatus.GROWING and growth.measured_bytes - rise_bytes < THRESHOLDS.min_leak_bytes:
        return replace(growth, status=TrendStatus.UNDETERMINED, rate=0.0)
    return growth


def _exclude_preallocated_pages(trace: Trace, growth: Growth, new_untouched: Floats) -> Growth:
    """The pages of an array become resident as it is written, which its size bounds.

    `new_untouched` has, at each sample, the bytes that were allocated during the trace without becoming resident.
    """
    sample = trace.samples[growth.first_index]
    untouched_bytes = sample.malloc_used - sample.resident  # a lower bound: not all resident pages are malloc's
    if new_untouched[growth.first_index] >= THRESHOLDS.min_leak_bytes:
        untouched_bytes = max(untouched_bytes, new_untouched[growth.first_index])
    if growth.measured_bytes <= untouched_bytes + THRESHOLDS.min_leak_bytes and untouched_bytes > 0:
        return replace(growth.mark_bounded(), upper_bound_bytes=0)
    # The rest are mostly those of Python's own allocator.
    max_untouched_bytes = untouched_bytes + OUTLIER_FACTOR * BYTES_PER_BLOCK * sample.blocks
    if growth.status is TrendStatus.GROWING and growth.measured_bytes <= max_untouched_bytes:
        return replace(growth, status=TrendStatus.UNDETERMINED, rate=0.0)
    return growth
