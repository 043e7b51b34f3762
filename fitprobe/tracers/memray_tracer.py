"""Uses memray to find the native code and the user's lines that made the surviving allocations."""

import errno
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import Any

from fitprobe.runtime.descriptors import OwnedDescriptor, reserve_low_descriptors
from fitprobe.runtime.libraries import describe_library_file
from fitprobe.runtime.signals import block_signals
from fitprobe.runtime.source_lines import build_location
from fitprobe.runtime.type_patching import patch_extension_type
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.fields import LibraryFile, Location
from fitprobe.tracefile.labels import NativeFrame
from fitprobe.tracefile.schema import Allocation
from fitprobe.tracers.line_events import is_monitoring_tool_active
from fitprobe.units import MB

MAX_LINES = 8
READER_TIMEOUT_SECONDS = 30
# Effectively disabled: memray's periodic read of /proc aborts the process if the job has closed that descriptor.
MEMORY_INTERVAL_MILLISECONDS = 2**31
READER_MEMORY_BYTES = 600 * MB  # twice the cost of resolving TensorFlow's symbols, in the job's cgroup


class MemrayTracer:
    tool = "memray"

    def __init__(self, classifier: UserCodeClassifier) -> None:
        import memray

        self._classifier = classifier
        self.lines: set[tuple[str, int]] = set()
        self._pid, self._is_stopped = os.getpid(), False
        with ExitStack() as cleanup:
            # The capture contains the command line, so the file is unlinked: a killed job leaves nothing on disk.
            with tempfile.TemporaryFile() as file:
                # On a full disk this raises, whereas memray would print its own message.
                file.write(bytes(MB))
                self._capture = OwnedDescriptor(os.dup(file.fileno()))
            cleanup.callback(self._capture.close)
            destination = memray.FileDestination(
                _get_capture_path(self._capture), overwrite=True, compress_on_exit=False
            )
            self._tracking = cleanup.enter_context(ExitStack())
            with reserve_low_descriptors(), block_signals():  # memray opens files and starts a thread
                aggregated = memray.FileFormat.AGGREGATED_ALLOCATIONS
                tracker = memray.Tracker(
                    destination=destination,
                    native_traces=True,
                    file_format=aggregated,
                    memory_interval_ms=MEMORY_INTERVAL_MILLISECONDS,
                )
                self._tracking.enter_context(tracker)
            enter_tracker = memray.Tracker.__enter__

            def enter_user_tracker(tracker: memray.Tracker) -> Any:
                """Stop this tracer first: memray allows one tracker at a time, and the job's has priority."""
                self.stop()
                return enter_tracker(tracker)

            self._tracking.enter_context(patch_extension_type(memray.Tracker, "__enter__", enter_user_tracker))
            self._cleanup = cleanup.pop_all()

    @staticmethod
    def is_possible() -> bool:
        """Return whether memray is installed and no other profiler is active, since memray needs the profile hook."""
        hooks = sys.getprofile(), threading.getprofile()
        has_profiler = any(hook is not None for hook in hooks) or vars(threading.current_thread()).get(
            "has_user_profiler"
        )
        return not has_profiler and not is_monitoring_tool_active() and importlib.util.find_spec("memray") is not None

    @staticmethod
    def get_required_bytes() -> int:
        return READER_MEMORY_BYTES

    def is_full(self) -> bool:
        return self._is_stopped  # an aggregated capture grows with the number of distinct stacks, not with time

    def stop(self) -> None:
        """Stop tracking. Required before a fork: a child would inherit memray's hooks, and hang on removing them."""
        self._is_stopped = True
        self._tracking.close()

    def discard_state(self) -> None:
        if os.getpid() == self._pid:
            self._cleanup.close()

    def close(self, negligible_bytes: int) -> list[Allocation]:
        """Return the largest allocations. The smallest, up to `negligible_bytes` in total, are omitted.

        Resolving their native stacks would take seconds.
        """
        with self._cleanup:
            self.stop()
            stacks = _read_stacks(self._capture, negligible_bytes)
        sizes: Counter[tuple[Location | None, NativeFrame | None]] = Counter()
        counts: Counter[tuple[Location | None, NativeFrame | None]] = Counter()
        libraries: dict[tuple[Location | None, NativeFrame | None], LibraryFile] = {}
        for size_bytes, count, native_fields, frames in stacks:
            native_frame = NativeFrame(**native_fields) if any(native_fields.values()) else None
            location = next(
                (
                    build_location(file, line_number, function)
                    for function, file, line_number in frames
                    if self._classifier.is_user_file(file)
                ),
                None,
            )
            library_frames = takewhile(lambda frame: not self._classifier.is_user_file(frame[1]), frames)
            if library := next(filter(None, (describe_library_file(file) for _, file, _ in library_frames)), None):
                libraries.setdefault((location, native_frame), library)
            sizes[location, native_frame] += size_bytes
            counts[location, native_frame] += count
        return [
            Allocation(key[0], size_bytes, counts[key], key[1], library=libraries.get(key))
            for key, size_bytes in sizes.most_common(MAX_LINES)
        ]


def _get_capture_path(capture: OwnedDescriptor) -> str:
    if (number := capture.get_number()) is None:
        raise OSError(errno.EBADF, "the job closed the descriptor of the memray capture")
    return f"/dev/fd/{number}"


def _read_stacks(capture: OwnedDescriptor, negligible_bytes: int) -> Any:
    """Read the capture in a subprocess, because resolving native stacks leaves about 100 MB allocated."""
    import memray

    with memray.FileReader(_get_capture_path(capture)) as summary:
        if summary.metadata.peak_memory <= negligible_bytes:
            return []
    # Run by path: with -m, modules in the job's directory could shadow the standard library.
    command = [sys.executable, str(Path(__file__).with_name("memray_reader.py")), "/dev/fd/0", str(negligible_bytes)]
    reader = subprocess.run(
        command,
        stdin=capture.get_number(),
        # memray would ask each server in this variable for the symbols of the loaded libraries.
        env={name: value for name, value in os.environ.items() if name != "DEBUGINFOD_URLS"},
        capture_output=True,
        check=True,
        timeout=READER_TIMEOUT_SECONDS,
        start_new_session=True,  # Ctrl-C is meant for the job
    )
    return json.loads(reader.stdout)
