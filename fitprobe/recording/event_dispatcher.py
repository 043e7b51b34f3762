"""Decides which events get a sample and which samples get a snapshot. One lock serializes all of that work."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from fitprobe.recording import overhead
from fitprobe.recording.blocks import ActiveBlocks
from fitprobe.recording.memory_headroom import MemoryHeadroom
from fitprobe.recording.record_queue import RecordQueue
from fitprobe.recording.sampler import Sampler
from fitprobe.recording.sampling_policy import SamplingPolicy
from fitprobe.recording.snapshot_policy import SnapshotPolicy
from fitprobe.recording.step_counter import StepCounter
from fitprobe.recording.step_profiler import StepProfiler
from fitprobe.runtime.background_thread import (
    BackgroundThread,
    get_sampling_interval,
    is_background_thread,
    is_importing,
)
from fitprobe.runtime.error_guard import ErrorGuard
from fitprobe.runtime.gc_control import pause_collector
from fitprobe.runtime.overhead_budget import Activity
from fitprobe.runtime.signals import block_signals, defer_signals
from fitprobe.runtime.tuning import TUNING
from fitprobe.tracefile.notes import Note, NoteCode
from fitprobe.tracefile.schema import Sample
from fitprobe.tracefile.steps import END_BOUNDARY, START_BOUNDARY, Boundary
from fitprobe.units import MB

if TYPE_CHECKING:
    from fitprobe.recording.snapshot_controller import SnapshotController

# Waiting for another thread's snapshot is bounded, since that snapshot may need a lock that this thread holds.
BOUNDARY_LOCK_TIMEOUT_SECONDS = 5
STEP_LOCK_TIMEOUT_SECONDS = 0.02  # long enough for the background thread to finish a sample
# Growth inside a step gets a snapshot only if it threatens the memory limit.
MIN_SPIKE_BYTES, SPIKE_HEADROOM_FRACTION = 256 * MB, 0.25

# A server that grows more slowly keeps running during a snapshot, which then differs little from its sample.
MAX_CONCURRENT_BYTES_PER_SECOND = 8 * MB

_SAMPLE_ACTIVITY = "taking a sample"
_SNAPSHOT_ACTIVITY = "taking a snapshot"
_TRACER_ACTIVITY = "tracing allocations"

SnapshotCallback = Callable[[Callable[[], bytes] | None], None]
"""Called after each snapshot but the final one, under the lock, with a function that reads the trace so far.

