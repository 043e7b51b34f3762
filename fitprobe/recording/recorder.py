"""The lifecycle of one recording: builds its components, attaches and removes the adapters, and handles forks.

Events flow one way: adapter, sink, dispatcher, then the sampler, the policies and the snapshot controller.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from msgspec.structs import replace

from fitprobe.adapters import registry
from fitprobe.adapters.base import Adapter
from fitprobe.adapters.out_of_memory import find_failed_request
from fitprobe.adapters.shutdown import ShutdownAdapter
from fitprobe.adapters.subprocesses import SubprocessAdapter
from fitprobe.collectors import malloc
from fitprobe.heap import introspection
from fitprobe.recording.blocks import ActiveBlocks
from fitprobe.recording.event_dispatcher import EventDispatcher, SampleEvent, SnapshotCallback
from fitprobe.recording.event_sink import RecordingSink
from fitprobe.recording.overhead import MAX_TRACER_BYTES
from fitprobe.recording.peak_tracker import PeakTracker
from fitprobe.recording.process_metadata import describe_job
from fitprobe.recording.record_queue import RecordQueue
from fitprobe.recording.sampler import Sampler
from fitprobe.recording.step_counter import StepCounter
from fitprobe.recording.type_registry_builder import TypeRegistryBuilder
from fitprobe.recording.worker_bootstrap import WorkerBootstrap
from fitprobe.recording.worker_channel import WorkerChannel
from fitprobe.recording.worker_monitor import WorkerMonitor
from fitprobe.runtime.error_guard import ErrorGuard
from fitprobe.runtime.gc_control import resume_collector
from fitprobe.runtime.import_hooks import PostImportHook
from fitprobe.runtime.monitoring_tool import MonitoringTool
from fitprobe.runtime.user_code import UserCodeClassifier, get_innermost_frames, iterate_frames
from fitprobe.tracefile.fields import Record
from fitprobe.tracefile.notes import Note, NoteCode
from fitprobe.tracefile.schema import Coverage, End, MemoryCounter
from fitprobe.tracefile.steps import END_BOUNDARY, START_BOUNDARY
from fitprobe.tracefile.writer import Writer
from fitprobe.units import MB

if TYPE_CHECKING:
    from fitprobe.recording.snapshot_controller import SnapshotController

MAX_PAUSE_RETAINED_BYTES = 32 * MB  # the modules that a heap traversal imports
FORK_ACTIVITY = "handling a fork"


class Recorder:
    def __init__(self, user: UserCodeClassifier, *, is_attached: bool = False) -> None:
        self.user, self._is_attached = user, is_attached
        self._adapters: list[Adapter] = []
        self._record_queue = record_queue = RecordQueue()
        self.guard = ErrorGuard(record_queue.enqueue_records)
        # User objects reach the profiler's state through a session or a patched method, but do not own it.
        self._registry_builder = TypeRegistryBuilder(self._adapters, [Recorder, RecordingSink], record_queue)
        self.build_type_registry = self._registry_builder.build_registry
        self.blocks = ActiveBlocks()

    @property
    def path(self) -> Path | None:
        return self._record_queue.writer.path

    def start(self, path: Path, *, reserved: bool, on_snapshot: SnapshotCallback) -> None:
        start_record = describe_job(self.user, is_attached=self._is_attached)
        self._channel = WorkerChannel() if sys.platform != "win32" else None
        steps = StepCounter()
        peaks = PeakTracker(self.user, steps.calls, self._record_queue.enqueue_records)
        self.sampler = Sampler(self._adapters, self._record_queue, self._channel, peaks)
        self._record_queue.writer = Writer(path, self.guard.report_error, reserved=reserved)
        self._record_queue.write(start_record)
        self._write_platform_coverage()
        self._create_event_pipeline(steps, start_record.headroom, on_snapshot)
        self._import_hook = PostImportHook(registry.ADAPTER_FACTORIES, self._attach_framework)
        with ExitStack() as on_failure:
            on_failure.callback(self._record_queue.writer.close)
            on_failure.callback(self._release_resources)
            self._adapters += [SubprocessAdapter(self.sink), ShutdownAdapter(self.sink)]
            if self._channel:
                self._bootstrap = WorkerBootstrap(self.sink, self._channel, self.sampler.children.expect_status)
                self._adapters.append(self._bootstrap)
            self.dispatcher.start(needs_snapshot=self._is_attached)
            self.sink.monitoring_tool.watch_exceptions(self.sink.handle_raise)
            on_failure.pop_all()

    def begin_range(self) -> int:
        """Take the first sample of a nested or concurrent block, and return its index."""
        self.dispatcher.force_sample(SampleEvent(START_BOUNDARY))
        return self._record_queue.sample_count - 1

    def end_range(self, error: BaseException | None) -> End:
        """Take the last sample of a block, and return its `End` record without writing it."""
        self.sink.handle_error(error)
        self.dispatcher.force_sample(SampleEvent(END_BOUNDARY, is_last=True))
        is_normal_exit = error is None or (isinstance(error, SystemExit) and not error.code)
        exception_name = "" if is_normal_exit else introspection.get_type_name(type(error))
        return End(exception_name, out_of_memory=find_failed_request(error) is not None)

    def stop(self, error: BaseException | None) -> tuple[End, bytes]:
        """End the recording and close the trace. Return the `End` record and the contents of the trace."""
        try:
            end = self.end_range(error)
        finally:
            self.dispatcher.stop()
            self._release_resources()
        self._record_queue.flush()
        self._record_queue.write(end)
        # Without the lock: a signal handler that raised in the middle of a sample may have left it acquired.
        contents = self._record_queue.writer.read_contents()
        self._record_queue.writer.close()
        return end, contents

    def estimate_failed_step(self, error: BaseException | None) -> None:
        """If `error` is an out-of-memory error, record what the step would have needed."""
        with self.guard("sizing the step that failed"), ExitStack() as resume_stack:
            if find_failed_request(error) is None:
                return
            self.pause_sampling(resume_stack, -1)
            for adapter in self._adapters:
                # Not every model runs without its real data; the report then says that the size is unknown.
                with suppress(Exception), self.sink.calls.short_call:  # its passes are no steps of the job
                    self._record_queue.enqueue_records(*filter(None, [adapter.estimate_step()]))

    def read_contents(self) -> bytes:
        with self.dispatcher.lock:
            return self._record_queue.writer.read_contents()

    def pause_sampling(self, resume_stack: ExitStack, timeout_seconds: float) -> None:
        """Block sampling until `resume_stack` closes, and account the memory retained meanwhile to the profiler."""
        if self.dispatcher.acquire_lock(resume_stack, timeout_seconds):
            self.dispatcher.stop_tracers()  # they would trace the profiler, and slow it tenfold
            resume_stack.enter_context(self.sampler.track_profiler_memory(lambda: MAX_PAUSE_RETAINED_BYTES))

    def prepare_fork(self, after_fork: ExitStack, timeout_seconds: float) -> None:
        """Hold the lock across a fork, and stop memray.

        A child forked during a snapshot would inherit partly imported modules, and deadlock on their import locks.
        """
        after_fork.callback(self._register_forked_child)
        if self.dispatcher.acquire_lock(after_fork, timeout_seconds):
            with self.guard(FORK_ACTIVITY):
                self.dispatcher.stop_memray()

    def detach_in_child(self) -> None:
        """In a forked child, stop recording without writing, and start a monitor that reports to the parent."""
        self.dispatcher.disable_events()
        resume_collector()
        self._record_queue.writer.discard_file()
        channel, self._channel = self._channel, None
        self._release_resources()
        if channel:
            channel.receiver.close()
            module_names = self._bootstrap.user_module_names
            WorkerMonitor(channel.sender, self.user, module_names, takes_snapshots=channel.accepts_snapshots).start()

    def _write_platform_coverage(self) -> None:
        counters = []
        for counter, is_available, note_code in (
            (MemoryCounter.PROCESS_STATUS, self.sampler.process.excludes_mapped_files, NoteCode.NO_PROC),
            (MemoryCounter.MALLOC, malloc.read_malloc_usage()[0] > 0, NoteCode.NO_MALLOC_COUNTERS),
        ):
            if is_available:
                counters.append(counter)
            else:
                self._record_queue.write(Note(note_code))
        self._coverage = Coverage((), tuple(counters))
        self._record_queue.write(self._coverage)

    def _create_event_pipeline(self, steps: StepCounter, headroom_bytes: int, on_snapshot: SnapshotCallback) -> None:
        monitoring_tool = MonitoringTool(self.guard)
        self.dispatcher = EventDispatcher(
            self.sampler,
            steps,
            self.blocks,
            record_queue=self._record_queue,
            guard=self.guard,
            initial_headroom_bytes=headroom_bytes,
            create_controller=partial(
                _create_controller,
                self.user,
                self._record_queue.write,
                self.blocks.get_model,
                self._registry_builder,
                monitoring_tool,
                sampler=self.sampler,
            ),
            on_snapshot=on_snapshot,
            call_at_next_line=partial(_call_at_next_user_line, self.user, monitoring_tool),
        )
        self.sink = RecordingSink(
            self.dispatcher,
            steps,
            adapters=self._adapters,
            children=self.sampler.children,
            record_queue=self._record_queue,
            guard=self.guard,
            user=self.user,
            blocks=self.blocks,
            peaks=self.sampler.peaks,
            monitoring_tool=monitoring_tool,
        )

    def _register_forked_child(self) -> None:
        with self.guard(FORK_ACTIVITY):
            self.sink.register_child()

    def _attach_framework(self, framework: ModuleType) -> None:
        with self.guard("attaching to a framework"):  # this runs inside the user's import statement
            if registry.attach_adapters(self.sink, framework, self._adapters):
                self._coverage = replace(self._coverage, adapters=(*self._coverage.adapters, framework.__name__))
                self._record_queue.enqueue_records(self._coverage)
            self._record_queue.enqueue_records(registry.get_versions())

    def _release_resources(self) -> None:
        self._import_hook.remove()
        self.sink.monitoring_tool.close()
        while self._adapters:
            with self.guard("removing the hooks"):
                self._adapters.pop().remove()
        with self.guard("removing the hooks"):
            self.dispatcher.release_controller()
        self.sampler.process.close()
        if self._channel:
            self._channel.close()


def _call_at_next_user_line(user: UserCodeClassifier, tool: MonitoringTool, on_line: Callable[[], None]) -> bool:
    frames = iterate_frames(get_innermost_frames().get(threading.main_thread().ident or 0))
    return tool.call_at_next_line(
        [frame.f_code for frame in frames if user.is_user_file(frame.f_code.co_filename)], on_line
    )


def _create_controller(
    user: UserCodeClassifier,
    write_record: Callable[[Record], None],
    get_model: Callable[[], object],
    registry_builder: TypeRegistryBuilder,
    monitoring_tool: MonitoringTool,
    *,
    sampler: Sampler,
) -> "SnapshotController":
    from fitprobe.recording.snapshot_controller import SnapshotController  # imports numpy

    return SnapshotController(
        user,
        write_record,
        lambda: {"model": get_model()},
        registry_builder,
        monitoring_tool.pause_events,
        track_memory=partial(sampler.track_profiler_memory, lambda: MAX_TRACER_BYTES),
    )
