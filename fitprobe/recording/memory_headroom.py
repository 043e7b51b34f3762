"""Limits the memory that snapshots and tracers use, so that the profiler never causes an out-of-memory kill."""

import os
import sys

from fitprobe.collectors.memory_limit import get_address_space_headroom, read_memory_limit
from fitprobe.runtime.gil import GIL_DISABLED_REASON, is_gil_enabled
from fitprobe.units import MB

MIN_SNAPSHOT_BYTES = 48 * MB  # the first snapshot's imports, and a small traversal
MAX_BLOCKS = 40_000_000
TRAVERSAL_BYTES_PER_BLOCK = 300  # twice what a full-heap traversal uses
# Address space that importing numpy or scipy takes: the libraries, and a buffer and a stack for each OpenBLAS thread.
BLAS_LIBRARY_BYTES = 160 * MB
BLAS_BYTES_PER_CPU = 48 * MB


class MemoryHeadroom:
    def __init__(self) -> None:
        self.available_bytes = read_memory_limit().headroom

    @property
    def allows_snapshot(self) -> bool:
        return not self.get_snapshot_skip_reason()

    @property
    def max_traversal_bytes(self) -> int:
        return (self.available_bytes - MIN_SNAPSHOT_BYTES // 2) * 9 // 10

    def get_snapshot_skip_reason(self) -> str:
        """Return why a snapshot is unsafe, or an empty string."""
        if not is_gil_enabled():
            return GIL_DISABLED_REASON
        if self.available_bytes < MIN_SNAPSHOT_BYTES or not can_import_blas_library("numpy"):
            return "too little memory was available to take it safely"
        return ""

    def get_full_heap_skip_reason(self) -> str:
        """Return why a full-heap snapshot is unsafe, or an empty string."""
        if (block_count := sys.getallocatedblocks()) > MAX_BLOCKS:
            return f"the heap has over {MAX_BLOCKS:,} blocks"
        required_bytes = block_count * TRAVERSAL_BYTES_PER_BLOCK
        has_memory = required_bytes < self.available_bytes and can_import_blas_library("scipy.linalg")
        return "" if has_memory else "memory was short"


def can_import_blas_library(module_name: str) -> bool:
    """Return False if `RLIMIT_AS` may not allow the import. OpenBLAS then hangs or ends the process."""
    if module_name in sys.modules or (headroom := get_address_space_headroom()) is None:
        return True
    return headroom >= BLAS_LIBRARY_BYTES + BLAS_BYTES_PER_CPU * (os.cpu_count() or 1)
