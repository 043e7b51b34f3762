"""Times one workload. These functions run in an isolated process."""

import gc
import itertools
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks import paired_run
from benchmarks.tools import BASELINE, TOOLS
from benchmarks.workloads import WORKLOADS, Job

# Calibration extrapolates from a trial that takes at least this fraction of the target time, and this many seconds.
MIN_TRIAL_FRACTION = 0.08
MIN_TRIAL_SECONDS = 2.5


@dataclass(frozen=True)
class Timing:
    wall_seconds: float
    cpu_seconds: float
    own_seconds: float | None
    verdict: str | None
    pause_seconds: float = 0.0  # the longest for which fitprobe stopped the job
    collection_seconds: float = 0.0  # of one full collection afterwards


def time_job(workload: str, size: int, tool: str) -> Timing:
    _disable_autotuning(workload)
    job = WORKLOADS[workload].prepare(size)
    with paired_run.sync_with_peer():
        timing = _time_prepared_job(job, tool)
    gc.collect()  # frees the garbage, so that the next one only traverses
    start_time = time.perf_counter()
    gc.collect()
    return replace(timing, collection_seconds=time.perf_counter() - start_time, pause_seconds=_read_longest_pause())


def _read_longest_pause() -> float:
    """Return the most time that fitprobe took between two samples of the job's trace, or 0 if there is no trace."""
    from fitprobe.tracefile.reader import read_trace

    samples = read_trace(path).samples[1:] if (path := Path("trace.bin")).exists() else []
    pairs = itertools.pairwise(sample.overhead_seconds for sample in samples)
    return max((later - earlier for earlier, later in pairs), default=0.0)


def _time_prepared_job(job: Job, tool: str) -> Timing:
    """Time `job` from before the tool's import until the tool has printed its report."""
    cpu_start, wall_start = _read_cpu_seconds(), time.perf_counter()
    with TOOLS[tool].attach(job.model) as attachment:
        job.run(attachment.after_epoch)
    return Timing(
        time.perf_counter() - wall_start, _read_cpu_seconds() - cpu_start, attachment.own_seconds, attachment.verdict
    )


def calibrate_size(workload: str, seconds: float) -> int:
    """Return the size at which `workload` takes about `seconds` without a tool."""

    def time_trial(size: int) -> float:
        return _time_prepared_job(WORKLOADS[workload].prepare(size), BASELINE).wall_seconds

    _disable_autotuning(workload)
    cold_seconds = time_trial(1)
    if cold_seconds >= seconds:
        return 1
    # Only the first trial includes TensorFlow's one-time initialization, as every measured job does.
    warm_seconds = time_trial(1)
    size, extra_seconds = 1, 0.0
    while extra_seconds < max(MIN_TRIAL_FRACTION * seconds, warm_seconds, MIN_TRIAL_SECONDS):
        size *= 3
        extra_seconds = time_trial(size) - warm_seconds
    return 1 + round((seconds - cold_seconds) * (size - 1) / extra_seconds)


def _disable_autotuning(workload: str) -> None:
    """Disable tf.data's autotuner: on a busy core, waiting for it can double an epoch, with or without a tool."""
    if WORKLOADS[workload].framework != "tensorflow":
        return
    import tensorflow as tf

    options, iterate = tf.data.Options(), tf.data.Dataset.__iter__
    options.autotune.enabled = False
    tf.data.Dataset.__iter__ = lambda dataset: iterate(dataset.with_options(options))


def _read_cpu_seconds() -> float:
    """Return the user and system time of this process and its children, running or terminated."""
    process = psutil.Process()
    total = 0.0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):
            times = member.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total
