"""`fitprobe report`: diagnoses one or more traces."""

import argparse
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from fitprobe.analysis.boundary_lookup import select_range
from fitprobe.analysis.growth_limit import LimitCheck, LimitStatus, check_growth_limit
from fitprobe.analysis.multi_process import WorkerReport, check_total_growth, combine_reports, format_name_list
from fitprobe.analysis.results import Report
from fitprobe.commands.arguments import Commands, UsageError, add_command, print_error
from fitprobe.commands.fail_over import add_limit_option, report_limit_checks
from fitprobe.commands.output import add_output_options, write_output
from fitprobe.diagnosis import diagnose_trace
from fitprobe.report.outlines import multi_process, single_process
from fitprobe.tracefile.discovery import is_trace, read_traces
from fitprobe.tracefile.reader import Trace
from fitprobe.units import format_bytes, parse_bytes


def register_command(commands: Commands) -> None:
    parser = add_command(
        commands,
        "report",
        "show what grew, what retains it and what to change",
        execute_command,
        "fitprobe report trace.bin",
        "fitprobe report trace.bin -o report.html",
        'fitprobe report trace.bin --from "epoch 2" --to "epoch 8"',
        "fitprobe report trace.bin --memory-limit 16GB",
        "fitprobe report traces/ --fail-over 1MB/epoch",
    )
    parser.add_argument("traces", nargs="+", type=Path, metavar="TRACE", help="a trace, or a directory of traces")
    add_output_options(parser)
    add_limit_option(parser)
    parser.add_argument(
        "--memory-limit",
        type=_parse_memory_limit,
        metavar="SIZE",
        help="say which batch size fits in this, such as 16GB",
    )
    parser.add_argument("--from", dest="first", metavar="BOUNDARY", help='the first boundary, such as "epoch 2"')
    parser.add_argument("--to", dest="last", metavar="BOUNDARY", help="the last boundary")


def execute_command(arguments: argparse.Namespace) -> int:
    traces, error_messages, earlier_runs = read_traces(arguments.traces)
    if earlier_runs:
        print_error(f"omitted as belonging to an earlier run: {format_name_list(list(map(str, earlier_runs)))}")
    error_messages += _describe_unidentified_files(arguments.traces, traces)
    is_multi_process = len(traces) + len(error_messages) > 1
    name_counts = Counter(file.name for file in traces)
    workers: list[WorkerReport] = []
    runs: list[tuple[Report, Trace]] = []
    checks = [("", LimitCheck(LimitStatus.UNDECIDED, message)) for message in error_messages]
    for file, full_trace in traces.items():
        trace, report = _diagnose_range(file, full_trace, arguments)
        runs.append((report, trace))
        name = file.name if name_counts[file.name] == 1 else str(file)
        workers.append(WorkerReport(f"{name} ({report.worker})" if report.worker else name, str(file), report))
        if arguments.fail_over:
            checks.append(
                (workers[-1].name if is_multi_process else "", check_growth_limit(arguments.fail_over, report, trace))
            )
    if arguments.fail_over and (total_check := check_total_growth(arguments.fail_over, runs)):
        checks.append(("sum of all workers", total_check))
    if is_multi_process:
        write_output(combine_reports(workers, error_messages), multi_process.build_outline, arguments)
    else:
        write_output(workers[0].report, single_process.build_outline, arguments)
    return report_limit_checks(checks) if arguments.fail_over else 0


def _describe_unidentified_files(paths: list[Path], trace_files: Collection[Path]) -> list[str]:
    """Return a message for each file in a directory that is named like its traces, but has no readable header.

    Such a file is empty, overwritten or not permitted to be read, so a search by content does not find it.
    """
    patterns = set(map(_remove_numbers, trace_files))
    return [
        f"{file} is named like a trace, but has no readable trace header"
        for directory in filter(Path.is_dir, paths)
        for file in sorted(directory.iterdir())
        if _remove_numbers(file) in patterns and not is_trace(file)
    ]


def _remove_numbers(file: Path) -> Path:
    return file.parent / re.sub(r"\.?\d+", "", file.name)


def _parse_memory_limit(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _diagnose_with_limit(trace: Trace, memory_limit: int | None) -> Report:
    report = diagnose_trace(trace, memory_limit)
    for peak in report.peaks:
        if memory_limit is not None and peak.is_limit_given and memory_limit <= peak.breakdown.baseline:
            raise UsageError(
                f"--memory-limit of {format_bytes(memory_limit)} is not above the baseline of "
                f"{format_bytes(peak.breakdown.baseline)}, which the interpreter and the libraries take"
            )
    return report


def _diagnose_range(file: Path, full_trace: Trace, arguments: argparse.Namespace) -> tuple[Trace, Report]:
    if arguments.first is None and arguments.last is None:
        return full_trace, _diagnose_with_limit(full_trace, arguments.memory_limit)
    try:
        sample_range = select_range(full_trace, arguments.first, arguments.last)
    except LookupError as error:
        raise UsageError(f"{file}: {error}") from None
    sliced_trace = sample_range.slice_trace()
    return sliced_trace, sample_range.extend_report(_diagnose_with_limit(sliced_trace, arguments.memory_limit))
