"""A memory profiler for Keras and TensorFlow training. Importing it loads nothing else."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    from typing import Any

    from fitprobe.keras_callback import KerasCallback as KerasCallback
    from fitprobe.referrers import ReferrerPaths
    from fitprobe.session import Session

__version__ = "0.1.0"
__all__ = ["estimate_peak_memory", "find_max_batch_size", "mark", "start_trace", "stop_trace", "trace", "why"]


def trace(
    model: object = None,
    *,
    path: str | os.PathLike[str] = "trace.bin",
    snapshot_every: int | None = None,
    print_report: bool = True,
    epoch_logs: bool = False,
) -> Session:
    """Trace a `with` block or each call of a decorated function, and print a report when it ends.

    model: names the model in the report. Every model that is used in the block is seen without it.
    path: where the trace is written. An older trace there is kept under a numbered name.
    snapshot_every: take a snapshot at every Nth boundary, in addition to those that growth triggers.
    print_report: False prints nothing; the session's `report` still has the data.
    epoch_logs: add `memory_mb` and `memory_growth_mb` to the logs that Keras gives its callbacks.
    """
    from fitprobe.session import Session

    return Session(model, path=path, snapshot_every=snapshot_every, print_report=print_report, epoch_logs=epoch_logs)


def start_trace(model: object = None, **options: Any) -> Session:
    """Trace until `stop_trace`, or else until the process exits. It takes the arguments of `trace`."""
    from fitprobe.session import Session, start_session

    return start_session(Session(model, **options))


def stop_trace() -> Session:
    """End the latest `start_trace`, print its report, and return its session."""
    from fitprobe.session import stop_session

    return stop_session()


def mark(name: str = "mark") -> None:
    """End one user-defined step, such as a round of a sweep. Does nothing outside a traced block."""
    # An import statement would cost as much as the rest of the call. Another thread may be importing the module.
    state = getattr(sys.modules.get("fitprobe.recording.active_recorder"), "state", None)
    if recorder := state and state.recorder:
        recorder.sink.count_mark(name)


def estimate_peak_memory(model: Any, batch_size: int, **options: Any) -> dict[str, Any]:
    """Return the peak that training `model` would reach, as an entry of the report's `peaks`. Nothing is trained.

    model: a Keras 3 model, a PyTorch module, or a JAX training function.
    input_shape, input_dtype: of one sample, or a list with one for each input. A Keras model usually knows them.
    optimizer: for a PyTorch module; by default Adam is assumed.
    loss: a function from the model's outputs to a scalar; by default one like a cross-entropy is assumed.
    state: for a JAX function, its arguments before the batch, the parameters first.
    """
    import msgspec

    from fitprobe.estimation import PeakEstimator
    from fitprobe.session import pause_recording

    with pause_recording():
        entry: dict[str, Any] = msgspec.to_builtins(PeakEstimator(model, **options).estimate_peak(batch_size))
    return entry


def find_max_batch_size(model: Any, memory_limit: str | int | None = None, **options: Any) -> int:
    """Return the largest batch size that fits, less a margin of a tenth. `estimate_peak_memory` has the options.

    memory_limit: such as "16GB", or a number of bytes; by default that of the machine or of the model's device.
    """
    from fitprobe.estimation import PeakEstimator
    from fitprobe.session import pause_recording

    with pause_recording():
        return PeakEstimator(model, **options).find_max_batch_size(memory_limit)


def why(obj: object) -> ReferrerPaths:
    """Return the distinct reference paths that keep `obj` alive, those from user variables first.

    For a class that has live instances, the paths are those to the instances.
    """
    from fitprobe.session import Session, pause_recording

    target_cell = [obj]
    del obj
    with pause_recording():
        from fitprobe.referrers import find_referrers

        return find_referrers(target_cell, [Session])


def __getattr__(name: str) -> Any:
    if name != "KerasCallback":  # a subclass of Keras's callback, so it is imported on first use
        raise AttributeError(f"module 'fitprobe' has no attribute {name!r}")
    from fitprobe.keras_callback import KerasCallback

    return KerasCallback
