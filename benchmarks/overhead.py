"""Runs every workload under every tool, each paired with the same job without a tool."""

from rich.progress import Progress

from benchmarks import environment, isolated_process, overhead_tables, paired_run
from benchmarks.options import Options
from benchmarks.runs import Comparison, Pair, Run, Series
from benchmarks.section import Section
from benchmarks.targets import list_overhead_targets
from benchmarks.timing import calibrate_size, time_job
from benchmarks.tools import BASELINE, TOOLS
from benchmarks.workloads import WORKLOADS

REQUIRED_TOOLS = (BASELINE, "fitprobe")


def run_benchmark(options: Options, progress: Progress) -> Section:
    skipped = [
        name for name in options.tools if (package := TOOLS[name].package) and not environment.get_version(package)
    ]
    for name in skipped:
        progress.console.print(f"Skipping {name}: it is not installed for this Python.")
    tools = [name for name in options.tools if name not in skipped]
    runs = [
        (workload, tool, repeat)
        for repeat in range(max(options.repeats, options.peer_repeats))
        for workload in options.workloads
        for tool in tools
        if repeat < _get_repeat_count(options, workload, tool)
    ]
    task = progress.add_task("", total=len(options.workloads) + len(runs))

    by_workload = {}
    for workload in options.workloads:
        progress.update(task, description=f"{workload}: calibrating")
        size = isolated_process.call_function(
            calibrate_size, workload, options.get_seconds(workload), cores=paired_run.split_cores()[0]
        )
        series = {tool: Series() for tool in tools if _get_repeat_count(options, workload, tool)}
        by_workload[workload] = Comparison(workload, size, series)
        progress.advance(task)

    for workload, tool, repeat in runs:
        progress.update(task, description=f"{workload}: {tool}, repeat {repeat + 1}")
        _record_pair(by_workload[workload], tool, options.cap, progress)
        progress.advance(task)

    comparisons = list(by_workload.values())
    raw = {"seconds": options.seconds, "cap": options.cap, "skipped": skipped, "comparisons": comparisons}
    # Another tool's crash is a result; a crash of the baseline or of fitprobe leaves nothing to compare.
    has_failed = any(
        series.crash
        for comparison in comparisons
        for tool, series in comparison.series.items()
        if tool in REQUIRED_TOOLS
    )
    targets = list(list_overhead_targets(comparisons, options))
    return Section(overhead_tables.render_tables(comparisons, skipped, options), raw, has_failed, targets)


def _get_repeat_count(options: Options, workload: str, tool: str) -> int:
    """Return the number of pairs to run. Other tools skip leaking workloads, where they would do no extra work."""
    if TOOLS[tool].package == "fitprobe":
        return options.repeats
    return 0 if WORKLOADS[workload].has_leak and tool not in REQUIRED_TOOLS else options.peer_repeats


def _record_pair(comparison: Comparison, tool: str, max_slowdown: float, progress: Progress) -> None:
    series, job = comparison.series[tool], [comparison.workload, comparison.size]
    if series.has_ended:
        return
    try:
        baseline, traced = paired_run.run_pair(time_job, [*job, BASELINE], [*job, tool], max_slowdown)
        series.pairs.append(Pair(Run(*baseline), Run(*traced)))
    except paired_run.OverrunError:
        series.overran = True
    except isolated_process.CrashError as crash:
        series.crash = str(crash)
        progress.console.print(f"{comparison.workload} crashed under {tool}: {crash}", markup=False, soft_wrap=True)
