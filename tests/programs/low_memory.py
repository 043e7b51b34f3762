"""Leaks 120 MB into a library's state beside a large heap, under a mocked limit. Usage: low_memory.py HEADROOM_BYTES"""

import logging
import resource
import sys
from unittest import mock

import numpy as np
from process_state import print_results

import fitprobe
from fitprobe.collectors.memory_limit import MemoryLimit


def read_peak_bytes():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


limit = MemoryLimit(8 * 10**9, "cgroup", int(sys.argv[1]))
with mock.patch("fitprobe.recording.memory_headroom.read_memory_limit", lambda: limit):
    rows = [[index + 0.5] for index in range(1_500_000)]
    initial_peak_bytes = read_peak_bytes()
    with fitprobe.trace():
        for _ in range(12):
            vars(logging.getLogger("library")).setdefault("blocks", []).append(np.ones(10**7, "uint8"))
            fitprobe.mark()
print_results(
    peak_growth_bytes=read_peak_bytes() - initial_peak_bytes,
    imported_modules=[name for name in ("scipy", "memray") if name in sys.modules],
)
