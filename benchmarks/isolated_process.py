"""Calls a function in a new interpreter.

The function must be defined at module level, with JSON-serializable arguments and result. It runs in an empty
temporary directory, and its output is shown only if it fails.
"""

import importlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar, get_type_hints

import msgspec
import psutil

T = TypeVar("T")

PROJECT_DIRECTORY = Path(__file__).resolve().parent.parent
RESULT_FILENAME, OUTPUT_FILENAME = "result.json", "output.txt"


class CrashError(Exception):
    """The call ended without a result."""


@dataclass(frozen=True)
class IsolatedCall(Generic[T]):
    function: Callable[..., T]
    process: psutil.Popen
    directory: Path

    def wait_for_result(self) -> T:
        self.process.wait()
        if not (self.directory / RESULT_FILENAME).exists():
            last_lines = (self.directory / OUTPUT_FILENAME).read_text(errors="replace").splitlines()[-10:]
            raise CrashError("\n".join([f"exit status {self.process.returncode}", *last_lines]))
        return msgspec.json.decode(
            (self.directory / RESULT_FILENAME).read_bytes(), type=get_type_hints(self.function)["return"]
        )


@contextmanager
def start_call(function: Callable[..., T], *args: object, cores: set[int] | None = None) -> Iterator[IsolatedCall[T]]:
    command = [
        sys.executable,
        "-m",
        "benchmarks.isolated_process",
        function.__module__,
        function.__name__,
        json.dumps(args),
    ]
    search_path = os.pathsep.join(filter(None, [str(PROJECT_DIRECTORY), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": search_path, "TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryDirectory(prefix="fitprobe-benchmark-") as directory:
        with Path(directory, OUTPUT_FILENAME).open("wb") as output:
            process = psutil.Popen(
                command, cwd=directory, env=env, stdout=output, stderr=output, start_new_session=True
            )
        try:
            if cores:
                os.sched_setaffinity(process.pid, cores)
            yield IsolatedCall(function, process, Path(directory))
        finally:
            # Kill the process group, since a stopped job's workers would otherwise keep running.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def call_function(function: Callable[..., T], *args: object, cores: set[int] | None = None) -> T:
    with start_call(function, *args, cores=cores) as active_call:
        return active_call.wait_for_result()


def _execute_call(module: str, function: str, args: str) -> None:
    result = getattr(importlib.import_module(module), function)(*json.loads(args))
    Path(RESULT_FILENAME).write_bytes(msgspec.json.encode(result))
    os._exit(0)  # TensorFlow takes seconds to shut down


if __name__ == "__main__":
    _execute_call(*sys.argv[1:])
