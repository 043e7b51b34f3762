"""The job's side of `fitprobe attach`: it records for as long as the client holds its lock."""

import atexit
import fcntl
import os
import shutil
import threading
from pathlib import Path

from fitprobe.launcher import attach_client
from fitprobe.runtime.background_thread import BackgroundThread
from fitprobe.runtime.error_guard import ErrorGuard
from fitprobe.session import Session, get_uncaught_exception, is_recording


def attach_session(directory: str, trace_path: str) -> None:
    with ErrorGuard()("attaching"):
        _AttachedSession(Path(directory)).start(Path(trace_path))


class _AttachedSession:
    def __init__(self, directory: Path) -> None:
        self._directory, self._pid = directory, os.getpid()
        self._thread = BackgroundThread(self._poll_client, get_interval=lambda _: 2 * attach_client.POLL_SECONDS)
        self._lock = threading.Lock()

    def start(self, trace_path: Path) -> None:
        status = attach_client.FAILED
        if not self._is_client_waiting():
            return shutil.rmtree(self._directory, ignore_errors=True)
        try:
            if is_recording():
                status = attach_client.ALREADY_TRACED
                return
            self._session = Session(path=trace_path, reserved=True, print_report=False, is_attached=True).__enter__()
            self._thread.start()
            if is_recording() and self._thread.is_running:
                atexit.register(self._stop_session)
                status = attach_client.STARTED
            else:
                self._thread.stop()
                self._session.__exit__(None, None, None)
        finally:
            (self._directory / attach_client.STATUS_NAME).write_text(status)

    def _is_client_waiting(self) -> bool:
        try:
            with (self._directory / attach_client.SCRIPT_NAME).open("rb") as script:
                fcntl.flock(script, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _poll_client(self) -> None:
        if not self._is_client_waiting():
            self._stop_session(is_exiting=False)

    def _stop_session(self, *, is_exiting: bool = True) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock, ErrorGuard()("detaching"):
            self._session.__exit__(None, get_uncaught_exception() if is_exiting else None, None)
            atexit.unregister(self._stop_session)
            shutil.rmtree(self._directory, ignore_errors=True)
        self._thread.stop()
