"""The current and peak resident memory of this process."""

import mmap
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fitprobe.collectors.cgroup import read_counters
from fitprobe.runtime.descriptors import OwnedDescriptor

if sys.platform == "linux":
    import resource

_STATUS_PATH = Path("/proc/self/status")
_STATUS_PATTERN = re.compile(
    rb"VmHWM:\s*(\d+).*RssAnon:\s*(\d+).*RssFile:\s*(\d+).*RssShmem:\s*(\d+).*VmSwap:\s*(\d+)", re.S
)
_MAX_STATUS_BYTES = 16_384  # the list of supplementary groups comes first, and can be long
_HUGE_PAGE_BYTES = mmap.PAGESIZE * (mmap.PAGESIZE // 8)  # what one page table of 8-byte entries maps
_HUGE_FAULT_INTERVAL_SECONDS = 1.0


class ProcessMemory:
    """Reads `/proc/self/status` if it exists: it is faster than psutil, and separates shared memory from files."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self.rss_bytes = 0  # at the last read, as `top` shows it: with mapped files and without swap
        self._status_descriptor: OwnedDescriptor | None = None
        self._high_water_bytes = self._resident_bytes = self._file_bytes = 0
        with suppress(OSError):
            if _STATUS_PATTERN.search(_STATUS_PATH.read_bytes()):
                self._page_faults = _PageFaultCounter()
                self._status_descriptor = OwnedDescriptor(os.open(_STATUS_PATH, os.O_RDONLY))
        self.read()

    @property
    def excludes_mapped_files(self) -> bool:
        return self._status_descriptor is not None

    def read(self) -> tuple[int, int]:
        """Return the resident bytes, and the peak since the previous read if that was a new high-water mark."""
        if self._status_descriptor is None:
            self.rss_bytes = self._process.memory_info().rss
            return self.rss_bytes, self.rss_bytes
        if (sizes := self._read_sizes()) is None:
            return self._resident_bytes, self._resident_bytes
        high_water_bytes, resident_bytes, file_bytes, self.rss_bytes = sizes
        # VmHWM includes the file pages that were mapped at the peak, and Linux keeps no peak without them. A file
        # that neither read saw is excluded by the page faults, since one fault maps many pages of a file.
        peak_bytes = (
            high_water_bytes - max(file_bytes, self._file_bytes) if high_water_bytes > self._high_water_bytes else 0
        )
        peak_bytes = min(
            peak_bytes,
            self._resident_bytes + self._page_faults.read_max_growth_bytes(is_exact=peak_bytes > resident_bytes),
        )
        self._high_water_bytes, self._resident_bytes, self._file_bytes = high_water_bytes, resident_bytes, file_bytes
        return resident_bytes, max(resident_bytes, peak_bytes)

    def read_after_unmapping(self) -> int:
        """Return the resident bytes without the blocks that malloc has freed and another thread is still unmapping.

        Linux removes their pages under the lock of the address space, for which a new mapping has to wait.
        """
        with suppress(OSError):  # at a limit of the address space
            mmap.mmap(-1, mmap.PAGESIZE).close()
        return sizes[1] if (sizes := self._read_sizes()) else self.rss_bytes

    def close(self) -> None:
        if self._status_descriptor is not None:
            self._status_descriptor.close()
            self._status_descriptor = None

    def _read_sizes(self) -> tuple[int, int, int, int] | None:
        """Return the high-water mark, the resident bytes, those of mapped files, and the RSS."""
        match = self._status_descriptor and _STATUS_PATTERN.search(self._read_status(self._status_descriptor))
        if not match:
            return None
        high_water_bytes, anonymous, file_bytes, shared, swapped = (int(number) * 1024 for number in match.groups())
        return high_water_bytes, anonymous + shared + swapped, file_bytes, anonymous + shared + file_bytes

    def _read_status(self, descriptor: OwnedDescriptor) -> bytes:
        """Reopen the file if the job has closed it. Return no bytes while that fails, as at `RLIMIT_NOFILE`."""
        with suppress(OSError):
            if (number := descriptor.get_number()) is None:
                self._status_descriptor = OwnedDescriptor(os.open(_STATUS_PATH, os.O_RDONLY))
                number = self._status_descriptor.get_number()
            if number is not None:
                return os.pread(number, _MAX_STATUS_BYTES, 0)
        return b""


class _PageFaultCounter:
    """Bounds the growth of anonymous memory: each page fault adds at most one page or one transparent huge page."""

    def __init__(self) -> None:
        self._fault_count = self._huge_fault_count = 0
        self._huge_faults_read_at = float("-inf")

    def read_max_growth_bytes(self, *, is_exact: bool) -> int:
        """Return the bound since the previous call. Unless `is_exact`, the result may omit huge pages."""
        previous_count, previous_huge_count = self._fault_count, self._huge_fault_count
        if sys.platform == "linux":
            self._fault_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        # This counter is machine-wide and slow to read. An older baseline only loosens the bound.
        if is_exact or time.monotonic() - self._huge_faults_read_at > _HUGE_FAULT_INTERVAL_SECONDS:
            self._huge_fault_count = read_counters(Path("/proc/vmstat")).get("thp_fault_alloc", previous_huge_count)
            self._huge_faults_read_at = time.monotonic()
        fault_count = self._fault_count - previous_count
        huge_fault_count = min(fault_count, self._huge_fault_count - previous_huge_count)
        return fault_count * mmap.PAGESIZE + huge_fault_count * _HUGE_PAGE_BYTES
