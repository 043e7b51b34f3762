"""Finds and reads the traces in the given files and directories."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fitprobe.tracefile.framing import MAGIC
from fitprobe.tracefile.paths import get_unnumbered_path
from fitprobe.tracefile.reader import Trace, TraceError, read_trace


def is_trace(path: Path) -> bool:
    try:
        if not path.is_file():  # reading a pipe would block
            return False
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


class TraceSet(NamedTuple):
    traces: dict[Path, Trace]
    error_messages: list[str]  # one for each unreadable trace in a directory, so that it does not hide the others
    earlier_runs: list[Path]  # the traces in a directory that were omitted


def read_traces(paths: Sequence[Path]) -> TraceSet:
    """Read each file in `paths`, and from each directory the traces of its latest run.

    Raise TraceError if a file in `paths` is unreadable, a directory has no trace, or no trace can be read.
    """
    traces: dict[Path, Trace] = {}
    error_messages: list[str] = []
    earlier_runs: list[Path] = []
    for path in paths:
        if not _is_directory(path):
            traces[path] = read_trace(path)
            continue
        directory_traces = {}
        for file in _list_traces(path):
            try:
                directory_traces[file] = read_trace(file)
            except TraceError as error:
                error_messages.append(str(error))
        earlier_runs += _list_earlier_runs(directory_traces)
        traces |= {file: trace for file, trace in directory_traces.items() if file not in earlier_runs}
    if not traces:
        raise TraceError(error_messages[0])
    files_by_real_path = {file.resolve(): file for file in traces}
    return TraceSet(
        {file: traces[file] for file in files_by_real_path.values()},
        error_messages,
        [file for file in earlier_runs if file.resolve() not in files_by_real_path],
    )


def _list_earlier_runs(traces: dict[Path, Trace]) -> list[Path]:
    """Return the traces that a later run with the same output path has superseded.

    Traces with different output paths, such as the trials of a sweep, never supersede each other. Those with one path
    belong to one run if they share a run id or overlap in time, directly or through others.
    """
    files_by_output_path = defaultdict(list)
    for file in sorted(traces, key=lambda file: traces[file].start.started_at):
        output_path = get_unnumbered_path(file)
        files_by_output_path[output_path if output_path in traces else file].append(file)
    earlier_files: list[Path] = []
    for files in files_by_output_path.values():
        run_index, run_end_time, run_ids = 0, -math.inf, set[str]()
        for index, trace in enumerate(map(traces.__getitem__, files)):
            if trace.start.started_at > run_end_time and trace.start.run_id not in run_ids:
                run_index, run_ids = index, set()
            run_ids.update(filter(None, [trace.start.run_id]))
            end_time = math.inf if trace.running else trace.start.started_at + trace.samples[-1].time
            run_end_time = max(run_end_time, end_time)
        earlier_files += files[:run_index]
    return earlier_files


def _is_directory(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:  # `read_trace` reports the error
        return False


def _list_traces(directory: Path) -> list[Path]:
    try:
        files = sorted(filter(is_trace, directory.iterdir()), key=lambda file: _get_natural_sort_key(file.stem))
    except OSError as error:
        raise TraceError(f"cannot read {directory}: {error.strerror}") from None
    if not files:
        raise TraceError(f"{directory} holds no trace")
    return files


def _get_natural_sort_key(name: str) -> str:
    """Return a key that sorts worker2 before worker10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
