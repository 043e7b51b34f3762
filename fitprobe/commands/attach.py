"""`fitprobe attach`: traces a process that is already running."""

import argparse
import math
import time
from contextlib import closing, suppress

from fitprobe.analysis.growth_limit import check_growth_limit
from fitprobe.commands.arguments import Commands, UsageError, add_command, print_error
from fitprobe.commands.fail_over import add_limit_option, report_limit_checks
from fitprobe.commands.output import add_trace_option, reserve_output_path
from fitprobe.diagnosis import diagnose_trace
from fitprobe.launcher.attach_client import POLL_SECONDS, AttachError, Attachment, find_process
from fitprobe.report.display import display_report
from fitprobe.tracefile.reader import read_trace
from fitprobe.tracefile.writer import Writer
from fitprobe.units import parse_seconds


def register_command(commands: Commands) -> None:
    parser = add_command(
        commands,
        "attach",
        "trace a process that is already running, and leave it running",
        execute_command,
        "fitprobe attach 4321",
        "fitprobe attach 4321 --duration 10min -o night.bin",
    )
    parser.add_argument("pid", type=int, metavar="PID", help="the process id of the job")
    parser.add_argument(
        "--duration", type=_parse_duration, default=math.inf, metavar="TIME", help="such as 90s; default: until Ctrl-C"
    )
    parser.add_argument(
        "--timeout", type=_parse_duration, default=30, metavar="TIME", help="for the job to respond; default: 30s"
    )
    add_trace_option(parser)
    add_limit_option(parser)


def execute_command(arguments: argparse.Namespace) -> int:
    try:
        process = find_process(arguments.pid)
    except AttachError as error:
        raise UsageError(str(error)) from None
    path = reserve_output_path(arguments.output)
    attachment = Attachment(process, path.absolute())
    try:
        attachment.start_recording(arguments.timeout)
    except AttachError as error:
        attachment.release_lock()
        path.unlink()
        raise UsageError(str(error)) from None
    with suppress(KeyboardInterrupt):
        print_error(f"tracing process {arguments.pid}; Ctrl-C prints the report, and the job runs on")
        deadline = time.monotonic() + arguments.duration
        while time.monotonic() < deadline and attachment.is_attached:
            time.sleep(POLL_SECONDS)
    attachment.stop_recording()
    with closing(Writer(path, lambda note: print_error(str(note)), reserved=True)):
        pass  # marks the trace as closed
    trace = read_trace(path)
    report = diagnose_trace(trace)
    display_report(report)
    print_error(f"the trace is in {path}")
    checks = [("", check_growth_limit(arguments.fail_over, report, trace))] if arguments.fail_over else []
    return report_limit_checks(checks)


def _parse_duration(text: str) -> float:
    try:
        return parse_seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
