"""Takes and writes snapshots, and passes their results to the tracer policy.

It is imported at the first snapshot, so that a healthy job never loads numpy or memray.
"""

import time
from collections.abc import Callable, Mapping
from functools import partial

from fitprobe.attribution.store_locator import StoreLocator
from fitprobe.heap.memory_budget import UNLIMITED_BYTES
from fitprobe.heap.sampling import HeapSampler
from fitprobe.heap.snapshots import Snapshotter
from fitprobe.heap.uniform_containers import FullHeapSampler
from fitprobe.recording.memory_headroom import MemoryHeadroom
from fitprobe.recording.snapshot_policy import GrowthStats
from fitprobe.recording.snapshot_scope import SnapshotDelta, SnapshotScope, SnapshotTotals
from fitprobe.recording.tracer_policy import TracerPolicy
from fitprobe.recording.tracer_scheduler import PauseEvents, TracerScheduler, TrackMemory
from fitprobe.recording.type_registry_builder import TypeRegistryBuilder
from fitprobe.runtime.tuning import TUNING
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.fields import Record
from fitprobe.tracefile.notes import Note, NoteCode
from fitprobe.tracefile.schema import Sample, SkipReason, Snapshot, Window
from fitprobe.tracefile.steps import END_BOUNDARY

MAX_NODES = 25_000_000  # limits the memory of a partial traversal


class SnapshotController:
    def __init__(
        self,
        user: UserCodeClassifier,
        write_record: Callable[[Record], None],
        get_named_roots: Callable[[], Mapping[str, object]],
        registry_builder: TypeRegistryBuilder,
        pause_events: PauseEvents,
        *,
        track_memory: TrackMemory,
    ) -> None:
        self.tracer_scheduler = TracerScheduler(write_record, pause_events=pause_events, track_memory=track_memory)
        self.scope = SnapshotScope()
        self.has_location_changed = False  # a tracer has resolved a source line since the last snapshot
        self._write_record, self._registry_builder = write_record, registry_builder
        self._snapshotter, self._store_locator = Snapshotter(user, get_named_roots), StoreLocator(user)
        self._tracer_policy = TracerPolicy(user, self.tracer_scheduler, self._store_locator, write_record)
        self._previous_totals: SnapshotTotals | None = None
        self._truncation_limit_bytes = UNLIMITED_BYTES

    def take_snapshot(self, sample: Sample, growth: GrowthStats, headroom: MemoryHeadroom, *, full_heap: bool) -> None:
        with self._registry_builder.disable_failing_adapter():
            self._write_snapshot(sample, growth, headroom, full_heap=full_heap)

    def _write_snapshot(
        self, sample: Sample, growth: GrowthStats, headroom: MemoryHeadroom, *, full_heap: bool
    ) -> None:
        registry = self._registry_builder.build_registry()
        start_time, scope = time.perf_counter(), self.scope
        self.has_location_changed = False
        self.tracer_scheduler.expects_growth_at_epoch_ends = growth.is_at_epoch_ends
        skip_reason = headroom.get_full_heap_skip_reason()
        # After a truncation the limit never increases, or a container that it had excluded would appear to have grown.
        max_bytes = min(headroom.max_traversal_bytes, self._truncation_limit_bytes)
        max_nodes = None if scope.is_full_heap and not skip_reason else MAX_NODES
        create_full_sampler = partial(FullHeapSampler, shares_pages=bool(sample.child_count))
        summary = self._snapshotter.take_snapshot(
            registry,
            max_nodes=max_nodes,
            max_bytes=max_bytes,
            create_sampler=HeapSampler if max_nodes else create_full_sampler,
        )
        totals, is_comparable = SnapshotTotals.sum_retainers(sample, summary), False
        if self._previous_totals is None:
            scope.record_first_snapshot(totals, growth.net_bytes)
        elif is_comparable := summary.is_full_heap == scope.is_full_heap:
            scope.record_delta(SnapshotDelta.subtract_totals(self._previous_totals, totals))
        scope.limit_to_net_growth(growth.net_bytes)
        grown_ids = {summary.retainers[index].id for index in summary.grown}
        needs_full_scan = scope.is_full_scan_due(growth.repeated_bytes)
        omission = SkipReason.LOW_MEMORY if skip_reason and (needs_full_scan or scope.is_full_heap) else None
        if (needs_full_scan and (sample.boundary != END_BOUNDARY or self._needs_final_scan(totals))) or (
            (full_heap or summary.is_truncated) and not summary.is_full_heap
        ):
            if skip_reason:
                self._write_record(Note(NoteCode.FULL_HEAP_SKIPPED, (skip_reason,)))
            else:
                is_comparable &= scope.is_full_heap
                scope.expand_to_full_heap()
                summary = self._snapshotter.take_snapshot(registry, full_scan=True, create_sampler=create_full_sampler)
                grown_ids |= {summary.retainers[index].id for index in summary.grown}
        if summary.is_truncated:
            self._truncation_limit_bytes = max_bytes
            self._write_record(Note(NoteCode.SNAPSHOT_TRUNCATED))
        grown_indexes = [index for index, retainer in enumerate(summary.retainers) if retainer.id in grown_ids]
        retainers = self._store_locator.annotate_retainers(summary.retainers, grown_indexes)
        self._write_record(
            Snapshot(
                sample.index,
                time.perf_counter() - start_time,
                summary.objects,
                summary.types,
                retainers,
                is_full_heap=summary.is_full_heap,
                skip_reason=SkipReason.TRUNCATED if summary.is_truncated else omission,
            )
        )
        totals = SnapshotTotals.sum_retainers(sample, summary)
        if is_comparable and self._previous_totals:
            delta = SnapshotDelta.subtract_totals(self._previous_totals, totals)
            grown_retainers = [retainers[index] for index in grown_indexes]
            self._tracer_policy.request_container_tracer(
                {
                    retainer.id: summary.probes[retainer.id]
                    for retainer in retainers
                    if retainer.id in summary.probes and self._store_locator.needs_observation(retainer)
                }
            )
            self._tracer_policy.request_tracers(delta, grown_retainers, growth, is_full_heap=summary.is_full_heap)
        self._previous_totals = totals

    def _needs_final_scan(self, totals: SnapshotTotals) -> bool:
        """A first scan at the end shows no trend, but whether a library has the bytes that otherwise seem native.

        If the snapshot has shrunk, those bytes are rather the garbage of a function that has returned.
        """
        previous = self._previous_totals
        if previous is None or self.scope.is_full_heap:
            return False
        return previous.host_bytes - totals.host_bytes < TUNING.min_growth_bytes

    def update_tracers(self, sample: Sample, growth_bytes: int, *, stop_all: bool, is_in_step: bool) -> None:
        """Report `growth_bytes` to the active tracers, and write the results of those that stop."""
        step = sample.sum_step_counts()
        for result in self.tracer_scheduler.stop_finished(step, growth_bytes, stop_all=stop_all, is_in_step=is_in_step):
            self.has_location_changed |= self._store_locator.record_executed_lines(result.executed_lines)
            self.has_location_changed |= self._store_locator.record_allocations(result.allocations)
            self.has_location_changed |= self._store_locator.record_observed_stores(result.store_locations)
            if result.allocations:
                self._write_record(Window(result.tool, sample.index, tuple(result.allocations), result.growth_bytes))
