"""Returns the free pages of the current thread's malloc arena to the kernel.

`malloc_trim` would also release the job's free pages, which changes the job and hides the `allocator` cause. It
also does not trim the top of any arena but the main one.
"""

import ctypes
import mmap
import sys

import numpy as np

BLOCK_BYTES = 2**19


def release_pages(size_bytes: int) -> None:
    """Allocate `size_bytes` from this thread's arena without writing to them, and mark them `MADV_DONTNEED`."""
    if sys.platform != "linux":
        return
    madvise = ctypes.PyDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    blocks = [np.empty(BLOCK_BYTES, np.uint8) for _ in range(size_bytes // BLOCK_BYTES)]
    for block in blocks:
        address = block.__array_interface__["data"][0]
        # numpy requests huge pages, and within a minute the kernel would repopulate the released pages.
        madvise(address - address % mmap.PAGESIZE, BLOCK_BYTES, mmap.MADV_NOHUGEPAGE)
        madvise(address + -address % mmap.PAGESIZE, BLOCK_BYTES - mmap.PAGESIZE, mmap.MADV_DONTNEED)
