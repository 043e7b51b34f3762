"""Measures the size of real traces, the time of each command on them, and the time to start fitprobe."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from rich.progress import Progress

from benchmarks import isolated_process
from benchmarks.options import Options
from benchmarks.section import Section, format_table

JOBS = {"100 epochs of a leaking fit": (100, 1_000_000), "10,000 epochs of a leaking fit": (10_000, 20_000)}
COMMANDS = {
    "`report`": "report trace.bin",
    "As HTML": "report trace.bin --format html",
    "`diff`": "diff trace.bin trace.bin",
    "`why`": "why trace.bin kept",
}
IMPORT_TIMING_CODE = "import time; start = time.perf_counter(); import fitprobe; print(time.perf_counter() - start)"


def run_benchmark(options: Options, progress: Progress) -> Section:
    results = {
        name: isolated_process.call_function(trace_and_report, *job) for name, job in progress.track(JOBS.items())
    }
    results["A week of a leaking loop, ten marks a second, on a simulated clock"] = isolated_process.call_function(
        trace_simulated_week
    )
    import_seconds = median(
        float(subprocess.check_output([sys.executable, "-c", IMPORT_TIMING_CODE])) for _ in range(5)
    )
    run_seconds = isolated_process.call_function(time_empty_run)
    rows = [
        [name, f"{size_bytes / 1e6:.2f} MB", *(f"{seconds:.2f} s" for seconds in times)]
        for name, (size_bytes, times) in results.items()
    ]
    parts = [
        "## Traces",
        format_table(["Job", "Trace", *COMMANDS], rows),
        f"`import fitprobe` takes {import_seconds * 1000:.1f} ms, and `run` of an empty script {run_seconds:.2f} s.",
    ]
    return Section("\n\n".join(parts), {"traces": results, "import": import_seconds, "run": run_seconds})


def trace_and_report(epochs: int, leak_bytes: int) -> tuple[int, list[float]]:
    import keras
    import numpy as np
    import tensorflow as tf

    import fitprobe

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    batches, kept = tf.data.Dataset.from_tensors((np.ones((8, 4)), np.ones(8))).repeat(), []
    leak_callback = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: kept.append(np.ones(leak_bytes, np.uint8))
    )
    with fitprobe.trace(model):
        model.fit(batches, epochs=epochs, steps_per_epoch=1, verbose=0, callbacks=[leak_callback])
    return _measure_trace()


def trace_simulated_week() -> tuple[int, list[float]]:
    import fitprobe

    kept = []
    with fitprobe.trace(print_report=False) as session:
        for step in range(7 * 24 * 3600 * 10):
            if step % 1000 == 0:
                kept.append(b"x" * (50_000 + step % 7))
            session._recorder.sampler.started_at -= 0.1
            fitprobe.mark("step")
    return _measure_trace()


def time_empty_run() -> float:
    Path("empty.py").touch()
    return _time_command("run empty.py", expected_text=b"")


def _measure_trace() -> tuple[int, list[float]]:
    return Path("trace.bin").stat().st_size, [_time_command(command, b"kept") for command in COMMANDS.values()]


def _time_command(command: str, expected_text: bytes) -> float:
    def time_once() -> float:
        start_time = time.perf_counter()
        assert expected_text in subprocess.check_output([sys.executable, "-m", "fitprobe", *command.split()])
        return time.perf_counter() - start_time

    return median(time_once() for _ in range(3))
