"""Reports the ways of using a library in which it accumulates native memory."""

from fitprobe.adapters.base import EventSink
from fitprobe.runtime.libraries import describe_module
from fitprobe.tracefile.fields import LibraryFile
from fitprobe.tracefile.schema import LibraryState, StateKind


class LibraryStateTracker:
    def __init__(self, sink: EventSink, kind: StateKind, package: str) -> None:
        self._sink, self._kind, self._package = sink, kind, package
        self._is_active = False
        self._call_count = self._call_bytes = 0

    def set_active(self, is_active: bool, name: str = "") -> None:
        if is_active != self._is_active:
            self._is_active = is_active
            self._write_state(None, name)

    def add_call(self, size_bytes: int) -> None:
        """Count a call that has left `size_bytes` allocated. The number of records is logarithmic."""
        self._is_active = True
        self._call_count += 1
        self._call_bytes = max(0, self._call_bytes + size_bytes)
        if self._call_count.bit_count() <= 2:
            self._write_state(self._call_bytes, "")

    def _write_state(self, size_bytes: int | None, name: str) -> None:
        with self._sink.guard(f"watching {self._package}"):
            library = describe_module(self._package)
            self._sink.record_state(
                LibraryState(
                    0,
                    self._kind,
                    LibraryFile(self._package, library.version if library else ""),
                    self._sink.user.find_calling_line(),
                    self._is_active,
                    self._call_count,
                    size_bytes,
                    name,
                )
            )
