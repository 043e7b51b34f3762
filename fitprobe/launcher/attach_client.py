"""Starts and stops a recording in another process, through `sys.remote_exec` and a private directory.

The client holds a lock on the injected script. The job detaches once that lock is free, so a client that is killed
leaves nothing behind, and it deletes the directory when it has done so.
"""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

SCRIPT_NAME, STATUS_NAME = "attach.py", "status"
POLL_SECONDS = 0.05
RUNNING, STARTED, ALREADY_TRACED, NO_FITPROBE, FAILED = "running", "started", "traced", "no fitprobe", "failed"

# It must not raise, since Python would print the exception in the job.
_SCRIPT_TEMPLATE = """\
import contextlib, pathlib
with contextlib.suppress(OSError):
    status = pathlib.Path({status!a})
    status.write_text({running!a})
    try:
        from fitprobe.launcher.attachment import attach_session
    except Exception:
        status.write_text({no_fitprobe!a})
    else:
        attach_session({directory!a}, {trace!a})
"""
_MESSAGES = {
    ALREADY_TRACED: "is already being traced; follow its trace with fitprobe watch",
    NO_FITPROBE: "cannot import this version of fitprobe; install it in that process's environment, and attach again",
    FAILED: "could not start a recording; its standard error has the cause",
}


class AttachError(Exception):
    """The message is one line for the user, with the remedy."""


def find_process(pid: int) -> psutil.Process:
    if not hasattr(sys, "remote_exec") or os.name != "posix":
        raise AttachError("attach needs Python 3.14 or later on Linux or macOS; restart the job with fitprobe run")
    try:
        return psutil.Process(pid)
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        raise AttachError(f"there is no process {pid}; find the job's process id with ps or top") from None


class Attachment:
    def __init__(self, process: psutil.Process, trace_path: Path) -> None:
        import fcntl

        self._process, self._directory = process, Path(tempfile.mkdtemp(prefix="fitprobe-"))
        self._script_path, self._status_path = self._directory / SCRIPT_NAME, self._directory / STATUS_NAME
        self._script = open(self._script_path, "x", opener=lambda path, flags: os.open(path, flags, 0o600))  # noqa: SIM115
        fcntl.flock(self._script, fcntl.LOCK_EX)
        paths = {"directory": str(self._directory), "status": str(self._status_path), "trace": str(trace_path)}
        self._script.write(_SCRIPT_TEMPLATE.format(**paths, running=RUNNING, no_fitprobe=NO_FITPROBE))
        self._script.flush()
        if os.geteuid() == 0:  # the job may be another user's
            for path in (self._directory, self._script_path, trace_path):
                os.chown(path, process.uids().effective, -1)

    @property
    def is_attached(self) -> bool:
        return self._directory.exists() and self._is_job_alive

    def start_recording(self, timeout_seconds: float) -> None:
        """Return once the job is being traced. It has `timeout_seconds` to reach its next Python instruction."""
        try:
            self._inject_script()
        except AttachError:
            self._remove_directory()
            raise
        deadline = time.monotonic() + timeout_seconds
        self._wait_until(lambda: bool(self._read_status()) or time.monotonic() > deadline)
        if self.is_attached and not self._read_status():
            # The script stays: it still runs when the call returns, finds the lock free, and deletes itself.
            raise AttachError(
                f"process {self._process.pid} ran no Python code for {timeout_seconds:g} s: its main thread is in a "
                "native call, or it is stopped; attach again with a longer --timeout"
            )
        self._wait_until(lambda: self._read_status() not in ("", RUNNING))
        if (status := self._read_status()) != STARTED and (status or not self._is_job_alive):
            self._remove_directory()
            raise AttachError(f"process {self._process.pid} {_MESSAGES.get(status, 'ended before it was traced')}")

    def release_lock(self) -> None:
        self._script.close()

    def stop_recording(self) -> None:
        """Return once the job has ended its trace and removed every hook, or has itself ended."""
        self.release_lock()
        self._wait_until(lambda: False)
        self._remove_directory()

    def _inject_script(self) -> None:
        pid = self._process.pid
        try:
            with suppress(FileNotFoundError):  # there is no /proc
                if not os.path.samefile(f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt") and not os.path.exists(
                    f"/proc/{pid}/root{self._script_path}"
                ):
                    raise AttachError(f"process {pid} has another file system; run fitprobe attach in its container")
            sys.remote_exec(pid, str(self._script_path))  # type: ignore[attr-defined,unused-ignore]
        except PermissionError:
            raise AttachError(
                f"no permission to attach to process {pid}; run as root, or as its user with kernel.yama.ptrace_scope=0"
                ", and start a container with --cap-add=SYS_PTRACE"
            ) from None
        except (RuntimeError, OSError) as error:
            version = f"{sys.version_info.major}.{sys.version_info.minor}"
            raise AttachError(
                f"cannot attach to process {pid} ({str(error).rstrip('.')}); it must run Python {version} like this "
                "command, with remote debugging enabled, so use the fitprobe of its own environment"
            ) from None

    @property
    def _is_job_alive(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        return False

    def _read_status(self) -> str:
        with suppress(FileNotFoundError):
            return self._status_path.read_text()
        return ""

    def _wait_until(self, predicate: Callable[[], bool]) -> None:
        while not predicate() and self.is_attached:
            time.sleep(POLL_SECONDS)

    def _remove_directory(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
