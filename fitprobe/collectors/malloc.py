"""Reads glibc's malloc statistics. With other C libraries the counters are zero."""

import ctypes
import functools
import platform
import sysconfig
from typing import Any

MIN_POLL_SECONDS = 0.0005
_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS.split()]


@functools.cache
def _load_glibc() -> Any:
    # A free-threaded build allocates every object from mimalloc, so glibc's counters would miss most growth.
    if platform.libc_ver()[0] != "glibc" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return None
    libc = ctypes.PyDLL(None)  # keeps the GIL: reacquiring it from a busy thread costs more than the call
    if not hasattr(libc, "mallinfo2"):  # before glibc 2.33
        return None
    libc.mallinfo2.restype = _MallocInfo
    return libc


def read_malloc_usage() -> tuple[int, int]:
    """Return the bytes in use, and the free bytes that malloc has not returned to the kernel."""
    if _load_glibc() is None:
        return 0, 0
    info = _load_glibc().mallinfo2()
    return info.uordblks + info.hblkhd, info.fordblks


def release_free_pages() -> None:
    if _load_glibc() is not None:
        _load_glibc().malloc_trim(0)


def get_poll_interval(read_seconds: float) -> float:
    """Return the time between reads that follow a peak. A read visits every free block, so it can be slow."""
    return max(MIN_POLL_SECONDS, 10 * read_seconds)
