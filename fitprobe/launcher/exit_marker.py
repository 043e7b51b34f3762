"""Tells the supervisor that the job called `os._exit`.

Without the marker, that call is indistinguishable from `os.exec*`: both skip the exit handler that ends the trace.
"""

import functools
import os
from contextlib import suppress
from pathlib import Path
from typing import NoReturn


def install_exit_marker(trace_path: Path) -> None:
    """Make `os._exit` create the marker file in this process, but not in its forked children."""
    original_exit, pid, marker_path = os._exit, os.getpid(), _get_marker_path(trace_path)

    @functools.wraps(original_exit, assigned=("__name__", "__qualname__", "__doc__"))
    def mark_and_exit(status: int) -> NoReturn:
        if os.getpid() == pid:
            with suppress(OSError):
                marker_path.touch()
        original_exit(status)

    mark_and_exit.__module__ = "os"  # pickle looks the function up by its module and name
    os._exit = mark_and_exit


def pop_exit_marker(trace_path: Path) -> bool:
    """Delete the marker file of `trace_path`, and return whether it existed."""
    try:
        _get_marker_path(trace_path).unlink()
    except OSError:
        return False
    return True


def _get_marker_path(trace_path: Path) -> Path:
    return trace_path.with_name(f".{trace_path.name}.exit")
