"""File descriptors that stay open while the job runs.

A job may close descriptors that it did not open, as a daemon does, and then reuse their numbers.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

# The kernel assigns the lowest free number, so the job is unlikely to reuse one from here upward.
MIN_DESCRIPTOR_NUMBER = 200


class OwnedDescriptor:
    """Takes ownership of an open descriptor, and uses its number only while that refers to the same file."""

    def __init__(self, number: int) -> None:
        self._number: int | None = _move_to_high_number(number)
        self._status = os.fstat(self._number)

    def get_number(self) -> int | None:
        """Return the descriptor's number, or None once it has been closed, by the job or by `close`."""
        with suppress(OSError):
            if self._number is not None and os.path.samestat(os.fstat(self._number), self._status):
                return self._number
        self._number = None
        return None

    def close(self) -> None:
        number, self._number = self.get_number(), None
        if number is not None:
            os.close(number)


@contextmanager
def reserve_low_descriptors() -> Iterator[None]:
    """Occupy the numbers below `MIN_DESCRIPTOR_NUMBER`, so that files opened in the block get higher ones."""
    import resource

    is_allowed, number = resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 2 * MIN_DESCRIPTOR_NUMBER, 0
    with ExitStack() as cleanup:
        while is_allowed and number < MIN_DESCRIPTOR_NUMBER:
            cleanup.callback(os.close, number := os.open(os.devnull, os.O_RDONLY))
        yield


def _move_to_high_number(number: int) -> int:
    """Return the new number, or `number` if `RLIMIT_NOFILE` allows no higher one."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            duplicate = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, MIN_DESCRIPTOR_NUMBER)
            os.close(number)
            return duplicate
    return number
