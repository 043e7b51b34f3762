"""Implements `EventSink`: counts the steps that adapters report, and submits them to the dispatcher as events."""

import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from fitprobe.adapters.base import Adapter
from fitprobe.adapters.out_of_memory import (
    BUILT_IN_ERROR_TYPES,
    FailedRequest,
    find_failed_request,
    parse_failed_request,
)
from fitprobe.collectors.child_processes import ChildProcessCollector
from fitprobe.recording.blocks import ActiveBlocks
from fitprobe.recording.event_dispatcher import EventDispatcher, SampleEvent
from fitprobe.recording.mark_counter import MarkCounter
from fitprobe.recording.peak_tracker import PeakTracker
from fitprobe.recording.record_queue import RecordQueue
from fitprobe.recording.sampling_policy import is_sampled_number
from fitprobe.recording.step_counter import StepCounter
from fitprobe.runtime.background_thread import is_background_thread
from fitprobe.runtime.error_guard import ErrorGuard
from fitprobe.runtime.monitoring_tool import MonitoringTool
from fitprobe.runtime.user_code import UserCodeClassifier, get_innermost_frames
from fitprobe.tracefile.peak_records import HOST, AllocationFailure, Workload
from fitprobe.tracefile.schema import End, LibraryState, Workers
from fitprobe.tracefile.steps import (
    END_BOUNDARY,
    OUT_OF_MEMORY_BOUNDARY,
    STEP_IDS,
    Boundary,
    BoundaryKind,
    Step,
    build_step_boundary,
)
from fitprobe.units import MB

MAX_FAILURES = 100
_LONG_STEPS = (Step.TRIAL, Step.FIT, Step.MODEL_LOAD)
_ERROR_ACTIVITY = "recording an out-of-memory error"


