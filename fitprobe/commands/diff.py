"""`fitprobe diff`: compares two traces."""

import argparse
import os
from pathlib import Path

from fitprobe.analysis.comparison import Comparison, WorkerComparisons, compare_reports
from fitprobe.analysis.heap_diff import diff_type_growth
from fitprobe.analysis.step_rates import count_steps
from fitprobe.commands.arguments import Commands, UsageError, add_command
from fitprobe.commands.output import add_output_options, write_output
from fitprobe.diagnosis import diagnose_trace
from fitprobe.report.outlines.comparison import build_outline, build_workers_outline
from fitprobe.tracefile.discovery import read_traces
from fitprobe.tracefile.reader import Trace, read_trace


def register_command(commands: Commands) -> None:
    parser = add_command(
        commands,
        "diff",
        "compare two runs finding by finding, to prove a fix",
        execute_command,
        "fitprobe diff before.bin after.bin",
        "fitprobe diff trace.1.bin trace.bin --format markdown",
    )
    parser.add_argument("before", type=Path, metavar="BEFORE", help="the earlier run's trace, or directory")
    parser.add_argument("after", type=Path, metavar="AFTER", help="the later run's")
    add_output_options(parser)


def execute_command(arguments: argparse.Namespace) -> int:
    if not (os.path.isdir(arguments.before) or os.path.isdir(arguments.after)):
        write_output(
            _compare_traces(read_trace(arguments.before), read_trace(arguments.after)), build_outline, arguments
        )
        return 0
    runs = read_traces([arguments.before]), read_traces([arguments.after])
    before, after = (_index_by_worker(run.traces) for run in runs)
    workers = {name: _compare_traces(trace, after[name]) for name, trace in before.items() if name in after}
    if not workers:
        raise UsageError(f"{arguments.before} and {arguments.after} have no rank or file name in common")
    unmatched = [f"{name} is in one run only" for name in sorted(before.keys() ^ after.keys())]
    unmatched += [message for run in runs for message in run.error_messages]
    conclusive = not unmatched and all(comparison.conclusive for comparison in workers.values())
    result = WorkerComparisons(conclusive=conclusive, workers=workers, unmatched=tuple(unmatched))
    write_output(result, build_workers_outline, arguments)
    return 0


def _index_by_worker(traces: dict[Path, Trace]) -> dict[str, Trace]:
    by_worker = {trace.start.worker or file.name: trace for file, trace in traces.items()}
    return by_worker if len(by_worker) == len(traces) else {file.name: trace for file, trace in traces.items()}


def _compare_traces(before: Trace, after: Trace) -> Comparison:
    before_report, after_report = diagnose_trace(before), diagnose_trace(after)
    types = diff_type_growth(before.distinct_snapshots, after.distinct_snapshots)
    return compare_reports(before_report, after_report, count_steps(after, after_report), types)
