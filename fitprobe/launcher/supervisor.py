"""Starts the job, forwards signals to it and propagates its exit status."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

from fitprobe.launcher.exit_status import ExitStatus, wait_for_exit
from fitprobe.launcher.interpreter_options import parse_interpreter_options
from fitprobe.launcher.request import build_environment

_LAUNCHER_DIRECTORY = Path(__file__).parent
_FORWARDED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
_BOOTSTRAP_CODE = "exec(__import__('fitprobe.launcher.job_startup', fromlist=['load_job']).load_job())"


def supervise_job(python_arguments: list[str], trace_path: Path, snapshot_every: int | None) -> ExitStatus:
    command, environment = _build_invocation(python_arguments, trace_path, snapshot_every)
    signal_queue: SimpleQueue[int] = SimpleQueue()
    # A signal that is ignored here, as under nohup, stays ignored in the job.
    signal_numbers = [
        number
        for number in signal.Signals
        if number.name in _FORWARDED_SIGNALS and signal.getsignal(number) != signal.SIG_IGN
    ]
    previous_handlers = {
        number: signal.signal(number, lambda number, _: signal_queue.put(number)) for number in signal_numbers
    }
    try:
        job = subprocess.Popen(command, env=environment, close_fds=False)
        with _run_signal_forwarder(signal_queue, job, signal_numbers):
            return wait_for_exit(job)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def propagate_exit_status(returncode: int) -> int:
    """Return the job's exit code, or raise the signal that killed it, which a shell distinguishes from any code."""
    if returncode >= 0:
        return returncode
    import resource  # absent on Windows, where no status is negative

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump of this process would replace the job's
    if -returncode != signal.SIGKILL:
        signal.signal(-returncode, signal.SIG_DFL)
    signal.raise_signal(-returncode)
    return 128 - returncode  # reached in PID 1 of a container, which cannot kill itself


def _build_invocation(
    python_arguments: list[str], trace_path: Path, snapshot_every: int | None
) -> tuple[list[str], dict[str, str]]:
    """Return the job's command line, which has this interpreter's options, and its environment."""
    request = {"trace": str(trace_path), "snapshot_every": snapshot_every}
    python = [sys.executable, *parse_interpreter_options(sys.orig_argv)]
    if sys.flags.ignore_environment or sys.flags.no_site:  # Python would not import `sitecustomize` from PYTHONPATH
        separator = [] if python_arguments[0] in ("-m", "--") else ["--"]
        command = [*python, "-c", _BOOTSTRAP_CODE, *separator, *python_arguments]
        return command, build_environment(os.environ, request, uses_site=False)
    return [*python, *python_arguments], build_environment(os.environ, request)


@contextmanager
def _run_signal_forwarder(
    signal_queue: SimpleQueue[int], job: subprocess.Popen[bytes], signal_numbers: list[signal.Signals]
) -> Iterator[None]:
    if os.name != "posix":  # a Windows console sends Ctrl-C to every attached process
        yield
        return
    # Passed as text, so that `pkill -f fitprobe` does not look like a signal to the whole group.
    command = [
        sys.executable,
        "-I",
        "-S",
        "-c",
        (_LAUNCHER_DIRECTORY / "signal_monitor.py").read_text("utf-8"),
        str(job.pid),
    ]
    # The monitor inherits the mask, so no signal can terminate it before it installs its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal_numbers)
    monitor = subprocess.Popen(
        [*command, *(str(number.value) for number in signal_numbers)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    )
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    forwarder = threading.Thread(target=_forward_signals, args=(signal_queue, job, monitor), daemon=True)
    forwarder.start()
    with monitor:
        try:
            yield
        finally:
            monitor.kill()
            signal_queue.put(0)
            forwarder.join()


def _forward_signals(
    signal_queue: SimpleQueue[int], job: subprocess.Popen[bytes], monitor: subprocess.Popen[bytes]
) -> None:
    assert monitor.stdin and monitor.stdout
    while number := signal_queue.get():
        with suppress(OSError):
            monitor.stdin.write(bytes([number]))
            if monitor.stdout.read(1) == b"y":
                continue
        job.send_signal(number)