The argument is None if only `snapshot_every` asked for the snapshot, so the number of reads is logarithmic.
"""


class SampleEvent(Struct):
    boundary: Boundary | None = None
    is_required: bool = False  # gets a sample regardless of the overhead budget
    is_last: bool = False  # objects that are retained now may be freed before the next event
    is_timer: bool = False
    needs_snapshot: bool = False
    is_in_step: bool = False  # activations may be alive, as at a timer event during a framework call
    is_request: bool = False  # of a server, whose clients would all wait for a snapshot
    is_snapshot_due: bool = False  # as an earlier sample has shown


class EventDispatcher:
    latest_sample: Sample

    def __init__(
        self,
        sampler: Sampler,
        steps: StepCounter,
        blocks: ActiveBlocks,
        *,
        record_queue: RecordQueue,
        guard: ErrorGuard,
        initial_headroom_bytes: int,
        create_controller: Callable[[], "SnapshotController"],
        on_snapshot: SnapshotCallback,
        call_at_next_line: Callable[[Callable[[], None]], bool],
    ) -> None:
        self.is_warming_up = False
        self.sampling_enabled = True  # while False, batches and other short steps are only counted
        self.next_step_time = 0.0  # the same until this value of `time.perf_counter`
        self.lock = threading.Lock()
        self.background_thread = BackgroundThread(self._handle_timer, get_interval=self._get_timer_interval)
        self._sampler, self._steps, self._blocks = sampler, steps, blocks
        self._snapshot_policy = SnapshotPolicy(
            lambda: sampler.peaks.find_position().stage is not None, initial_headroom_bytes
        )
        self.step_profiler = StepProfiler(sampler.peaks)
        self._record_queue, self._guard = record_queue, guard
        self._create_controller, self._on_snapshot = create_controller, on_snapshot
        self._controller: SnapshotController | None = None
        self._hook_policy = SamplingPolicy(sampler.budget, Activity.HOOK_SAMPLES)
        self._timer_policy = SamplingPolicy(sampler.budget, Activity.TIMER_SAMPLES)
        self._spike_threshold_bytes = max(initial_headroom_bytes * SPIKE_HEADROOM_FRACTION, MIN_SPIKE_BYTES)
        self._baseline_footprint = self._owner_thread_id = 0
        self._call_at_next_line, self._is_waiting_for_line = call_at_next_line, False
        self._last_hook_time = self._overhead_start_time = 0.0
        self._is_stopped = self._has_concurrent_snapshot = False

    def start(self, *, needs_snapshot: bool = False) -> None:
        """Take the first sample and start the background thread. All time so far counts as overhead."""
        self.is_warming_up = False
        self._sampler.overhead.seconds = self._sampler.elapsed_seconds
        self.force_sample(SampleEvent(START_BOUNDARY))
        self.background_thread.start()
        if needs_snapshot:  # only now can it run on that thread
            self.force_sample(SampleEvent(needs_snapshot=True))

    def stop(self) -> None:
        self.disable_events()
        self.background_thread.stop()

    def disable_events(self) -> None:
        self._is_stopped = True

    def release_controller(self) -> None:
        """Abandon the active tracers and drop the state that snapshots keep."""
        controller, self._controller = self._controller, None
        if controller:
            controller.tracer_scheduler.discard_tracers()

    def stop_memray(self) -> None:
        """Stop an active memray capture. The caller must hold the lock."""
        if self._controller:
            self._controller.tracer_scheduler.stop_memray()

    def stop_tracers(self) -> None:
        """Stop the tracers of allocations, and write their results. The caller must hold the lock."""
        if self._controller and self._is_tracing:
            self._update_tracers(self._controller, 0, stop_all=True, is_in_step=True)

    def submit_event(self, event: SampleEvent) -> None:
        """Take a sample if the sampling policy asks for one. Most events cost only one clock read."""
        # The threads of a server would pile up behind a snapshot, and then sample requests that had ended long ago.
        if event.is_request and (self._has_concurrent_snapshot or self.lock.locked()):
            return
        now = self._sampler.elapsed_seconds
        if event.is_timer:
            policy, timeout_seconds = self._timer_policy, 0.0
        else:
            policy, timeout_seconds, self._last_hook_time = self._hook_policy, STEP_LOCK_TIMEOUT_SECONDS, now
        is_forced = event.is_required and policy.should_sample_required(event.boundary)
        is_forced |= self._is_tracing
        is_forced |= self.step_profiler.is_active and not event.is_timer
        if event.boundary:
            is_forced |= self._blocks.needs_every_boundary or policy.should_sample_call(now)
            timeout_seconds = BOUNDARY_LOCK_TIMEOUT_SECONDS
        if not (is_forced or now >= policy.next_poll_time):
            return
        with self._lock_for_sampling(timeout_seconds) as is_acquired:
            if is_acquired:
                if is_forced or policy.is_overdue(now) or self._poll_memory(policy, now):
                    self._process_event(event, policy)
            elif event.boundary and not (self._is_stopped or self.is_lock_owner):
                self._record_queue.enqueue_records(Note(NoteCode.BOUNDARY_SKIPPED, (str(timeout_seconds),)))

    def submit_short_step(self, event: SampleEvent) -> None:
        """Submit `event`, and skip further ones until the next poll or, if its interval is long, timer call."""
        self.submit_event(event)
        policy, now = self._hook_policy, self._last_hook_time
        needs_every_step = self.is_warming_up or self.step_profiler.is_active or self._is_tracing
        needs_every_step |= bool(event.boundary) and self._blocks.needs_every_boundary
        is_sampling_calls = bool(event.boundary) and policy.is_sampling_calls(now)
        next_time = min(policy.next_poll_time, policy.next_call_time) if is_sampling_calls else policy.next_poll_time
        self.next_step_time = 0.0 if needs_every_step else self._sampler.started_at + next_time
        is_due_soon = is_sampling_calls or policy.get_poll_interval(now) < 2 * TUNING.min_timer_seconds
        self.sampling_enabled = needs_every_step or is_due_soon or not self.background_thread.is_running

    def submit_batch(self) -> None:
        if time.perf_counter() >= self.next_step_time:
            self.submit_short_step(SampleEvent(is_required=self.is_warming_up))

    def force_sample(self, event: SampleEvent) -> None:
        with self._lock_for_sampling(-1) as is_acquired:
            if is_acquired:
                self._process_event(event, self._hook_policy)

    def expect_warm_up(self) -> None:
        self.is_warming_up = True
        self._enable_sampling()

    def expect_epochs(self, epoch_count: int) -> None:
        self._snapshot_policy.fit_warm_up.begin_fit(self.latest_sample, epoch_count)

    def prepare_epoch_end(self) -> None:
        if self._controller and self._controller.tracer_scheduler.has_pending_requests:
            with self._lock_for_sampling(0) as is_acquired:
                if is_acquired:
                    self._start_tracers(self._controller, before_epoch_end=True)

    def acquire_lock(self, release_stack: ExitStack, timeout_seconds: float) -> bool:
        """Hold the lock until `release_stack` closes. Return False on timeout, or if this thread is sampling."""
        if self.is_lock_owner or not self.lock.acquire(timeout=timeout_seconds):
            return False
        release_stack.callback(self.lock.release)
        return True

    @property
    def is_lock_owner(self) -> bool:
        """Whether the calling thread is taking a sample, or waiting for the snapshot that follows it."""
        return self._owner_thread_id == threading.get_ident()

    @property
    def is_sampling_calls(self) -> bool:
        return self._hook_policy.is_sampling_calls(self._sampler.elapsed_seconds)

    @property
    def _is_tracing(self) -> bool:
        return self._controller is not None and bool(self._controller.tracer_scheduler.active_requests)

    @property
    def _is_full_heap_scope(self) -> bool:
        return self._controller is not None and self._controller.scope.is_full_heap

    def _poll_memory(self, policy: SamplingPolicy, now: float) -> bool:
        """Return whether memory has changed enough for a sample."""
        with self._sampler.budget.charge_time(policy.activity):
            return policy.should_sample(now, self._sampler.poll_memory_bytes())

    @contextmanager
    def _lock_for_sampling(self, timeout_seconds: float) -> Iterator[bool]:
        """Yield whether the lock was acquired. The block is guarded, and its duration counts as overhead."""
        with defer_signals():
            if (
                self._is_stopped
                # A signal handler or a finalizer can re-enter while this thread holds the lock.
                or self._owner_thread_id == threading.get_ident()
                or not self.lock.acquire(timeout=timeout_seconds)
            ):
                yield False
                return
            try:
                self._owner_thread_id, self._overhead_start_time = threading.get_ident(), time.perf_counter()
                with self._guard(_SAMPLE_ACTIVITY):
                    yield not self._is_stopped
                self._sampler.overhead.seconds += time.perf_counter() - self._overhead_start_time
            finally:
                self._owner_thread_id = 0
                self.lock.release()

    def _get_timer_interval(self, age_seconds: float) -> float:
        """Return the shortest interval while a peak builds up with no hook to show its line."""
        if self.step_profiler.is_active:
            return self.step_profiler.poll_interval
        is_unhooked = self._sampler.elapsed_seconds - self._last_hook_time >= TUNING.max_timer_seconds
        return get_sampling_interval(0 if self._sampler.peaks.is_rising and is_unhooked else age_seconds)

    def _handle_line(self) -> None:
        with self._lock_for_sampling(STEP_LOCK_TIMEOUT_SECONDS) as is_acquired:
            if is_acquired:
                has_location_changed = self._controller is not None and self._controller.has_location_changed
                self._process_event(SampleEvent(is_snapshot_due=has_location_changed), self._timer_policy)
        self._is_waiting_for_line = False

    def _take_concurrent_snapshot(self) -> None:
        with self._lock_for_sampling(STEP_LOCK_TIMEOUT_SECONDS) as is_acquired:
            if is_acquired:
                self._process_event(SampleEvent(is_snapshot_due=True), self._timer_policy)
        self._has_concurrent_snapshot = False

    def _enable_sampling(self) -> None:
        self.sampling_enabled, self.next_step_time = True, 0.0
        self._steps.reset_limits()

    def _handle_timer(self) -> None:
        self._enable_sampling()
        self._has_concurrent_snapshot = False  # its task is lost if a fork has restarted this thread
        interval = self.background_thread.interval
        if self.step_profiler.is_active:
            self.step_profiler.poll_memory()
            interval = max(interval, TUNING.min_timer_seconds)
        if self._controller and self._controller.tracer_scheduler.has_deferred_request:
            with self._lock_for_sampling(0) as is_acquired:
                if is_acquired:
                    self._start_tracers(self._controller)
        if self._steps.poll_progress():
            self._last_hook_time = max(self._last_hook_time, self._sampler.elapsed_seconds - interval / 2)
        if self._sampler.elapsed_seconds - self._last_hook_time >= interval or self._is_tracing:
            self.submit_event(SampleEvent(is_timer=True))

    def _process_event(self, event: SampleEvent, policy: SamplingPolicy) -> None:
        """Write a sample, then stop the tracers that are done and take a snapshot if one is due."""
        sampler, controller = self._sampler, self._controller
        self._enable_sampling()  # this sample may change the poll interval, or start a tracer
        is_in_import = event.is_timer and is_importing()
        self.is_warming_up |= is_in_import
        if self._is_tracing:
            sampler.overhead.account_traced_time(self.latest_sample, sampler.elapsed_seconds)
        if controller and controller.tracer_scheduler.is_memray_starting:
            sampler.account_memray_pages(self.latest_sample)
        step_counts = self._steps.get_counts()
        exact = event.boundary in (START_BOUNDARY, END_BOUNDARY) or (event.is_last and controller is not None)
        interval_seconds = sampler.elapsed_seconds - self.latest_sample.time if event.is_request else 0.0
        with sampler.budget.charge_time(policy.activity):
            sample = self.latest_sample = sampler.write_sample(
                event.boundary, step_counts, warming=self.is_warming_up, exact=exact
            )
            policy.record_sample(sample.time, sample.resident + sample.pool + sample.children)

        growth_bytes, is_due = 0, event.needs_snapshot or event.is_snapshot_due
        is_requested = bool(event.boundary) and self._blocks.count_boundary(sample)
        # A program that has called no hook for two timer intervals is in a loop without hooks.
        # Inside a step, a timer sample includes graph tracing and activations, which are not growth.
        is_step_running = self._steps.calls.is_any_running or (
            bool(step_counts) and sample.time - self._last_hook_time < 2 * TUNING.max_timer_seconds
        )
        if is_in_step := event.is_in_step or (event.is_timer and is_step_running):
            is_due = sample.footprint - self._baseline_footprint > self._spike_threshold_bytes
            if is_due:
                self._baseline_footprint = sample.footprint
                self._snapshot_policy.observe_net_growth(sample)
        elif not is_in_import:
            self.is_warming_up, self._baseline_footprint = False, sample.footprint
            growth_bytes = self._snapshot_policy.observe_sample(sample)
            is_due |= self._snapshot_policy.is_due(sample, is_last=event.is_last)

        if not event.is_timer:
            self._record_queue.enqueue_records(*filter(None, [self.step_profiler.observe_hook_sample(sample)]))

        is_end = event.boundary == END_BOUNDARY
        if controller and self._is_tracing:
            stop_all = is_end or is_requested or event.is_last or event.needs_snapshot
            self._update_tracers(controller, growth_bytes, stop_all=stop_all, is_in_step=is_in_step)
            is_due |= controller.has_location_changed
        # Beside a running job, a snapshot competes for the GIL and mixes several moments, so the job is stopped at its
        # next line. If none has begun by the next timer event, the job is waiting or in native code.
        if is_due and event.is_timer and not is_in_step and not self._is_waiting_for_line:
            self._is_waiting_for_line = self._call_at_next_line(self._handle_line)
            is_due = not self._is_waiting_for_line
        is_slow_server = growth_bytes < interval_seconds * MAX_CONCURRENT_BYTES_PER_SECOND
        if is_due and is_slow_server and not (is_requested or self._is_tracing) and self.background_thread.is_running:
            self._has_concurrent_snapshot, is_due = True, False
            self.background_thread.submit_task(self._take_concurrent_snapshot)
        # An active tracer would trace the snapshot's own allocations, so the snapshot is deferred.
        if (is_due or is_requested) and not (controller and controller.tracer_scheduler.is_tracing_allocations):
            if not (is_requested or is_in_step or is_end or event.needs_snapshot or is_background_thread()):
                sample = self._sample_after_queued_work(sample)
            was_full_heap = self._is_full_heap_scope
            self._take_snapshot(sample, is_due=is_due, full_heap=event.needs_snapshot)
            if is_due:  # `snapshot_every` does not shift the triggered snapshots
                has_scope_expanded = self._is_full_heap_scope > was_full_heap
                self._snapshot_policy.record_snapshot(sample, has_scope_expanded=has_scope_expanded)
            if self._controller and self._controller.tracer_scheduler.has_pending_requests and not is_end:
                # What loader threads allocated during the snapshot must not count as growth that a tracer has observed.
                self._snapshot_policy.update_triggers(sampler.take_sample(None, sample.steps, warming=False))
                self._start_tracers(self._controller)
        elif controller and not (is_end or self._is_waiting_for_line or self._has_concurrent_snapshot):
            is_round_start = event.is_required and bool(event.boundary)
            if is_round_start or (controller.tracer_scheduler.has_blocked_request and not is_in_step):
                self._start_tracers(controller, only_passive=True)
        if self.step_profiler.is_active and not event.is_timer:
            self.background_thread.run_task(lambda: None)  # ends its wait, so that the short interval applies

    def _sample_after_queued_work(self, sample: Sample) -> Sample:
        """Return `sample` without the temporaries of queued steps, which no retainer of a snapshot would hold.

        It is not written: among samples that all include those temporaries, it would look like a release.
        """
        start_time = time.perf_counter()
        if self._sampler.wait_for_queued_work():
            self._overhead_start_time += time.perf_counter() - start_time  # the job has advanced meanwhile
            later = self._sampler.take_sample(sample.boundary, sample.steps, warming=sample.warming, exact=True)
            self._snapshot_policy.observe_net_growth(sample := replace(later, index=sample.index))
        return sample

    def _take_snapshot(self, sample: Sample, *, is_due: bool, full_heap: bool) -> None:
        sampler, headroom = self._sampler, MemoryHeadroom()
        if skip_reason := headroom.get_snapshot_skip_reason():
            return self._record_queue.write(Note(NoteCode.SNAPSHOT_SKIPPED, (skip_reason,)))
        module_count, was_full_heap = len(sys.modules), self._is_full_heap_scope

        def run_snapshot() -> None:
            with self._guard(_SNAPSHOT_ACTIVITY), pause_collector(), sampler.release_freed_pages(), block_signals():
                if self._controller is None:
                    self._controller = self._create_controller()
                growth = self._snapshot_policy.growth_stats
                self._controller.take_snapshot(sample, growth, headroom, full_heap=full_heap)
                if sample.boundary != END_BOUNDARY:
                    self._on_snapshot(self._record_queue.writer.read_contents if is_due else None)

        def get_max_retained_bytes() -> int:
            baseline_bytes = overhead.MAX_BASELINE_BYTES + overhead.MAX_BASELINE_BYTES_PER_BLOCK * sample.blocks
            has_scope_expanded = self._is_full_heap_scope > was_full_heap
            import_bytes = overhead.MAX_BYTES_PER_MODULE * max(0, len(sys.modules) - module_count)
            return overhead.MAX_SNAPSHOT_BYTES + import_bytes + has_scope_expanded * baseline_bytes

        with sampler.track_profiler_memory(get_max_retained_bytes), sampler.children.exclude_copied_pages():
            self.background_thread.run_task(run_snapshot)

    def _start_tracers(self, controller: "SnapshotController", **timing: bool) -> None:
        if controller.tracer_scheduler.has_pending_requests and _TRACER_ACTIVITY not in self._guard.failed:
            with self._guard_tracers():
                controller.tracer_scheduler.start_requested(self.latest_sample.sum_step_counts(), **timing)

    def _update_tracers(self, controller: "SnapshotController", growth_bytes: int, **timing: bool) -> None:
        with self._guard_tracers():
            controller.update_tracers(self.latest_sample, growth_bytes, **timing)

    @contextmanager
    def _guard_tracers(self) -> Iterator[None]:
        with self._guard(_TRACER_ACTIVITY):
            yield
        self._sampler.expire_counters()  # a tracer's window ends by the growth that the next sample shows
