"""Compares the peak estimate and the batch-size search with PyTorch's MemTracker and Lightning's finder."""

import math
from importlib.util import find_spec
from typing import NamedTuple

from rich.progress import Progress

from benchmarks import peak_models as models
from benchmarks.isolated_process import CrashError, call_function
from benchmarks.options import Options
from benchmarks.section import Section, Target, format_table

ESTIMATORS = {"fitprobe": models.estimate_with_fitprobe, "MemTracker": models.estimate_with_mem_tracker}
FINDERS = {
    "`find_max_batch_size`": models.find_with_fitprobe,
    "A trace at a smaller size": models.find_with_trace,
    "Lightning": models.find_with_lightning,
}


MAX_ESTIMATE_ERROR, MIN_SPEEDUP = 0.1, 2


class Search(NamedTuple):
    batch_size: int
    seconds: float
    peak_fractions: list[float]  # of the limit, at `batch_size` and at 1.25 times that

    def format_cells(self) -> list[str]:
        return [str(self.batch_size), *(f"{value:.0%}" for value in self.peak_fractions), f"{self.seconds:.1f} s"]


def run_search(name, find_batch_size):
    try:
        size, seconds = call_function(find_batch_size, name)
    except CrashError:
        return None
    peaks = [call_function(models.measure_peak, name, count) for count in (size, math.ceil(1.25 * size))]
    return Search(size, seconds, [peak / models.LIMIT_BYTES for peak in peaks])


def run_benchmark(options: Options, progress: Progress) -> Section:
    if not (find_spec("torch") and find_spec("lightning")):
        return Section("The `peaks` section needs torch and lightning.", None)
    estimates, searches, targets = [], [], []
    for name in progress.track(list(models.MODELS), description="peaks"):
        measured_bytes = call_function(models.measure_peak, name, models.MODELS[name][2])
        results = [call_function(estimate, name) for estimate in ESTIMATORS.values()]
        errors = [f"{size / measured_bytes - 1:+.0%} in {seconds:.1f} s" for size, seconds in results]
        estimates.append([name, f"{measured_bytes / 1e6:.0f} MB", *errors])
        found = {tool: run_search(name, function) for tool, function in FINDERS.items()}
        searches += [
            [name, tool, *(search.format_cells() if search else ["crashed"])] for tool, search in found.items()
        ]
        error = abs(results[0][0] / measured_bytes - 1)
        targets.append(Target(f"{name}: error of `estimate_peak_memory`", [error], MAX_ESTIMATE_ERROR))
        if (own := found["`find_max_batch_size`"]) and (peer := found["Lightning"]):
            ratios = [own.seconds / peer.seconds]
            targets.append(Target(f"{name}: time of the search, of Lightning's", ratios, 1 / MIN_SPEEDUP))
    tables = (
        format_table(["Model", "Measured peak", *ESTIMATORS], estimates),
        format_table(["Model", "Tool", "Batch size", "Peak, of the limit", "At 1.25 times", "Time"], searches),
    )
    return Section("\n\n".join(tables), {"estimates": estimates, "searches": searches}, targets=targets)
