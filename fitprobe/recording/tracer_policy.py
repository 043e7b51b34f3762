"""Decides, from the growth between two snapshots, which tracers to request."""

from collections.abc import Callable
from functools import partial

from fitprobe.attribution.store_locator import StoreLocator
from fitprobe.heap.library_containers import ContainerProbe
from fitprobe.recording.snapshot_policy import GrowthStats
from fitprobe.recording.snapshot_scope import SnapshotDelta
from fitprobe.recording.tracer_scheduler import TracerRequest, TracerScheduler
from fitprobe.runtime.tuning import TUNING
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.fields import Record
from fitprobe.tracefile.notes import Note, NoteCode
from fitprobe.tracefile.schema import BYTES_PER_BLOCK, MemoryKind, Retainer
from fitprobe.tracers.container_tracer import ContainerTracer
from fitprobe.tracers.counter_tracer import CounterTracer
from fitprobe.tracers.line_tracer import LineTracer
from fitprobe.tracers.memray_tracer import MemrayTracer
from fitprobe.tracers.tracemalloc_tracer import TracemallocTracer

_TRACEMALLOC_KINDS = (MemoryKind.OBJECT, MemoryKind.ARRAY, MemoryKind.WEIGHT_COPY)
_COMMON_TYPES = frozenset({"list", "dict", "tuple", "set", "ndarray", "str", "bytes", "float", "int", "function"})


class TracerPolicy:
    def __init__(
        self,
        user: UserCodeClassifier,
        scheduler: TracerScheduler,
        store_locator: StoreLocator,
        write_record: Callable[[Record], None],
    ) -> None:
        self._user, self._scheduler, self._store_locator = user, scheduler, store_locator
        self._write_record = write_record
        self._native_bytes = self._error_bytes = self._native_interval_count = 0
        self._max_step_count = 0

    @property
    def _has_native_growth(self) -> bool:
        return self._native_bytes >= max(TUNING.min_growth_bytes, self._error_bytes)

    def request_tracers(
        self, delta: SnapshotDelta, grown_retainers: list[Retainer], growth: GrowthStats, *, is_full_heap: bool
    ) -> None:
        is_mostly_native = delta.unattributed_host_bytes > max(delta.resident_bytes / 2, TUNING.resolution_bytes)
        is_partly_native = is_mostly_native or delta.unattributed_used_bytes > max(
            delta.used_bytes / TUNING.outlier_ratio, TUNING.resolution_bytes
        )
        # The sums are signed, so that the errors of successive intervals cancel.
        self._native_bytes = max(0, self._native_bytes + delta.unattributed_host_bytes)
        # A heap traversal can leave pages resident in proportion to the blocks, and they then count as the user's.
        block_bytes = BYTES_PER_BLOCK * delta.block_count
        error_bytes = round(TUNING.size_error_fraction * delta.attributed_bytes + block_bytes / 2)
        self._error_bytes = max(0, self._error_bytes + error_bytes)
        self._native_interval_count += is_partly_native
        if growth.is_warm_up:
            self._native_bytes = self._native_interval_count = 0

        target_bytes = max(growth.typical_bytes // 2, TUNING.noise_bytes)
        self._max_step_count = TUNING.repeat_count * delta.step_count
        if ambiguous_lines := self._store_locator.get_ambiguous_lines():
            request = TracerRequest(
                LineTracer, partial(LineTracer, ambiguous_lines), target_bytes, self._max_step_count
            )
            self._scheduler.request_tracer(f"lines {sorted(ambiguous_lines)}", request)
        # Full-heap snapshots follow unexplained growth and soon become rare, so one interval suffices for the counters.
        # A job with steps waits for another interval, which shows when in a step the tracer has to run.
        is_first_chance = is_full_heap and not delta.step_count and not self._scheduler.has_attempted("counters")
        is_confirmed = self._has_native_growth and self._native_interval_count >= 2
        if is_partly_native and (is_confirmed or is_first_chance):
            self._request_native_tracer(TUNING.repeat_count * target_bytes)
        # Graph tracing allocates so often that tracemalloc would cost seconds, and its source line is already known.
        has_grown = max(delta.attributed_bytes, delta.resident_bytes) > TUNING.resolution_bytes
        if grown_retainers and not is_mostly_native and delta.graph_bytes <= 0 and has_grown:
            is_expensive = (
                block_bytes > TUNING.growth_ratio * TUNING.min_growth_bytes
            )  # tracing so many blocks takes seconds
            self._request_tracemalloc(grown_retainers, target_bytes, is_expensive=is_expensive)

    def request_container_tracer(self, probes: dict[int, ContainerProbe]) -> None:
        if probes:
            request = TracerRequest(ContainerTracer, partial(ContainerTracer, self._user, probes), TUNING.noise_bytes)
            self._scheduler.request_tracer(f"containers {sorted(probes)}", request)

    def _request_tracemalloc(self, grown_retainers: list[Retainer], target_bytes: int, *, is_expensive: bool) -> None:
        """Request it if static analysis found no line. Otherwise it only adds the allocating line, so must be cheap."""
        first = grown_retainers[0]
        large_retainers = [retainer for retainer in grown_retainers if retainer.bytes >= first.bytes / 2]
        if not any(retainer.stored_at for retainer in large_retainers):
            item_types = (retainer.type for retainer in large_retainers if retainer.count > 1)
            target_type = next((name for name in item_types if name not in _COMMON_TYPES), "")
        elif not is_expensive and sum(first.kinds.get(kind, 0) for kind in _TRACEMALLOC_KINDS) >= first.bytes / 2:
            target_type = ""
        else:
            return
        request = TracerRequest(
            TracemallocTracer, partial(TracemallocTracer, self._user, target_type), target_bytes, self._max_step_count
        )
        self._scheduler.request_tracer(f"python {target_type}", request)

    def _request_native_tracer(self, target_bytes: int) -> None:
        """Request the counter tracer first, since it is cheaper than memray."""
        if not self._scheduler.has_attempted("counters"):
            request = TracerRequest(
                CounterTracer, partial(CounterTracer, self._user), target_bytes, self._max_step_count
            )
            self._scheduler.request_tracer("counters", request)
            return
        if self._native_bytes < TUNING.outlier_ratio * TUNING.min_growth_bytes:  # memray costs seconds
            return
        if MemrayTracer.is_possible():
            request = TracerRequest(MemrayTracer, partial(MemrayTracer, self._user), target_bytes, self._max_step_count)
            self._scheduler.request_tracer("memray", request)
        else:
            self._write_record(Note(NoteCode.MEMRAY_UNAVAILABLE))
