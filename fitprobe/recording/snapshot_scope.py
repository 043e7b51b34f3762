"""Compares snapshots with samples to decide whether the next snapshot must cover the full heap.

Most leaks are reachable from the user's variables, which reach a small part of the heap. The rest, library state and
garbage, is traversed only when there is growth that the small part does not account for.
"""

from dataclasses import dataclass

from fitprobe.heap.snapshots import HeapSummary
from fitprobe.runtime.tuning import TUNING
from fitprobe.tracefile.schema import MemoryKind, Sample, estimate_block_excess, estimate_block_overcount


@dataclass(frozen=True)
class SnapshotTotals:
    """The totals of a snapshot, with the sample that was taken just before it."""

    sample: Sample
    host_bytes: int
    device_bytes: int
    graph_bytes: int
    object_bytes: int

    @classmethod
    def sum_retainers(cls, sample: Sample, heap_summary: HeapSummary) -> "SnapshotTotals":
        roots = [retainer for retainer in heap_summary.retainers if retainer.parent < 0]
        device_bytes = sum(root.device_bytes for root in roots)
        graph_bytes, object_bytes = (
            sum(root.kinds.get(kind, 0) for root in roots) for kind in (MemoryKind.GRAPH, MemoryKind.OBJECT)
        )
        return cls(sample, sum(root.bytes for root in roots) - device_bytes, device_bytes, graph_bytes, object_bytes)


@dataclass(frozen=True)
class SnapshotDelta:
    """The growth between two snapshots of the same scope."""

    resident_bytes: int
    used_bytes: int
    attributed_bytes: int
    graph_bytes: int
    block_count: int
    step_count: int
    unattributed_host_bytes: int  # including mapped pages
    unattributed_used_bytes: int  # what a full-heap snapshot might find, including device memory

    @classmethod
    def subtract_totals(cls, earlier: SnapshotTotals, later: SnapshotTotals) -> "SnapshotDelta":
        old, new = earlier.sample, later.sample
        graph_bytes = later.graph_bytes - earlier.graph_bytes
        # A graph's size is an estimate, which can be too low by twice its value.
        attributed_bytes = later.host_bytes - earlier.host_bytes + 2 * graph_bytes
        resident_bytes = (new.resident - new.profiler_bytes) - (old.resident - old.profiler_bytes)
        live_bytes, block_count = new.live - old.live, new.blocks - old.blocks
        free_bytes = new.malloc_free - old.malloc_free
        if new.malloc_used:
            overcount_bytes = estimate_block_overcount(block_count, later.object_bytes - earlier.object_bytes)
            live_bytes += -overcount_bytes if overcount_bytes else estimate_block_excess(old, new)
        freed_bytes = max(0, free_bytes) + (new.pool_peak - new.pool) - (old.pool_peak - old.pool)
        device_bytes = sum(device.current for device in new.devices) - sum(device.current for device in old.devices)
        # A new region of the pool is allocated long before it is resident, and free pages can be reused.
        host_used_bytes = min(live_bytes - device_bytes, resident_bytes + max(0, -free_bytes))
        pool_bytes = new.pool - old.pool
        used_bytes = (max(host_used_bytes, pool_bytes) if pool_bytes > 0 else host_used_bytes) + device_bytes
        host_bytes = min(resident_bytes, max(live_bytes, resident_bytes - freed_bytes))
        return cls(
            resident_bytes,
            used_bytes,
            attributed_bytes,
            graph_bytes,
            block_count,
            new.sum_step_counts() - old.sum_step_counts(),
            unattributed_host_bytes=host_bytes - attributed_bytes,
            unattributed_used_bytes=used_bytes - attributed_bytes - (later.device_bytes - earlier.device_bytes),
        )


class SnapshotScope:
    def __init__(self) -> None:
        self.is_full_heap = False
        self._growth_bytes = self._unattributed_bytes = self._unattributed_bytes_at_full_scan = 0
        self._rate = self._rate_at_full_scan = 0.0  # of unattributed bytes per step

    def record_delta(self, delta: SnapshotDelta) -> None:
        self._growth_bytes += max(0, delta.used_bytes)
        new_bytes, self._rate = delta.unattributed_used_bytes, delta.unattributed_used_bytes / max(delta.step_count, 1)
        # The last full scan found no owner for growth of this rate, so more of it is weak evidence of a new one.
        if delta.step_count and 0 < self._rate_at_full_scan / 2 < self._rate < 2 * self._rate_at_full_scan:
            new_bytes //= TUNING.outlier_ratio
        self._unattributed_bytes = max(0, self._unattributed_bytes + new_bytes)

    def record_first_snapshot(self, totals: SnapshotTotals, growth_bytes: int) -> None:
        """Count as unattributed what `totals` lack of half of `growth_bytes`, as there is no snapshot to subtract."""
        self._growth_bytes, self._rate = growth_bytes, growth_bytes / max(totals.sample.sum_step_counts(), 1)
        self._unattributed_bytes = max(0, growth_bytes // 2 - totals.host_bytes - totals.device_bytes)

    def limit_to_net_growth(self, net_bytes: int) -> None:
        """Discard what two snapshots lack only because of a warm-up or a temporary, which no scan would explain."""
        self._unattributed_bytes = min(self._unattributed_bytes, net_bytes)

    def is_full_scan_due(self, repeated_bytes: int) -> bool:
        """Native growth stays unattributed, so a scan repeats only at a multiple of the bytes of the previous one."""
        # TensorFlow itself grows slowly under many small calls, so this waits until there is nearly a finding.
        tolerance_bytes = max(2 * TUNING.min_growth_bytes, TUNING.size_error_fraction * self._growth_bytes)
        repeat_bytes = TUNING.outlier_ratio * TUNING.growth_ratio * self._unattributed_bytes_at_full_scan
        is_repeated = repeated_bytes >= TUNING.min_growth_bytes
        return is_repeated and self._unattributed_bytes > repeat_bytes + tolerance_bytes

    def expand_to_full_heap(self) -> None:
        self.is_full_heap, self._unattributed_bytes_at_full_scan = True, self._unattributed_bytes
        self._rate_at_full_scan = self._rate
