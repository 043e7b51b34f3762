"""Measures growth that no Python object accounts for: native memory in use, and free memory that is still resident."""

import itertools

import numpy as np
from msgspec import Struct

from fitprobe.analysis.growth import Growth, measure_snapshot_growth
from fitprobe.analysis.phases import Phase
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.analysis.timeline import Floats, Timeline
from fitprobe.tracefile.schema import (
    BYTES_PER_BLOCK,
    MemoryKind,
    Snapshot,
    estimate_block_excess,
    estimate_block_overcount,
)
from fitprobe.tracefile.steps import BoundaryKind
from fitprobe.trend import PART_COUNT
from fitprobe.units import MB


class NativeMemorySeries(Struct, frozen=True):
    """Cumulative native growth at each snapshot."""

    timeline: Timeline
    phases: list[Phase]
    samples: list[int]
    in_use: Floats  # allocated and not freed
    resident: Floats  # includes allocations that bypass malloc, but is noisier

    def get_growth_between(self, first_index: int, last_index: int) -> float:
        if not self.samples:
            return 0.0
        return float(np.diff(np.interp([first_index, last_index], self.samples, self.in_use))[0])

    def estimate_growth(self, series: Floats, reference_series: Floats) -> Growth | None:
        if not self.samples:
            return None
        indexes = np.array(self.samples)
        # By the end of the block, the job may have closed what holds the memory.
        if len(indexes) > PART_COUNT and self.timeline.samples[indexes[-1]].is_at(BoundaryKind.END):
            indexes, series = indexes[:-1], series[:-1]
        # What the first step allocates is warm-up.
        if np.count_nonzero(is_warm := indexes >= self.timeline.warm_up_index) >= PART_COUNT:
            indexes, series = indexes[is_warm], series[is_warm]
        max_prior_bytes = reference_series[indexes[0]] - reference_series[0]
        trend = measure_snapshot_growth(
            self.timeline, self.phases, indexes, series, reference=reference_series, max_prior_bytes=max_prior_bytes
        )
        if trend is None:
            return None
        # Bytes that a later snapshot no longer finds unowned, although memory is even higher, had a Python owner.
        is_later = (indexes > trend.peak_index) & (reference_series[indexes] >= reference_series[trend.peak_index])
        has_owner = is_later.any() and series[is_later][-1] < series.max() - trend.measured_bytes / 2
        return None if has_owner else trend