class RecordingSink:
    def __init__(
        self,
        dispatcher: EventDispatcher,
        steps: StepCounter,
        *,
        adapters: Sequence[Adapter],
        children: ChildProcessCollector,
        record_queue: RecordQueue,
        guard: ErrorGuard,
        user: UserCodeClassifier,
        blocks: ActiveBlocks,
        peaks: PeakTracker,
        monitoring_tool: MonitoringTool,
    ) -> None:
        self.user, self.guard = user, guard
        self.get_model: Callable[[], Any] = blocks.get_model
        self.calls, self.batches, self.step_counts = steps.calls, steps.batches, steps.counts
        self.sampling_gate = self._dispatcher = dispatcher
        self._adapters, self._children, self._record_queue = adapters, children, record_queue
        self._steps, self._blocks = steps, blocks
        self._started_call_counts: Counter[Step] = Counter()
        self._mark_counter = MarkCounter(record_queue.step_table, steps.mark_counts)
        self._peaks, self.stage_by_code = peaks, peaks.stage_by_code
        self.monitoring_tool = monitoring_tool
        self.monitoring_tool.error_types = BUILT_IN_ERROR_TYPES
        self._failure_key, self._failure_count = (0, 0), 0

    def count_step(self, step: Step) -> None:
        dispatcher = self._dispatcher
        if (calls := self.calls.by_thread) and threading.get_ident() in calls:
            if dispatcher.sampling_enabled:
                dispatcher.submit_short_step(SampleEvent())
            return
        counter = self.step_counts[step]
        count = counter.count = counter.count + 1
        if count.bit_count() == 1 or (dispatcher.sampling_enabled and time.perf_counter() >= dispatcher.next_step_time):
            dispatcher.submit_short_step(self._create_step_event(step, count))
        counter.limit = 0 if dispatcher.sampling_enabled else (1 << count.bit_length()) - 1

    def count_mark(self, name: str) -> None:
        self.step_counts[Step.MARK].count += 1
        step_id, count = self._mark_counter.count_mark(name)
        dispatcher = self._dispatcher
        if is_sampled_number(count) or (
            dispatcher.sampling_enabled and time.perf_counter() >= dispatcher.next_step_time
        ):
            dispatcher.submit_short_step(SampleEvent(Boundary(BoundaryKind.STEP, step_id, count), is_required=True))

    def expect_warm_up(self) -> None:
        self._dispatcher.expect_warm_up()

    def register_child(self, pid: int | None = None) -> None:
        if not self._dispatcher.is_lock_owner:  # otherwise it is a helper process of the profiler
            self._children.expect_child(pid)
            main_id = threading.main_thread().ident or 0
            location = self.user.find_calling_line() or self.user.find_calling_line(get_innermost_frames().get(main_id))
            if location:
                self._record_queue.enqueue_records(Workers(0, location))

    def begin_call(self, step: Step, epoch_count: int) -> None:
        count = self._started_call_counts[step] = self._started_call_counts[step] + 1
        self.batches.update_count()
        self._steps.reset_limits()  # only `count_step` omits the steps inside a call
        # Keras raises thousands in a call, whose wrapper sees any that ends it.
        self.monitoring_tool.mute_exceptions(True)
        if step is Step.FIT:
            is_required = self._dispatcher.is_sampling_calls
            boundary = Boundary(BoundaryKind.CALL, STEP_IDS[step], count)
            self._dispatcher.submit_event(SampleEvent(boundary, is_required=is_required))
            self._dispatcher.expect_epochs(epoch_count)
        if count == 1:
            self.expect_warm_up()

    def exit_call(self) -> None:
        with self.guard("counting batches"):
            self.batches.update_count()
        self.suspend_step_hooks(False)
        self.monitoring_tool.mute_exceptions(False)

    def complete_call(self, step: Step) -> None:
        count = self._steps.increment_count(step)
        self._dispatcher.submit_event(self._create_step_event(step, count))

    def suspend_step_hooks(self, is_suspended: bool) -> None:
        with self.guard("switching the step hooks"):
            for adapter in self._adapters:
                adapter.suspend_step_hooks(is_suspended)

    def prepare_epoch_end(self, logs: Any) -> None:
        dispatcher = self._dispatcher
        if (baseline := self._blocks.get_epoch_log_baseline()) and isinstance(logs, dict):
            dispatcher.submit_event(SampleEvent(is_required=True))
            footprint = dispatcher.latest_sample.footprint
            growth_bytes = footprint - baseline.footprint
            logs.update(memory_mb=footprint / MB, memory_growth_mb=growth_bytes / MB)
        dispatcher.prepare_epoch_end()

    def end_epoch(self, *, is_last: bool, is_only_epoch: bool) -> None:
        # For a fit of one epoch, the sample at the end of the fit suffices.
        is_required = not is_only_epoch or self._dispatcher.is_sampling_calls
        count = self._steps.increment_count(Step.EPOCH)
        self._dispatcher.submit_event(
            SampleEvent(build_step_boundary(Step.EPOCH, count), is_required=is_required, is_last=is_last)
        )

    def record_workload(self, workload: Workload) -> None:
        location = None if workload.is_addition else self.user.find_calling_line()
        self._record_queue.enqueue_records(replace(workload, location=location))
        self._dispatcher.submit_event(SampleEvent(is_required=True, is_in_step=True))
        self._dispatcher.step_profiler.is_requested |= bool(workload.gradient_bytes and not workload.step_bytes)

    def record_shutdown(self) -> None:
        self._dispatcher.force_sample(SampleEvent(END_BOUNDARY, is_last=True))
        with self.guard("ending the trace"):
            self._dispatcher.stop()
            self._record_queue.flush()
            self._record_queue.write(End())

    def record_state(self, state: LibraryState) -> None:
        self._record_queue.enqueue_records(state)

    def handle_raise(self, error: BaseException) -> None:
        if not (is_background_thread() or self._dispatcher.is_lock_owner):
            with self.guard(_ERROR_ACTIVITY):
                self._record_failure(parse_failed_request(error))

    def handle_error(self, error: BaseException | None) -> None:
        with self.guard(_ERROR_ACTIVITY):
            self._record_failure(find_failed_request(error))

    def _record_failure(self, request: FailedRequest | None) -> None:
        if request is None or self._failure_count >= MAX_FAILURES:
            return
        # One error is seen in each frame that it leaves. It is identified without being kept alive.
        key = id(request.error), request.requested_bytes
        if key == self._failure_key:
            return
        self._failure_key, self._failure_count = key, self._failure_count + 1
        devices = [device for adapter in self._adapters for device in adapter.list_devices()]
        numbered_devices = [device for device in devices if device.name.endswith(f":{request.device_index}")]
        device = max(numbered_devices or devices, key=lambda device: device.peak, default=None)
        memory_space = HOST if request.is_on_host or device is None else device.name
        line, stage = self._peaks.find_position()
        line = self._find_raising_line(request.error) or line
        location = self.user.build_location(*line) if line else None
        self._record_queue.enqueue_records(AllocationFailure(0, memory_space, request.requested_bytes, location, stage))
        self._dispatcher.force_sample(SampleEvent(OUT_OF_MEMORY_BOUNDARY, needs_snapshot=self._failure_count == 1))

    def _find_raising_line(self, error: BaseException) -> tuple[str, int, str] | None:
        lines = [
            (frame.f_code.co_filename, line_number, frame.f_code.co_name)
            for frame, line_number in traceback.walk_tb(error.__traceback__)
        ]
        return next((line for line in reversed(lines) if self.user.is_user_file(line[0])), None)

    def _create_step_event(self, step: Step, count: int) -> SampleEvent:
        """Return the boundary event of a step, which is sampled at any speed if `count` is a power of two.

        The first of any short step also counts as warm-up.
        """
        self._dispatcher.is_warming_up |= count == 1 and step not in _LONG_STEPS
        is_required = step in _LONG_STEPS or count.bit_count() == 1
        return SampleEvent(build_step_boundary(step, count), is_required=is_required, is_request=step is Step.REQUEST)
