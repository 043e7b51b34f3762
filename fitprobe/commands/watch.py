"""`fitprobe watch`: displays the progress of a running job."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live

from fitprobe.analysis.multi_process import WorkerReport, combine_reports
from fitprobe.commands.arguments import Commands, UsageError, add_command
from fitprobe.diagnosis import diagnose_trace
from fitprobe.report import terminal
from fitprobe.report.blocks import Block
from fitprobe.report.outlines import multi_process, progress, single_process
from fitprobe.tracefile.discovery import is_trace, read_traces
from fitprobe.tracefile.framing import PREAMBLE
from fitprobe.tracefile.paths import is_being_written
from fitprobe.tracefile.reader import Trace, TraceError

# This process shares a machine with the job, so a trace that is slow to read is polled less often.
SLEEP_TO_WORK_RATIO = 5


def register_command(commands: Commands) -> None:
    parser = add_command(
        commands,
        "watch",
        "follow a running job from another terminal, and print its report when it ends",
        execute_command,
        "fitprobe watch trace.bin",
        "fitprobe watch trace.bin --interval 30 >> memory.log",
    )
    parser.add_argument("trace", type=Path, metavar="TRACE", help="the trace that the job is writing, or its directory")
    parser.add_argument("--interval", type=float, default=1.0, metavar="SECONDS", help="between polls; default: 1")


def execute_command(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.interval <= 86_400:
        raise UsageError(f"--interval must be greater than 0 and at most 86400 seconds, got {arguments.interval:g}")
    console = terminal.create_console(sys.stdout)
    reports = _poll_reports(arguments.trace, arguments.interval)
    if console.is_interactive:
        _display_live_reports(reports, console)
    else:
        _print_progress_lines(reports)
    sys.stdout.write(
        terminal.render_terminal(_build_outline(_diagnose_traces(_read_traces(arguments.trace))), sys.stdout)
    )
    return 0


def _diagnose_traces(traces: dict[Path, Trace]) -> list[WorkerReport]:
    return [
        WorkerReport(trace.start.worker or file.name, str(file), diagnose_trace(trace))
        for file, trace in traces.items()
    ]


def _build_outline(workers: list[WorkerReport], *, is_running: bool = False) -> Iterator[Block]:
    if len(workers) > 1:
        return multi_process.build_outline(combine_reports(workers))
    return (progress.build_screen if is_running else single_process.build_outline)(workers[0].report)


def _display_live_reports(polls: Iterator[list[WorkerReport]], console: Console) -> None:
    with Live(console=console, auto_refresh=False, transient=True) as live:
        for workers in polls:
            live.update(Group(*terminal.render_lines(_build_outline(workers, is_running=True), console)), refresh=True)


def _print_progress_lines(polls: Iterator[list[WorkerReport]]) -> None:
    for workers in polls:
        lines = [progress.format_progress_line(worker.report, worker.name * (len(workers) > 1)) for worker in workers]
        print(terminal.render_terminal(lines, sys.stdout), end="", flush=True)


def _poll_reports(path: Path, interval_seconds: float) -> Iterator[list[WorkerReport]]:
    previous_count = 0
    while True:
        start_time = time.monotonic()
        traces = _read_traces(path)
        if traces and not any(trace.running for trace in traces.values()):
            return
        record_count = sum(len(trace.samples) + len(trace.records) for trace in traces.values())
        if traces and record_count != previous_count:
            previous_count = record_count
            yield _diagnose_traces(traces)
        time.sleep(max(interval_seconds, SLEEP_TO_WORK_RATIO * (time.monotonic() - start_time)))


def _read_traces(path: Path) -> dict[Path, Trace]:
    """Return no trace while none has its first sample yet."""
    try:
        return read_traces([path]).traces
    except TraceError:
        files = path.iterdir() if os.path.isdir(path) else [path]
        if any(is_trace(file) and file.stat().st_size >= PREAMBLE.size and is_being_written(file) for file in files):
            return {}
        raise
