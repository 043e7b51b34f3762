"""Reports child processes as they start, which is far cheaper than scanning for them at every step."""

import subprocess
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from fitprobe.adapters.base import Adapter, EventSink


class SubprocessAdapter(Adapter):
    def __init__(self, sink: EventSink) -> None:
        super().__init__(sink)
        self.patch_method(subprocess.Popen, "__init__", self._start_child)
        self.patch_method(BaseProcess, "start", self._start_child)

    def _start_child(self, start: Callable[..., None], child: Any, /, *arguments: Any, **keywords: Any) -> None:
        start(child, *arguments, **keywords)
        with self.sink.guard("registering a child process"):
            self.sink.register_child(child.pid)
