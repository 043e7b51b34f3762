"""Starts the requested tracers, and stops each once it has observed enough growth or steps. Time is only a cap."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass

from fitprobe.heap.resize_guard import bind_array_resize
from fitprobe.recording.memory_headroom import MemoryHeadroom
from fitprobe.runtime.tuning import TUNING
from fitprobe.tracefile.fields import Location, Record
from fitprobe.tracefile.notes import Note, NoteCode
from fitprobe.tracefile.schema import NEGLIGIBLE_FRACTION, Allocation
from fitprobe.tracers.container_tracer import ContainerTracer
from fitprobe.tracers.counter_tracer import CounterTracer
from fitprobe.tracers.line_tracer import LineEventTracer, LineTracer
from fitprobe.tracers.memray_tracer import MemrayTracer
from fitprobe.tracers.tracemalloc_tracer import TracemallocTracer

MAX_REQUESTS = 2 * TUNING.repeat_count

PauseEvents = Callable[[], AbstractContextManager[bool]]
TrackMemory = Callable[[], AbstractContextManager[None]]
Tracer = ContainerTracer | LineTracer | CounterTracer | TracemallocTracer | MemrayTracer


@dataclass
class TracerRequest:
    """A request is attempted after a snapshot, just before the end of an epoch, and then once more."""

    tracer_class: type[Tracer]
    start_tracer: Callable[[], Tracer]
    target_bytes: int  # the growth to observe
    max_step_count: int = 0  # the steps in which that growth is expected; 0 if the job counts none
    attempt_count: int = 0
    is_satisfied: bool = False
    is_blocked: bool = False  # it was due while a conflicting tracer was active
    # The state of the current attempt:
    tracer: Tracer | None = None
    start_time: float = 0.0
    start_step: int = 0
    growth_bytes: int = 0
    increase_count: int = 0
    is_at_epoch_end: bool = False

    @property
    def is_passive(self) -> bool:
        """Whether it traces no allocations, so that it is cheap and a snapshot can run beside it."""
        return self.tracer_class is ContainerTracer

    @property
    def is_pending(self) -> bool:
        max_attempt_count = TUNING.repeat_count ** (1 + self.is_passive)
        return self.tracer is None and not self.is_satisfied and self.attempt_count < max_attempt_count

    @property
    def has_reached_target(self) -> bool:
        if isinstance(self.tracer, ContainerTracer):
            return self.tracer.has_results
        if self.tracer_class is LineTracer:
            return self.growth_bytes >= self.target_bytes and self.tracer is not None and bool(self.tracer.lines)
        # Without steps, a timer ends the window, which may still be inside the first line that grows.
        if isinstance(self.tracer, CounterTracer) and not self.max_step_count and not self.tracer.has_results:
            return False
        # The native tracers can slow the job tenfold, and more of a steady pattern adds no information.
        is_steady = self.increase_count >= TUNING.repeat_count**2 or self.is_at_epoch_end
        can_stop_early = is_steady and self.tracer_class is not TracemallocTracer
        return self.growth_bytes >= (self.target_bytes / TUNING.repeat_count if can_stop_early else self.target_bytes)

    def is_expired(self, step: int, now: float, *, is_in_step: bool) -> bool:
        # tracemalloc slows the job most, so it gets the whole cap only to reach the end of a step.
        is_shortened = self.tracer_class is TracemallocTracer and not is_in_step
        max_seconds = TUNING.max_tracer_seconds / (TUNING.repeat_count if is_shortened else 1)
        return 0 < self.max_step_count <= step - self.start_step or now - self.start_time > max_seconds


@dataclass(frozen=True)
class TracerResult:
    tool: str
    growth_bytes: int
    allocations: list[Allocation]
    executed_lines: set[tuple[str, int]]
    store_locations: dict[int, Location]  # by retainer id


class TracerScheduler:
    def __init__(
        self,
        write_record: Callable[[Record], None],
        clock: Callable[[], float] = time.perf_counter,
        pause_events: PauseEvents = lambda: nullcontext(True),
        track_memory: TrackMemory = nullcontext,
    ) -> None:
        """`track_memory` encloses only the start and the stop of a tracer, since other threads allocate meanwhile."""
        self._pause_events, self._track_memory = pause_events, track_memory
        self.has_deferred_request = False  # memray could not start in a hook, so the timer must start it
        self._write_record, self._clock = write_record, clock
        self._requests: dict[str, TracerRequest] = {}
        self.active_requests: list[TracerRequest] = []
        self.expects_growth_at_epoch_ends = False
        # Kept until `discard_tracers`: a thread may look a method up before a tracer starts, and call it afterwards.
        self._patches = ExitStack()
        self._patches.enter_context(bind_array_resize())

    @property
    def has_pending_requests(self) -> bool:
        return any(request.is_pending for request in self._requests.values())

    @property
    def has_blocked_request(self) -> bool:
        """Whether a request has waited for the tracers that have now stopped."""
        return not self.active_requests and any(request.is_blocked for request in self._requests.values())

    @property
    def is_tracing_allocations(self) -> bool:
        return not all(request.is_passive for request in self.active_requests)

    @property
    def is_memray_starting(self) -> bool:
        return any(
            request.tracer_class is MemrayTracer and request.growth_bytes < request.target_bytes / TUNING.repeat_count
            for request in self.active_requests
        )

    def has_attempted(self, name: str) -> bool:
        return name in self._requests and self._requests[name].attempt_count > 0

    def request_tracer(self, name: str, request: TracerRequest) -> None:
        if len(self._requests) < MAX_REQUESTS:
            self._requests.setdefault(name, request)

    def start_requested(self, step: int, *, before_epoch_end: bool = False, only_passive: bool = False) -> None:
        for request in self._requests.values():
            tracer_class, active = request.tracer_class, self.active_requests
            is_expected_timing = before_epoch_end == self.expects_growth_at_epoch_ends
            is_untried_timing = before_epoch_end != request.is_at_epoch_end
            is_due = (is_expected_timing, is_untried_timing, True)[min(request.attempt_count, 2)]
            is_due = request.is_passive or request.is_blocked or (is_due and not only_passive)
            # Any other tracer would attribute memray's own allocations to the user's code.
            has_conflict = bool(active) and MemrayTracer in (tracer_class, active[0].tracer_class)
            has_conflict |= issubclass(tracer_class, LineEventTracer) and any(
                issubclass(other.tracer_class, LineEventTracer) for other in active
            )
            request.is_blocked = request.is_pending and is_due and has_conflict and not request.attempt_count
            if request.is_pending and is_due and not has_conflict:
                is_memray = tracer_class is MemrayTracer
                with self._track_memory(), self._pause_events() if is_memray else nullcontext(True) as can_start:
                    if can_start:
                        self._start_tracer(request, step, before_epoch_end)
                self.has_deferred_request = not can_start if is_memray else self.has_deferred_request

    def _start_tracer(self, request: TracerRequest, step: int, before_epoch_end: bool) -> None:
        request.attempt_count, request.is_at_epoch_end = request.attempt_count + 1, before_epoch_end
        if MemoryHeadroom().available_bytes < request.tracer_class.get_required_bytes():
            self._write_record(Note(NoteCode.TRACER_SKIPPED, (request.tracer_class.tool,)))
        elif request.tracer_class.is_possible():
            request.tracer, request.growth_bytes, request.increase_count = request.start_tracer(), 0, 0
            request.start_time, request.start_step = self._clock(), step
            self.active_requests.append(request)

    def stop_finished(
        self, step: int, growth_bytes: int, *, stop_all: bool = False, is_in_step: bool = False
    ) -> list[TracerResult]:
        """Add `growth_bytes` to each active request, and return the results of the tracers that stop.

        With `is_in_step`, implausibly large allocations are dropped, since temporaries then appear to be retained.
        """
        results = []
        for request in list(self.active_requests):
            tracer = request.tracer
            assert tracer is not None
            request.growth_bytes += growth_bytes
            request.increase_count += bool(growth_bytes)
            is_satisfied = request.has_reached_target
            is_expired = request.is_expired(step, self._clock(), is_in_step=is_in_step)
            if is_satisfied or (stop_all and not request.is_passive) or is_expired or tracer.is_full():
                self.active_requests.remove(request)
                request.tracer = None
                plausible_bytes = TUNING.outlier_ratio * (request.growth_bytes + request.target_bytes)
                max_bytes = plausible_bytes if is_in_step else math.inf
                negligible_bytes = int(NEGLIGIBLE_FRACTION * request.growth_bytes)
                with self._track_memory():
                    traced = tracer.close(negligible_bytes) if isinstance(tracer, MemrayTracer) else tracer.close()
                allocations = [allocation for allocation in traced if allocation.bytes <= max_bytes]
                locations = tracer.get_store_locations() if isinstance(tracer, ContainerTracer) else {}
                results.append(TracerResult(tracer.tool, request.growth_bytes, allocations, tracer.lines, locations))
                request.is_satisfied = is_satisfied or sum(item.bytes for item in allocations) >= request.target_bytes
        return results

    def stop_memray(self) -> None:
        """Stop an active memray capture, which the next `stop_finished` can still read."""
        for request in self.active_requests:
            if isinstance(request.tracer, MemrayTracer):
                request.tracer.stop()

    def discard_tracers(self) -> None:
        self._requests.clear()
        with self._patches:
            while self.active_requests:
                if tracer := self.active_requests.pop().tracer:
                    tracer.discard_state()
