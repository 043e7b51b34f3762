"""The interface between the adapters and a recording: the events they emit, and the data they are asked for."""

from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, Protocol

from fitprobe.adapters.batch_counter import BatchCounter
from fitprobe.adapters.call_tracker import CallTracker
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.runtime.monitoring_tool import MonitoringTool
from fitprobe.runtime.patching import MethodPatcher, MethodWrapper
from fitprobe.runtime.step_count import StepCount
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.fields import Record
from fitprobe.tracefile.peak_records import Stage, Workload
from fitprobe.tracefile.schema import Device, LibraryState
from fitprobe.tracefile.steps import Step


class SamplingGate(Protocol):
    """Lets a per-batch hook skip its event by reading one attribute, without a function call."""

    sampling_enabled: bool

    def submit_batch(self) -> None: ...


class EventSink(Protocol):
    user: UserCodeClassifier
    calls: CallTracker
    batches: BatchCounter
    monitoring_tool: MonitoringTool
    stage_by_code: dict[CodeType, Stage]  # an adapter adds the framework's functions that run each stage
    get_model: Callable[[], Any]  # returns the argument of `trace()`, or None

    @property
    def step_counts(self) -> Mapping[Step, StepCount]: ...

    @property
    def sampling_gate(self) -> SamplingGate: ...

    @property
    def guard(self) -> Callable[[str], AbstractContextManager[None]]:
        """Converts an exception in the profiler into a warning and a note."""

    def count_step(self, step: Step) -> None:
        """Report the end of a short step. It is not counted inside another framework call."""

    def expect_warm_up(self) -> None:
        """Report that code is running for the first time, so that its allocations are not growth."""

    def register_child(self, pid: int | None = None) -> None: ...

    def begin_call(self, step: Step, epoch_count: int) -> None:
        """Report the start of a long call: fit, evaluate or predict. `epoch_count` is the most that it will run."""

    def exit_call(self) -> None:
        """Report that a long call has returned or raised. The call must still be in `calls`."""

    def complete_call(self, step: Step) -> None:
        """Report that a long call, or a trial, has returned normally."""

    def suspend_step_hooks(self, is_suspended: bool) -> None:
        """Call `suspend_step_hooks` of every adapter."""

    def prepare_epoch_end(self, logs: Any) -> None:
        """Report that the end-of-epoch callbacks are about to receive `logs`."""

    def end_epoch(self, *, is_last: bool, is_only_epoch: bool) -> None: ...

    def record_workload(self, workload: Workload) -> None:
        """Write `workload` at once, so that it survives a kill during the step."""

    def record_shutdown(self) -> None:
        """End the trace normally. The process is about to end without running its exit handlers."""

    def record_state(self, state: LibraryState) -> None: ...

    def handle_error(self, error: BaseException | None) -> None:
        """Report an exception while the frames that it unwinds still reference their objects."""


class Adapter(MethodPatcher):
    """The base class of all adapters. Overriding any method is optional."""

    def __init__(self, sink: EventSink) -> None:
        super().__init__()
        self.sink = sink

    def get_pool_bytes(self) -> tuple[int, int]:
        """Return the current and peak bytes in use in the framework's pool of host memory."""
        return 0, 0

    def list_devices(self) -> Iterable[Device]:
        return ()

    def get_buffer_bytes(self) -> int:
        return 0

    def wait_for_queued_work(self) -> bool:
        """Wait until the steps that the job has dispatched have ended. Return whether any was still running."""
        return False

    def drain_records(self, sample_index: int, /) -> Iterable[Record]:
        """Return the records that have accumulated since the previous sample."""
        return ()

    def estimate_step(self) -> Workload | None:
        """Return the memory that the latest step needs to complete. Only called as the process exits."""
        return None

    def register_types(self, registry: TypeRegistry) -> None:
        pass

    def suspend_step_hooks(self, is_suspended: bool, /) -> None:
        """Remove or reinstall the hooks that only count steps, which are pure overhead inside a long call."""

    def patch_method(self, owner: Any, name: str, wrapper: MethodWrapper, *, outermost_only: bool = False) -> None:
        """Route calls of the method through `wrapper`; with `outermost_only`, not those nested in a framework call."""
        bypassing_threads: Container[int] = self.sink.calls.by_thread if outermost_only else ()
        self.wrap_method(owner, name, wrapper, bypassing_threads)
