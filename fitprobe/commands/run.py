"""`fitprobe run`: traces a script or module in a child process."""

import argparse
import importlib.util
import os
import re
import shutil
import signal
import sys
import sysconfig
from contextlib import closing
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path

from fitprobe.analysis.growth_limit import check_growth_limit
from fitprobe.commands.arguments import EXIT_USAGE_ERROR, Commands, UsageError, add_command, print_error
from fitprobe.commands.fail_over import add_limit_option, report_limit_checks
from fitprobe.commands.output import add_trace_option, reserve_output_path
from fitprobe.diagnosis import diagnose_trace
from fitprobe.launcher.exit_marker import pop_exit_marker
from fitprobe.launcher.exit_status import ExitStatus
from fitprobe.launcher.supervisor import propagate_exit_status, supervise_job
from fitprobe.report.display import display_report
from fitprobe.tracefile.reader import Trace, TraceError, parse_trace, read_trace
from fitprobe.tracefile.writer import Writer

MAX_SHEBANG_BYTES = 512


def register_command(commands: Commands) -> None:
    parser = add_command(
        commands,
        "run",
        "run a script or module under the profiler, with no edit to it",
        execute_command,
        "fitprobe run train.py --epochs 10",
        "fitprobe run -o before.bin -m experiments.sweep",
        "fitprobe run --fail-over 1MB/epoch train.py",
    )
    parser.usage = "%(prog)s [options] (SCRIPT | COMMAND | -m MODULE) [ARGUMENT ...]"
    add_trace_option(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("--snapshot-every", type=int, metavar="N", help="force a snapshot at every Nth boundary")
    add_limit_option(parser)
    parser.add_argument("job", nargs=argparse.REMAINDER, metavar="SCRIPT", help="all that follows it is passed to it")


def execute_command(arguments: argparse.Namespace) -> int:
    python_arguments = _build_python_arguments(arguments.job, arguments.is_module)
    if arguments.snapshot_every is not None and arguments.snapshot_every < 1:
        raise UsageError(f"--snapshot-every must be 1 or more, got {arguments.snapshot_every}")
    path = reserve_output_path(arguments.output)
    exit_status = supervise_job(python_arguments, path.absolute(), arguments.snapshot_every)
    returncode = exit_status.returncode
    try:
        trace = _finalize_trace(path, exit_status)
    except TraceError as error:
        print_error(f"there is no report: {error}")
        return propagate_exit_status(returncode) or EXIT_USAGE_ERROR
    # Python exits by SIGINT after an uncaught Ctrl-C, unless an exit handler evaluates code, as fitprobe's imports do.
    if returncode == 1 and trace.end and trace.end.exception == "KeyboardInterrupt":
        returncode = -signal.SIGINT
    report = diagnose_trace(trace)
    display_report(report)
    print_error(f"the trace is in {path}")
    limit_status = (
        report_limit_checks([("", check_growth_limit(arguments.fail_over, report, trace))])
        if arguments.fail_over
        else 0
    )
    if arguments.fail_over and returncode == -signal.SIGTERM and report.complete:  # it has shut down gracefully
        return limit_status
    return propagate_exit_status(returncode) or limit_status


def _build_python_arguments(job_arguments: list[str], is_module: bool) -> list[str]:
    job_arguments = job_arguments[1:] if job_arguments[:1] == ["--"] else job_arguments
    if not job_arguments:
        raise UsageError("name a script, or a module with -m (see fitprobe run --help)")
    if not is_module:
        if not os.path.isfile(job_arguments[0]) and (console_script := _find_console_script(job_arguments[0])):
            return [console_script, *job_arguments[1:]]
        if not os.path.exists(job_arguments[0]):
            hint = "; leave out the word python" if os.path.basename(job_arguments[0]).startswith("python") else ""
            raise UsageError(f"there is no script {job_arguments[0]}{hint}")
        return ["--", *job_arguments] if job_arguments[0].startswith("-") else job_arguments
    # Only the top-level name is resolved, since finding a submodule would import its package in this process.
    top_level_name = job_arguments[0].partition(".")[0]
    if not top_level_name or not (
        PathFinder.find_spec(top_level_name, [os.getcwd()])
        or top_level_name in sys.modules
        or importlib.util.find_spec(top_level_name)
    ):
        raise UsageError(f"there is no module {job_arguments[0]}")
    return ["-m", *job_arguments]


def _find_console_script(name: str) -> str | None:
    """Return the Python script that is installed as the command `name`, preferring this environment's."""
    path = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if path is None or Path(name, "__main__.py").exists():
        return None
    with open(path, "rb") as file:
        header = file.read(MAX_SHEBANG_BYTES)
    return path if header.startswith(b"#!") and re.search(rb"\A.*python|\n'''exec'", header) else None


def _finalize_trace(path: Path, exit_status: ExitStatus) -> Trace:
    """Return the trace, after appending the `End` record if the job could not write it.

    The trace is read before it is closed, because another run may then rotate it.
    """
    has_exit_marker = pop_exit_marker(path)
    trace = read_trace(path)
    with closing(Writer(path, lambda note: print_error(str(note)), reserved=True)) as writer:
        if trace.end is not None:
            return trace
        for record in exit_status.build_records(has_exit_marker=has_exit_marker):
            writer.write(record)
        return parse_trace(writer.read_contents(), str(path)) if writer.path else replace(trace, running=False)
