"""`with fitprobe.trace(model):` records the block, and reports on it when it ends."""

import atexit
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial, wraps
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, ParamSpec, TypeVar

import msgspec

from fitprobe.analysis.results import Cause, FindingKind, Report, Verdict
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.recording import active_recorder
from fitprobe.recording.blocks import Block
from fitprobe.recording.memory_headroom import can_import_blas_library
from fitprobe.recording.recorder import Recorder
from fitprobe.runtime.distributed import insert_worker_name
from fitprobe.runtime.import_hooks import import_rich_preserving_random_state
from fitprobe.runtime.messages import print_message
from fitprobe.runtime.signals import block_signals, defer_signals
from fitprobe.runtime.tuning import TUNING
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile import reader
from fitprobe.tracefile.paths import DEFAULT_NAME
from fitprobe.tracefile.schema import Sample
from fitprobe.tracefile.slicing import slice_records
from fitprobe.tracefile.steps import Step
from fitprobe.tracefile.writer import Writer
from fitprobe.units import format_bytes

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_started_sessions: list["Session"] = []  # by `start_session`


class Session:
    """A traced block. After it ends, `report` has the data that `fitprobe report --format json` prints."""

    def __init__(
        self,
        model: object = None,
        *,
        path: str | os.PathLike[str] = "trace.bin",
        snapshot_every: int | None = None,
        print_report: bool = True,
        epoch_logs: bool = False,
        reserved: bool = False,
        is_attached: bool = False,
        user: UserCodeClassifier | None = None,
    ) -> None:
        if snapshot_every is not None and (not isinstance(snapshot_every, int) or snapshot_every < 1):
            raise ValueError(f"snapshot_every must be an integer >= 1, got {snapshot_every!r}")
        if issubclass(type(model), str | Path):
            raise TypeError(f"model must not be a {type(model).__name__}; pass a file name as trace(path=...)")
        self._options: dict[str, Any] = {
            "path": path,
            "snapshot_every": snapshot_every,
            "print_report": print_report,
            "epoch_logs": epoch_logs,
        }
        file = Path(path).expanduser().absolute()
        file = file if reserved else insert_worker_name(file / DEFAULT_NAME if file.is_dir() else file)
        self.path: Path | None = file
        self.result: Report | None = None
        self._requested_path, self._is_reserved, self._print_report = file, reserved, print_report
        self._new_recorder = Recorder(user or UserCodeClassifier(_get_caller_frame()), is_attached=is_attached)
        self._block = Block(model, snapshot_every, epoch_logs=epoch_logs)
        self._recorder: Recorder | None = None
        self._first_sample_index = 0
        self._has_warned = is_attached  # the job's output stays as it is

    @property
    def is_running(self) -> bool:
        return self._recorder is not None

    @property
    def report(self) -> dict[str, Any] | None:
        """The report as JSON-compatible data, of the run so far while the block runs, and None before it starts."""
        result = self.result
        if (recorder := self._recorder) and recorder is active_recorder.state.recorder:
            records = slice_records(reader.iterate_records(recorder.read_contents()), self._first_sample_index)
            with pause_recording(), closing(Writer(Path(os.devnull), recorder.guard.report_error)) as writer:
                for record in records:
                    writer.write(record)
                result = _diagnose_trace(reader.parse_trace(writer.read_contents(), running=True))
        return None if result is None else msgspec.json.decode(msgspec.json.encode(result))

    def __call__(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        """Return `function` with each call traced in a new session."""
        if not callable(function):
            raise TypeError("a session decorates a function; write @fitprobe.trace(), with the parentheses")
        create_session: Callable[..., Session] = partial(Session, user=self._new_recorder.user, **self._options)
        get_model = self._block.get_model

        def call_traced(*arguments: Any, **keywords: Any) -> Any:
            with create_session(get_model()):
                return function(*arguments, **keywords)

        def iterate_traced(*arguments: Any, **keywords: Any) -> Any:
            with create_session(get_model()):
                return (yield from function(*arguments, **keywords))  # type: ignore[misc]

        async def await_traced(*arguments: Any, **keywords: Any) -> Any:
            with create_session(get_model()):
                return await function(*arguments, **keywords)  # type: ignore[misc]

        wrapper: Any = iterate_traced if inspect.isgeneratorfunction(function) else call_traced
        wrapper = await_traced if inspect.iscoroutinefunction(function) else wrapper
        return wraps(function)(wrapper)

    def __enter__(self) -> "Session":
        if self._recorder is not None or self.result is not None:
            raise RuntimeError("a session traces one block; call fitprobe.trace() again for another")
        try:
            with defer_signals(), self._new_recorder.guard("starting"):
                self._recorder, self._first_sample_index = active_recorder.enter_block(
                    self._new_recorder,
                    self._block,
                    self._requested_path,
                    reserved=self._is_reserved,
                    on_snapshot=self._handle_snapshot,
                )
                if self._recorder is self._new_recorder:
                    self.path = self._recorder.path
        except BaseException as error:  # Python does not call `__exit__` for a block that it never entered
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        with defer_signals():
            recorder, self._recorder = self._recorder, None
            if recorder is None or recorder is not active_recorder.state.recorder:
                return  # the recording never started, or this is a forked child
            with recorder.guard("reporting"):
                trace = self._finish_block(recorder, error)
                if self._is_reserved:  # the command makes the report
                    return
                if not can_import_blas_library("numpy"):
                    print_message(
                        "RLIMIT_AS leaves too little address space for a report; run `fitprobe report` on the trace."
                    )
                    return
                self.result = _diagnose_trace(trace)
                if self._print_report:
                    _display_report(self.result)

    def _finish_block(self, recorder: Recorder, error: BaseException | None) -> reader.Trace:
        """End the block and return its trace. A block that joined a recording writes its range to its own file."""
        end, contents = active_recorder.exit_block(recorder, self._block, error)
        if not self._first_sample_index:
            self.path = recorder.path
            trace = reader.parse_trace(contents)
            return reader.Trace(trace.start, trace.samples, [*trace.records, end])
        writer = Writer(self._requested_path, recorder.guard.report_error)
        for record in (*slice_records(reader.iterate_records(contents), self._first_sample_index), end):
            writer.write(record)
        self.path, contents = writer.path, writer.read_contents()
        writer.close()
        return reader.parse_trace(contents)

    def _handle_snapshot(self, read_contents: Callable[[], bytes] | None) -> None:
        import_rich_preserving_random_state()  # a memray tracer may start next
        if (
            read_contents
            and (self._print_report or self._is_reserved)
            and not self._has_warned
            and self._recorder is not None
        ):
            self._warn_if_leaking(reader.parse_trace(read_contents(), running=True))

    def _warn_if_leaking(self, trace: reader.Trace) -> None:
        sizes = [(sample.footprint, sample.live) for sample in trace.samples]
        if all(column[-1] - min(column) < THRESHOLDS.min_leak_bytes for column in zip(*sizes, strict=True)):
            return
        report = _diagnose_trace(trace)
        is_urgent = report.forecast is not None and report.forecast.in_seconds < TUNING.repeat_count * report.seconds
        finding = next((finding for finding in report.findings if finding.kind is FindingKind.GROWTH), None)
        if report.verdict is not Verdict.LEAK or finding is None:
            return
        # There is one warning, so it waits for the snapshots that may yet show the cause.
        may_find_cause = finding.cause is Cause.UNATTRIBUTED and len(trace.snapshots) < 2 * TUNING.repeat_count
        if is_urgent or not (may_find_cause or _is_first_epoch(trace.samples[-1])):
            self._has_warned = True
            retainer = f" in {finding.retainer}" if finding.retainer else ""
            line = f" ({os.path.basename(finding.location.file)}:{finding.location.line})" if finding.location else ""
            forecast = f"; {report.forecast.text}" if report.forecast else ""
            rate = f"{format_bytes(finding.bytes_per_step, signed=True)} per {finding.step}"
            print_message(f"memory is growing, {rate}{retainer}{line}: {finding.cause.value}{forecast}.")


def start_session(session: Session) -> Session:
    """Enter `session` until `stop_session`, or else until the process exits."""
    atexit.unregister(_stop_remaining_sessions)
    atexit.register(_stop_remaining_sessions)
    _started_sessions.append(session.__enter__())
    return session


def stop_session(session: Session | None = None, error: BaseException | None = None) -> Session:
    """Exit `session`, by default the one that was started last."""
    if not _started_sessions:
        raise RuntimeError("no trace is running; call fitprobe.start_trace() before fitprobe.stop_trace()")
    session = _started_sessions.pop(_started_sessions.index(session) if session else -1)
    session.__exit__(None, error, None)
    return session


def _stop_remaining_sessions() -> None:
    while _started_sessions:
        stop_session(error=get_uncaught_exception())


def is_recording() -> bool:
    return active_recorder.state.recorder is not None


def get_uncaught_exception() -> BaseException | None:
    """Return `sys.last_value` if it propagated to the outermost frame. pytest and consoles set it for caught ones."""
    error: BaseException | None = getattr(sys, "last_value", None)
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None:
        return error if isinstance(error, SyntaxError) else None  # the script did not compile
    frame = traceback.tb_frame
    return error if frame.f_back is None and frame.f_globals.get("__name__") in ("__main__", "runpy") else None


def estimate_failed_step(error: BaseException | None) -> None:
    """Call this only as the process exits because of `error`, when running a copy of its model can affect nothing."""
    if recorder := active_recorder.state.recorder:
        recorder.estimate_failed_step(error)


@contextmanager
def pause_recording() -> Iterator[None]:
    """Pause sampling during profiler work that the user requests, which would count as growth and enter snapshots."""
    with defer_signals(), ExitStack() as resume_stack:
        active_recorder.pause_sampling(resume_stack)
        yield


def _is_first_epoch(sample: Sample) -> bool:
    """Return whether no step but a batch has repeated. Until then, a cache that fills looks like a leak."""
    return all(sample.get_step_count(step) < 2 for step in Step if step is not Step.BATCH)


def _diagnose_trace(trace: reader.Trace) -> Report:
    with block_signals():  # importing numpy starts threads
        from fitprobe.diagnosis import diagnose_trace

    return diagnose_trace(trace)


def _display_report(report: Report) -> None:
    import_rich_preserving_random_state()
    from fitprobe.report.display import display_report

    display_report(report)


def _get_caller_frame() -> FrameType | None:
    """Return the frame that called `Session` or `fitprobe.trace`. Only `Session.__init__` may call this."""
    frame = sys._getframe(2)
    return frame.f_back if frame.f_globals.get("__name__") == "fitprobe" else frame
