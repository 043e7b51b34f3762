"""Appends records to a trace, each with one unbuffered write, so that a kill loses nothing."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from fitprobe.runtime.descriptors import OwnedDescriptor
from fitprobe.tracefile.fields import Record
from fitprobe.tracefile.framing import CLOSED, MAGIC, PREAMBLE, VERSION, encode_frame
from fitprobe.tracefile.notes import Note, NoteCode
from fitprobe.tracefile.paths import is_null_device, is_reserved_by_this_process, reserve_path

MAX_RETRY_INTERVAL = 64  # in calls of `restore_file`; creating a trace takes several system calls


class Writer:
    """Writes a trace. What cannot be written stays in memory, for the final report and until a retry succeeds."""

    def __init__(self, path: Path, on_warning: Callable[[Note], None], *, reserved: bool = False) -> None:
        """If `reserved` is true, `path` came from `reserve_path` and is appended to.

        If `path` is the null device, the trace is only kept in memory.
        """
        self._path, self._is_reserved, self._on_warning = path, reserved, on_warning
        self._descriptor: OwnedDescriptor | None = None
        self._pending_bytes = bytearray()  # they follow the file's contents, and can begin inside a frame
        self._is_owner, self._has_warned, self._needs_file = True, False, not is_null_device(path)
        self._retry_interval, self._calls_until_retry = 1, 0
        self.restore_file()

    @property
    def path(self) -> Path | None:
        """The file, or None while some of the trace is only in memory."""
        return None if self._pending_bytes or self._needs_file or is_null_device(self._path) else self._path

    def write(self, record: Record) -> None:
        self._pending_bytes += encode_frame(msgspec.msgpack.encode(record))
        self._flush_pending_bytes()

    def read_contents(self) -> bytes:
        if self._descriptor is None:
            return PREAMBLE.pack(MAGIC, VERSION, 0, 0) + self._pending_bytes
        with io.FileIO(self._get_descriptor(), closefd=False) as file:
            file.seek(0)
            return file.read() + self._pending_bytes

    def restore_file(self) -> None:
        """Create the file and write the trace so far, if the file was deleted or could not be created before."""
        is_deleted = False
        if self._descriptor is not None:
            with suppress(OSError):  # it cannot be reopened yet, which the next write reports
                is_deleted = not os.fstat(self._get_descriptor()).st_nlink
        if is_deleted:
            self._pending_bytes = bytearray(self.read_contents()[PREAMBLE.size :])
            self._close_descriptor()
            self._needs_file, self._is_reserved, self._calls_until_retry = True, False, 0
        self._calls_until_retry -= 1
        if not self._needs_file or self._calls_until_retry > 0:
            return
        try:
            self._open_file(self._path if self._is_reserved else reserve_path(self._path))
        except OSError as error:
            self._calls_until_retry = self._retry_interval
            self._retry_interval = min(2 * self._retry_interval, MAX_RETRY_INTERVAL)
            self._report_write_error(error)
            return
        self._needs_file = False
        self._flush_pending_bytes()
        if is_deleted:
            self._on_warning(Note(NoteCode.TRACE_RESTORED))

    def close(self) -> None:
        if self._needs_file:
            self._calls_until_retry = 0
            self.restore_file()
        # `fitprobe run` reserves the path for its job; a closed trace could be rotated before the command reads it.
        if self._is_owner:
            self._pending_bytes += CLOSED
        self._flush_pending_bytes()
        self._close_descriptor()

    def discard_file(self) -> None:
        """Close the file without writing to it, now or later, as a forked child must."""
        self._needs_file = False
        self._close_descriptor()

    def _close_descriptor(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor:
            descriptor.close()

    def _open_file(self, path: Path) -> None:
        descriptor_number = os.open(path, os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0))
        self._is_owner = is_reserved_by_this_process(os.read(descriptor_number, PREAMBLE.size))
        self._close_descriptor()
        self._descriptor, self._path = OwnedDescriptor(descriptor_number), path

    def _get_descriptor(self) -> int:
        """Return the descriptor of the trace, which is opened again if the job has closed it."""
        if self._descriptor is None:
            raise ValueError("the trace file is closed")
        if (descriptor_number := self._descriptor.get_number()) is not None:
            return descriptor_number
        self._open_file(self._path)
        return self._get_descriptor()

    def _flush_pending_bytes(self) -> None:
        try:
            while self._pending_bytes and self._descriptor is not None:
                del self._pending_bytes[: os.write(self._get_descriptor(), self._pending_bytes)]
        except OSError as error:
            self._report_write_error(error)

    def _report_write_error(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._on_warning(Note(NoteCode.WRITE_FAILED, (str(error.strerror),)))