def measure_native_memory(timeline: Timeline, phases: list[Phase], snapshots: list[Snapshot]) -> NativeMemorySeries:
    in_use, resident = [0.0], [0.0]
    pool_free_bytes = measure_free_resident_bytes(timeline)[1]
    for earlier, later in itertools.pairwise(snapshots):
        old, new = timeline.samples[earlier.sample], timeline.samples[later.sample]
        is_full_heap = earlier.is_full_heap and later.is_full_heap
        # A partial snapshot has library roots too, such as the arguments of a decorator.
        all_roots = earlier.is_full_heap == later.is_full_heap
        owned_delta = _sum_owned_bytes(later, all_roots=all_roots) - _sum_owned_bytes(earlier, all_roots=all_roots)
        # Objects that left a partial snapshot may be uncollected garbage.
        owned_delta = owned_delta if is_full_heap else max(owned_delta, min(0, new.live - old.live))
        device_delta = sum(device.current for device in new.devices) - sum(device.current for device in old.devices)
        pool_idle_delta = (new.pool_peak - new.pool) - (old.pool_peak - old.pool)
        resident_delta = (
            (new.resident - new.profiler_bytes) - (old.resident - old.profiler_bytes) - owned_delta - pool_idle_delta
        )
        malloc_delta = timeline.live[later.sample] - timeline.live[earlier.sample] - device_delta - owned_delta
        block_count = new.blocks - old.blocks
        object_delta = _sum_kind_bytes(later, MemoryKind.OBJECT) - _sum_kind_bytes(earlier, MemoryKind.OBJECT)
        malloc_delta -= estimate_block_overcount(block_count, object_delta)
        malloc_delta += max(0, min(estimate_block_excess(old, new), object_delta - BYTES_PER_BLOCK * block_count))
        # The pool rounds a large tensor up, to at most twice its size.
        tensor_delta = _sum_kind_bytes(later, MemoryKind.TENSOR) - _sum_kind_bytes(earlier, MemoryKind.TENSOR)
        malloc_delta -= min(max(0, new.pool - old.pool - tensor_delta), max(0, tensor_delta))
        # The pool allocates whole regions from malloc and touches them later, so only resident pages show their use.
        pool_may_have_grown = new.pool_peak - old.pool_peak > MB or new.pool - old.pool > MB
        in_use.append(
            in_use[-1]
            + (
                min(malloc_delta, max(resident_delta, THRESHOLDS.significant_fraction * malloc_delta, 0))
                if pool_may_have_grown
                else malloc_delta
            )
        )
        # Free pool chunks that were too small for later allocations.
        fragmented_delta = pool_free_bytes[later.sample] - pool_free_bytes[earlier.sample] - pool_idle_delta
        resident.append(
            resident[-1] + resident_delta - max(0, new.malloc_free - old.malloc_free) - max(0, fragmented_delta)
        )
        if later.is_full_heap and not earlier.is_full_heap:
            # Objects that only a full-heap snapshot includes were counted as unowned until now.
            newly_owned_bytes = _sum_owned_bytes(later, all_roots=True) - _sum_owned_bytes(later, all_roots=False)
            fraction = max(0.0, 1 - newly_owned_bytes / max(in_use[-1], resident[-1], 1))
            in_use, resident = ([size * fraction for size in series] for series in (in_use, resident))
    snapshot_count = len(snapshots)
    return NativeMemorySeries(
        timeline,
        phases,
        [snapshot.sample for snapshot in snapshots],
        np.array(in_use[:snapshot_count]),
        np.array(resident[:snapshot_count]),
    )


def measure_free_resident_bytes(timeline: Timeline) -> tuple[Floats, Floats]:
    """Return the growth of unused resident pages at each sample: in malloc, and in the framework's pool."""

    def subtract_baseline(column: Floats) -> Floats:
        return column - column[0]  # type: ignore[no-any-return]

    resident = subtract_baseline(timeline.get_column(lambda sample: sample.resident - sample.profiler_bytes))
    used = subtract_baseline(
        timeline.get_column(
            lambda sample: sample.malloc_used - sample.profiler_malloc_bytes + sample.blocks * BYTES_PER_BLOCK
        )
    )
    pool, pool_peak = (
        subtract_baseline(timeline.get_column(lambda sample: sample.pool)),
        timeline.get_column(lambda sample: sample.pool_peak),
    )
    free = subtract_baseline(timeline.get_column(lambda sample: sample.malloc_free))
    unused = np.clip(resident - (used - timeline.pool_regions) - pool, 0, None)
    # The pool's resident pages are those of its peak and, if it is fragmented, further pages of its regions.
    malloc_free_bytes = np.clip(np.minimum(free, unused - (subtract_baseline(pool_peak) - pool)), 0, None)
    pool_free_bytes = np.clip(
        np.minimum(np.maximum(subtract_baseline(pool_peak), timeline.pool_regions) - pool, unused - malloc_free_bytes),
        0,
        None,
    )
    return malloc_free_bytes, pool_free_bytes


def _sum_kind_bytes(snapshot: Snapshot, kind: MemoryKind) -> int:
    roots = [root for root in snapshot.retainers if root.parent < 0 and root.origin.is_user_reachable]
    return sum(root.kinds.get(kind, 0) for root in roots)


def _sum_owned_bytes(snapshot: Snapshot, *, all_roots: bool) -> int:
    """Return the measured host bytes under the roots. The native parts of graphs and buffers are only estimates."""
    return sum(
        root.bytes - root.device_bytes - root.kinds.get(MemoryKind.GRAPH, 0) - root.kinds.get(MemoryKind.BUFFER, 0)
        for root in snapshot.retainers
        if root.parent < 0 and (all_roots or root.origin.is_user_reachable)
    )
