"""The socket over which workers report to the traced process, which alone writes the trace."""

import os
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from fitprobe.runtime.descriptors import OwnedDescriptor
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.schema import Snapshot

MAX_MESSAGE_BYTES = 200_000
MAX_SNAPSHOTS = 60
STATUS_INTERVAL_SECONDS = 1.0  # a failed send is how a worker detects the end of the recording


class UserFiles(msgspec.Struct, frozen=True, array_like=True):
    """The state of a `UserCodeClassifier`, for another process. These paths are never written to the trace."""

    package_directories: tuple[str, ...] = ()
    filenames: list[str] = []

    def build_classifier(self) -> UserCodeClassifier:
        user = UserCodeClassifier()
        user.package_directories = self.package_directories
        for filename in self.filenames:
            user.is_user_file(filename)
        return user


class WorkerStatus(msgspec.Struct, frozen=True, array_like=True):
    pid: int
    is_starting: bool  # it is importing modules, or loading its arguments
    profiler_bytes: int
    inherited_bytes: int | None = None  # set when the worker has just measured it
    snapshot: Snapshot | None = None
    user_files: UserFiles | None = None  # sent with `snapshot`, since a worker may import more than its parent


class WorkerChannel:
    """A non-blocking datagram socket pair, so that messages never interleave and no worker ever blocks."""

    def __init__(self) -> None:
        sockets = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        for endpoint in sockets:
            endpoint.setblocking(False)
        # A socket object would close its descriptor when finalized, even after user code had reused the number.
        self.receiver, self.sender = (OwnedDescriptor(endpoint.detach()) for endpoint in sockets)
        self._snapshot_counts = Counter[int]()  # by pid

    @property
    def accepts_snapshots(self) -> bool:
        return self._snapshot_counts.total() < MAX_SNAPSHOTS

    def receive_statuses(self) -> Iterator[WorkerStatus]:
        with suppress(BlockingIOError):
            while (fd := self.receiver.get_number()) is not None:
                status = msgspec.msgpack.decode(os.read(fd, MAX_MESSAGE_BYTES), type=WorkerStatus)
                yield msgspec.structs.replace(status, snapshot=self._accept_snapshot(status))

    def _accept_snapshot(self, status: WorkerStatus) -> Snapshot | None:
        """Return the annotated snapshot. A worker's second is accepted beyond the limit: its first shows no growth."""
        has_capacity = self.accepts_snapshots or self._snapshot_counts[status.pid] == 1
        if not (status.snapshot and status.user_files and has_capacity):
            return None
        from fitprobe.recording.worker_annotation import annotate_snapshot  # lazy: a worker never needs it

        self._snapshot_counts[status.pid] += 1
        return annotate_snapshot(status.snapshot, status.user_files.build_classifier())

    def close(self) -> None:
        self.receiver.close()
        self.sender.close()


def send_status(sender: OwnedDescriptor, status: WorkerStatus) -> bool:
    """Return False if the socket's buffer is full. Raise `OSError` if either end has been closed."""
    if (fd := sender.get_number()) is None:
        raise ConnectionError("user code has closed the descriptor of the worker channel")
    message = msgspec.msgpack.encode(status)
    if len(message) > MAX_MESSAGE_BYTES:
        message = msgspec.msgpack.encode(msgspec.structs.replace(status, snapshot=None, user_files=None))
    try:
        os.write(fd, message)
    except BlockingIOError:
        return False
    return True
