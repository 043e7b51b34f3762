"""Runs inside a worker process: reports its start-up, and takes snapshots when it grows."""

import importlib
import multiprocessing
import os
import sys
import threading
import time
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from fitprobe.collectors.child_processes import read_inherited_bytes
from fitprobe.collectors.process_memory import ProcessMemory
from fitprobe.recording.memory_headroom import MemoryHeadroom
from fitprobe.recording.worker_channel import STATUS_INTERVAL_SECONDS, UserFiles, WorkerStatus, send_status
from fitprobe.runtime.background_thread import BackgroundThread
from fitprobe.runtime.descriptors import OwnedDescriptor
from fitprobe.runtime.error_guard import ErrorGuard
from fitprobe.runtime.user_code import UserCodeClassifier, get_innermost_frames, iterate_frames, seen_user_files
from fitprobe.tracefile.schema import Snapshot
from fitprobe.units import MB

if TYPE_CHECKING:
    from fitprobe.recording.worker_snapshots import WorkerSnapshotter

# A retainer needs two snapshots. These values put the second at 18 MB, just above the smallest reported leak.
FIRST_SNAPSHOT_GROWTH_BYTES = 12 * MB
SNAPSHOT_GROWTH_FACTOR = 1.5
POLL_INTERVAL_SECONDS = 0.05


class WorkerMonitor:
    def __init__(
        self,
        sender: OwnedDescriptor,
        user: UserCodeClassifier,
        user_module_names: list[str] | None,
        *,
        takes_snapshots: bool,
    ) -> None:
        """`user_module_names` are those of the parent process, or None if it has not listed them."""
        self._user_module_names, self._inherited_module_count = user_module_names, len(sys.modules)
        self._sender, self._user, self._takes_snapshots = sender, user, takes_snapshots
        self._process = ProcessMemory()
        self._background_thread = BackgroundThread(self._poll_or_stop, get_interval=lambda _: POLL_INTERVAL_SECONDS)
        self._snapshotter: WorkerSnapshotter | None = None
        self._baseline_bytes = self._process.read()[0]
        self._growth_bytes = self._profiler_bytes = 0
        self._next_snapshot_bytes = FIRST_SNAPSHOT_GROWTH_BYTES
        # A process that was forked during an import keeps that import's frames permanently.
        self._module_count, self._inherited_import_depth = len(sys.modules), _get_import_depth()
        self._is_starting = _is_bootstrapping()
        self._next_status_time = 0.0

    def start(self) -> None:
        self._background_thread.start()
        if not self._background_thread.is_running:
            self._stop_monitoring()
        elif self._is_starting:
            with suppress(OSError):  # the first poll stops the monitor
                send_status(self._sender, WorkerStatus(os.getpid(), True, 0))

    def _stop_monitoring(self) -> None:
        self._background_thread.stop()
        self._sender.close()
        self._process.close()

    def _poll_or_stop(self) -> None:
        with ErrorGuard()("monitoring a worker"), suppress(OSError):  # the traced process has stopped listening
            self._poll_memory()
            return
        self._stop_monitoring()

    def _poll_memory(self) -> None:
        was_starting, previous_module_count = self._is_starting, self._module_count
        self._module_count = len(sys.modules)
        self._is_starting = (
            self._module_count > previous_module_count
            or _is_bootstrapping()
            or _get_import_depth() > self._inherited_import_depth
        )
        resident_bytes = self._process.read()[0]
        if self._is_starting:
            self._baseline_bytes = resident_bytes - self._growth_bytes
        self._growth_bytes = resident_bytes - self._baseline_bytes
        is_due = self._takes_snapshots and self._growth_bytes >= self._next_snapshot_bytes
        if is_due or self._is_starting != was_starting or time.monotonic() >= self._next_status_time:
            self._send_status()
        if is_due:
            self._next_snapshot_bytes = int(self._growth_bytes * SNAPSHOT_GROWTH_FACTOR)
            if (headroom := MemoryHeadroom()).allows_snapshot:
                self._send_snapshot(headroom)

    def _send_status(self, inherited_bytes: int | None = None, snapshot: Snapshot | None = None) -> None:
        # `list_files` would copy the page of every library's file name.
        files = UserFiles(self._user.package_directories, sorted(seen_user_files)) if snapshot else None
        status = WorkerStatus(os.getpid(), self._is_starting, self._profiler_bytes, inherited_bytes, snapshot, files)
        self._next_status_time = time.monotonic() + STATUS_INTERVAL_SECONDS * send_status(self._sender, status)

    def _find_modules(self) -> dict[str, Any]:
        """Return the modules that may be the user's, without touching the pages of the other inherited ones."""
        if self._user_module_names is None:
            return sys.modules.copy()
        new_count = max(0, len(sys.modules) - self._inherited_module_count)
        # One C call, since the main thread may be importing.
        new_names = list(islice(chain.from_iterable(map(reversed, [sys.modules])), new_count))
        names = ("__main__", *self._user_module_names, *reversed(new_names))
        return {name: module for name in names if (module := sys.modules.get(name)) is not None}

    def _send_snapshot(self, headroom: MemoryHeadroom) -> None:
        fault_bytes = _read_thread_fault_bytes()
        resident_bytes, inherited_bytes = self._process.read()[0], read_inherited_bytes(os.getpid())
        if self._snapshotter is None:
            from fitprobe.recording.worker_snapshots import WorkerSnapshotter

            self._snapshotter = WorkerSnapshotter(self._user)
        snapshot = self._snapshotter.take_snapshot(self._find_modules(), headroom.max_traversal_bytes)
        self._module_count = len(sys.modules)
        new_inherited_bytes = read_inherited_bytes(os.getpid())
        copied_bytes = inherited_bytes - new_inherited_bytes
        private_growth_bytes = self._process.read()[0] - resident_bytes + copied_bytes
        # Each is an upper bound: user code allocates meanwhile, and some pages that this thread touched are free again.
        added_bytes = max(0, min(private_growth_bytes, _read_thread_fault_bytes() - fault_bytes))
        self._profiler_bytes += added_bytes
        self._baseline_bytes += max(0, added_bytes - copied_bytes)  # a copied page was already resident
        self._send_status(new_inherited_bytes, snapshot)


def preload_snapshot_modules() -> None:
    """Import what a snapshot needs in a process that is about to fork workers, which then share those pages.

    This never imports numpy first: a worker may set `OMP_NUM_THREADS` before its own import, and all workers would
    inherit one random state of numpy 1.
    """
    if "numpy" in sys.modules:
        importlib.import_module("fitprobe.recording.worker_snapshots")


def start_in_spawned_worker(
    fd: int,
    user_packages: tuple[str, ...],
    user_files: list[str],
    user_module_names: list[str] | None,
    takes_snapshots: bool,
) -> None:
    """Start the monitor while a spawn, forkserver or loky worker unpickles its preparation data."""
    # A loky worker runs the script's functions without importing the script.
    user = UserFiles(user_packages, user_files).build_classifier()
    WorkerMonitor(OwnedDescriptor(fd), user, user_module_names, takes_snapshots=takes_snapshots).start()


def _is_bootstrapping() -> bool:
    """Return whether multiprocessing or loky is still importing the main module or unpickling the process object."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def _get_import_depth() -> int:
    innermost_frame = get_innermost_frames().get(threading.main_thread().ident or 0)
    return sum(frame.f_code.co_name == "_find_and_load" for frame in iterate_frames(innermost_frame))


def _read_thread_fault_bytes() -> int:
    """Return the size of all pages that this thread has touched first, or has copied from the parent process."""
    import resource

    return (
        resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_minflt * resource.getpagesize()
    )
