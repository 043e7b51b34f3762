"""Reserves a path for a new trace without overwriting a file or moving a trace that is being written."""

import errno
import itertools
import os
import platform
import re
import stat
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from fitprobe.tracefile.framing import CLOSED, MAGIC, PREAMBLE, VERSION

# A process on another host cannot be queried; a running writer appends at least this often.
REMOTE_WRITER_TIMEOUT_SECONDS = 600
STALE_LOCK_SECONDS = 60
DEFAULT_NAME = "trace.bin"


def reserve_path(path: Path) -> Path:
    """Create an empty trace and return its path: `path`, or a numbered variant if that is in use or is not a trace.

    A finished trace at `path` is rotated first. If `path` is a directory, the trace is `DEFAULT_NAME` inside it.
    """
    if path.is_dir():
        path /= DEFAULT_NAME
    if _is_stream(path):
        raise OSError(errno.EINVAL, "Not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    if _is_finished_trace(path):
        _rotate_trace(path)
    preamble = PREAMBLE.pack(MAGIC, VERSION, _hash_host_name(), os.getpid())
    return _create_first_available(itertools.chain([path], _generate_numbered_paths(path)), preamble)


def restart_trace(path: Path) -> None:
    """Move the records at `path` to a numbered path, and leave `path` reserved as it was."""
    with path.open("rb") as file:
        preamble = file.read(PREAMBLE.size)
    with path.open("ab") as file:
        file.write(CLOSED)
    os.replace(path, _create_first_available(_generate_numbered_paths(path), b""))
    path.write_bytes(preamble)


def is_null_device(path: Path) -> bool:
    return os.path.realpath(path) == os.path.realpath(os.devnull)


def get_unnumbered_path(path: Path) -> Path:
    """Return the path that `path` is a numbered variant of, or else `path`: trace.bin for trace.2.bin."""
    match = re.fullmatch(r"(.+)\.[1-9][0-9]*(\.[^.]+)?", path.name)
    return path.with_name(match[1] + (match[2] or "")) if match else path


def is_reserved_by_this_process(contents: bytes) -> bool:
    return contents.startswith(PREAMBLE.pack(MAGIC, VERSION, _hash_host_name(), os.getpid()))


def is_being_written(path: Path) -> bool:
    with path.open("rb") as file:
        _, _, host_hash, pid = PREAMBLE.unpack(file.read(PREAMBLE.size))
        file.seek(-len(CLOSED), os.SEEK_END)
        if file.read() == CLOSED:
            return False
    if host_hash != _hash_host_name():
        return time.time() - path.stat().st_mtime < REMOTE_WRITER_TIMEOUT_SECONDS
    try:
        writer = psutil.Process(pid)
        # A process that started after the last write has reused the writer's process id.
        return writer.status() != psutil.STATUS_ZOMBIE and writer.create_time() <= path.stat().st_mtime + 2
    except (psutil.Error, OverflowError):
        return False


def is_special_file(path: Path) -> bool:
    """Return whether `path` exists and is neither a regular file nor a directory."""
    try:
        mode = path.stat().st_mode  # only once, since another job may be rotating the file
    except OSError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe or a device. /dev/stdout appears as a regular file when redirected to one."""
    return is_special_file(path) or (path.parent == Path("/dev") and path.is_file())


def _is_finished_trace(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            preamble = file.read(PREAMBLE.size)
        return len(preamble) == PREAMBLE.size and preamble.startswith(MAGIC) and not is_being_written(path)
    except (OSError, struct.error):  # it belongs to another user, or another process is rotating it
        return False


def _rotate_trace(path: Path) -> None:
    """Move the finished trace at `path` to the first available numbered path, unless another process has the lock.

    Without the lock, the slower of two processes that both found the old trace would move the other's new one.
    `filelock` is not used: its lock classes install a permanent audit hook, which slows every `id()` call of the job.
    """
    lock_path = path.with_name(f".{path.name}.lock")
    try:
        lock_path.touch(exist_ok=False)
    except FileExistsError:
        with suppress(FileNotFoundError):
            if time.time() - lock_path.stat().st_mtime > STALE_LOCK_SECONDS:
                lock_path.unlink()
        return
    try:
        if _is_finished_trace(path):
            os.replace(path, _create_first_available(_generate_numbered_paths(path), b""))
    finally:
        lock_path.unlink(missing_ok=True)


def _generate_numbered_paths(path: Path) -> Iterator[Path]:
    return (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in itertools.count(1))


def _create_first_available(candidates: Iterator[Path], content: bytes) -> Path:
    while True:
        candidate = next(candidates)
        try:
            file = candidate.open("xb")
        except FileExistsError:
            continue
        try:
            with file:
                file.write(content)
        except OSError:  # an incomplete file would occupy the name, and each retry would leave another
            candidate.unlink(missing_ok=True)
            raise
        return candidate


def _hash_host_name() -> int:
    return zlib.crc32(os.fsencode(platform.node()))
