"""The address ranges that map files. The kernel can evict their pages, so they are not the job's memory."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fitprobe.heap.addresses import BoolArray, IntArray

# Shared anonymous memory has a path too: /dev/zero, /dev/shm/NAME, /memfd:NAME, /SYSV0 or /anon_hugepage.
_FILE_MAPPING_PATTERN = re.compile(rb"^(\w+)-(\w+) \S+ \S+ \S+ \S+ +/(?!dev/|memfd:|SYSV|anon_hugepage)", re.MULTILINE)


@dataclass(frozen=True)
class FileMappings:
    boundaries: IntArray  # the start and end address of each mapping, ascending

    def contains_addresses(self, addresses: IntArray) -> BoolArray:
        return np.asarray(np.searchsorted(self.boundaries, addresses, side="right") % 2 == 1)


def read_file_mappings() -> FileMappings | None:
    """Return None if `/proc/self/maps` is unreadable."""
    try:
        ranges = _FILE_MAPPING_PATTERN.findall(Path("/proc/self/maps").read_bytes())
    except OSError:
        return None
    return FileMappings(np.sort(np.array([int(address, 16) for pair in ranges for address in pair], np.int64)))
