"""Times snapshots of a TensorFlow heap against pympler's summary, and of synthetic heaps at two sizes."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from rich.progress import Progress

from benchmarks import isolated_process
from benchmarks.options import Options
from benchmarks.section import Section, Target, format_spread, format_table
from benchmarks.workloads import WORKLOADS

MEASUREMENT_TITLES = {
    "pympler": "pympler's summary",
    "first": "First snapshot, of objects reachable from user globals and frames",
    "repeat": "Repeated snapshot of those objects",
    "whole": "First snapshot of the full heap",
    "whole repeat": "Repeated snapshot of the full heap",
}
BASE_HEAP_SIZES = {"objects": 1_000_000, "tensors": 10_000, "links of a list": 100_000, "graphs": 500}
UNLIMITED_NODES = 2**30

Cost = tuple[float, int, int]  # seconds, peak bytes, bytes retained afterwards
RETAINED: list[Any] = []


def run_benchmark(options: Options, progress: Progress) -> Section:
    heap_sizes = {} if options.quick else BASE_HEAP_SIZES
    task = progress.add_task("snapshots", total=options.repeats + 2 * len(heap_sizes))
    runs, costs_by_heap = [], {}
    for _ in range(options.repeats):
        runs.append(isolated_process.call_function(time_snapshots))
        progress.advance(task)
    for name, size in heap_sizes.items():
        for factor in (1, 10):
            costs_by_heap[f"{factor * size:,} {name}"] = isolated_process.call_function(time_heap, name, factor * size)
            progress.advance(task)
    rows = [
        [
            title,
            format_spread([run[kind][0] for run in runs], ".2f", " s"),
            f"{median(run['pympler'][0] / run[kind][0] for run in runs):.1f}x",
            *(f"{median(run[kind][column] for run in runs) / 1e6:.0f} MB" for column in (1, 2)),
        ]
        for kind, title in MEASUREMENT_TITLES.items()
    ]
    heap_rows = [
        [heap, f"{seconds:.2f} s", f"{peak_bytes / 1e6:.0f} MB", f"{retained_bytes / 1e6:.0f} MB"]
        for heap, (seconds, peak_bytes, retained_bytes) in costs_by_heap.items()
    ]
    parts = [
        "## Snapshots",
        format_table(["After one small fit", "Time", "Faster than pympler", "Peak memory", "Retained"], rows),
    ]
    if heap_rows:
        parts.append(format_table(["First snapshot of a job that holds", "Time", "Peak memory", "Retained"], heap_rows))
    targets = [
        Target(
            f"{MEASUREMENT_TITLES[kind]}: time, of pympler's",
            [run[kind][0] / run["pympler"][0] for run in runs],
            1 / speedup,
        )
        for kind, speedup in (("whole", 5), ("whole repeat", 30))
    ]
    return Section("\n\n".join(parts), {"runs": runs, "scale": costs_by_heap}, targets=targets)


def time_snapshots() -> dict[str, Cost]:
    from pympler import muppy, summary

    job = WORKLOADS["dense"].prepare(2)
    job.run(lambda: None)
    RETAINED.append(job)
    costs = _time_snapshots_with_limits(
        {"first": UNLIMITED_NODES, "repeat": UNLIMITED_NODES, "whole": None, "whole repeat": None}
    )
    return costs | {"pympler": _measure_cost(lambda: summary.summarize(muppy.get_objects()))}


def time_heap(name: str, size: int) -> Cost:
    import tensorflow as tf

    if name == "objects":
        RETAINED.extend({"row": [number + 0.5], "name": str(number)} for number in range(size // 4))
    elif name == "tensors":
        RETAINED.extend(tf.fill([256], float(number)) for number in range(size))
    elif name == "graphs":
        RETAINED.append(function := tf.function(lambda x, factor: x * factor))
        for number in range(size):
            function(tf.ones(2), number)
    else:
        RETAINED.append(None)
        for _ in range(size):
            RETAINED[0] = [RETAINED[0]]
        # A snapshot of user roots stops short of this depth.
        return _time_snapshots_with_limits({"first": None})["first"]
    return _time_snapshots_with_limits({"first": UNLIMITED_NODES})["first"]


def _time_snapshots_with_limits(limits: dict[str, int | None]) -> dict[str, Cost]:
    """Time one snapshot per `max_nodes` in `limits`, as a job takes it: on fitprobe's thread, with adapters."""
    import fitprobe
    from fitprobe.heap.sampling import HeapSampler
    from fitprobe.heap.snapshots import Snapshotter
    from fitprobe.heap.uniform_containers import FullHeapSampler
    from fitprobe.recording.memory_headroom import MemoryHeadroom

    with fitprobe.trace(print_report=False) as session:
        recorder = session._recorder
        snapshotter = Snapshotter(recorder.user)
        truncation_flags = []

        def take_snapshot(max_nodes: int | None) -> None:
            with recorder.sampler.release_freed_pages():
                truncation_flags.append(
                    snapshotter.take_snapshot(
                        recorder.build_type_registry(),
                        max_nodes=max_nodes,
                        max_bytes=MemoryHeadroom().max_traversal_bytes,
                        create_sampler=HeapSampler if max_nodes else FullHeapSampler,
                    ).is_truncated
                )

        with recorder.dispatcher.lock:
            costs = {
                kind: _measure_cost(
                    lambda limit=limit: recorder.dispatcher.background_thread.run_task(lambda: take_snapshot(limit))
                )
                for kind, limit in limits.items()
            }
    assert truncation_flags == [False] * len(limits)
    return costs


def _measure_cost(function: Callable[[], object]) -> Cost:
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    baseline_bytes, start_time = psutil.Process().memory_info().rss, time.perf_counter()
    function()
    seconds = time.perf_counter() - start_time
    peak_bytes = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return seconds, peak_bytes - baseline_bytes, psutil.Process().memory_info().rss - baseline_bytes
