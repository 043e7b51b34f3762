"""Starts the monitor in a spawn, forkserver or loky worker, through the preparation data that it unpickles first."""

import importlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.process import BaseProcess
from typing import Any

from fitprobe.adapters.base import Adapter, EventSink
from fitprobe.recording.worker_channel import WorkerChannel
from fitprobe.recording.worker_monitor import preload_snapshot_modules
from fitprobe.runtime.user_code import get_module_globals

_PRELOAD_MODULE = "fitprobe.recording.worker_preload"

# Source text, since a pickled reference to a function would crash a worker that cannot import fitprobe.
# The library assigns the same `sys.path` directly afterwards.
_WORKER_SOURCE = """
import os, sys
fd = descriptor.detach()
sys.path = sys_path
try:
    try:
        from fitprobe.recording.worker_monitor import start_in_spawned_worker
    except Exception:
        os.close(fd)
    else:
        start_in_spawned_worker(fd, user_packages, user_files, user_module_names, takes_snapshots)
except Exception:
    pass
"""


class _MonitorStarter:
    """Starts the monitor when it is unpickled. The library ignores the dictionary entry that contains it."""

    def __init__(self, fd: int, variables: dict[str, Any]) -> None:
        self._fd, self._variables = fd, variables

    def __reduce__(self) -> tuple[Any, ...]:
        popen: Any = get_spawning_popen()
        if popen is None:
            return type(None), ()
        descriptor = popen.DupFd(popen.duplicate_for_child(self._fd))
        return exec, (_WORKER_SOURCE, {"descriptor": descriptor, **self._variables})


class WorkerBootstrap(Adapter):
    def __init__(self, sink: EventSink, channel: WorkerChannel, on_worker_spawned: Callable[[int], None]) -> None:
        super().__init__(sink)
        self._channel, self._on_worker_spawned = channel, on_worker_spawned
        self.user_module_names: list[str] | None = None  # as of the latest start of a process
        self._module_count = 0
        self._patched_modules: set[str] = set()
        self._sender_by_thread: dict[int, int | None] = {}  # for threads that are starting a process
        self.patch_method(BaseProcess, "start", self._start_process)

    def _start_process(self, start: Callable[..., None], process: Any, /, *arguments: Any, **keywords: Any) -> None:
        with self.sink.guard("registering a child process"):
            self._patch_spawn_module("multiprocessing.spawn")
            for cls in type(process).__mro__:
                if cls.__module__.endswith("loky.backend.process"):  # joblib has a copy of the package
                    self._patch_spawn_module(cls.__module__.removesuffix("process") + "spawn")
            if (start_method := _get_start_method(process)) == "fork":
                preload_snapshot_modules()
                # An import after the fork would write to pages that each worker then has alone.
                importlib.import_module("fitprobe.recording.worker_annotation")
            elif start_method == "forkserver":
                _add_fork_server_preload()
            self._update_user_module_names()
        thread_id = threading.get_ident()
        self._sender_by_thread[thread_id] = None
        try:
            start(process, *arguments, **keywords)
        finally:
            if (fd := self._sender_by_thread.pop(thread_id, None)) is not None:
                os.close(fd)
        if fd is not None and (pid := getattr(process, "pid", None)):
            self._on_worker_spawned(pid)

    def _update_user_module_names(self) -> None:
        """List the user's modules in the parent, since a forked worker would copy every module's pages to do so."""
        if len(sys.modules) != self._module_count:
            modules = sys.modules.copy()
            self._module_count = len(modules)
            self.user_module_names = [
                name
                for name, module in modules.items()
                if type(name) is str and self.sink.user.is_user_module(get_module_globals(module))
            ]

    def _patch_spawn_module(self, name: str) -> None:
        if name not in self._patched_modules:
            self._patched_modules.add(name)
            module: Any = importlib.import_module(name)
            self.patch_method(module, "get_preparation_data", self._get_preparation_data)

    def _get_preparation_data(self, get_data: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        data, thread_id = get_data(*arguments, **keywords), threading.get_ident()
        with self.sink.guard("registering a child process"):
            # A second call within one start is for the fork server.
            if self._sender_by_thread.get(thread_id, -1) is None and (sender := self._channel.sender.get_number()):
                # A duplicate stays valid if another thread ends the recording before the process has started.
                fd = self._sender_by_thread[thread_id] = os.dup(sender)
                variables = {
                    "sys_path": data.get("sys_path", sys.path),
                    "user_packages": self.sink.user.package_directories,
                    "user_files": self.sink.user.list_files(),
                    "user_module_names": self.user_module_names,
                    "takes_snapshots": self._channel.accepts_snapshots,
                }
                data["fitprobe"] = _MonitorStarter(fd, variables)
        return data


def _add_fork_server_preload() -> None:
    """Append `_PRELOAD_MODULE` to the job's preload list, which has no public getter. A running server ignores it."""
    forkserver: Any = importlib.import_module("multiprocessing.forkserver")
    module_names = forkserver._forkserver._preload_modules
    if _PRELOAD_MODULE not in module_names:
        forkserver.set_forkserver_preload([*module_names, _PRELOAD_MODULE])


def _get_start_method(process: BaseProcess) -> str | None:
    """Return the start method. A plain `multiprocessing.Process` has none, and is about to fix the default."""
    method = getattr(process, "_start_method", "")
    return multiprocessing.get_start_method() if method is None else method
