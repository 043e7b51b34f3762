"""What a sample shows while the profiler, or another thread of the job, allocates and frees."""

import ctypes
import threading
import time
from statistics import median
from unittest.mock import Mock

import pytest
from support.jobs import needs_linux

from fitprobe.collectors.malloc import read_malloc_usage
from fitprobe.recording.record_queue import RecordQueue
from fitprobe.recording.sampler import Sampler
from fitprobe.tracefile.steps import END_BOUNDARY
from fitprobe.units import GB, MB


@pytest.mark.parametrize(
    ("resident_bytes", "peak_bytes", "expected_bytes"),
    [(GB, GB + 50 * MB, GB), (GB, 9 * GB, 9 * GB), (9 * GB, 9 * GB, 9 * GB)],
    ids=["of the task", "already released", "still resident"],
)
def test_peak_during_task_is_recorded_only_if_too_large_for_task(resident_bytes, peak_bytes, expected_bytes):
    sampler = Sampler([], RecordQueue(), None, Mock())
    sampler.process.close()
    sampler.process.read = Mock(side_effect=[(GB, GB), (resident_bytes, peak_bytes), (GB, GB)])
    with sampler.track_profiler_memory(lambda: 0):
        pass
    assert sampler.take_sample(None, {}, warming=False).peak == expected_bytes


@needs_linux
def test_boundary_sample_excludes_pages_that_another_thread_is_unmapping():
    libc, sampler, size_bytes = ctypes.CDLL(None), Sampler([], RecordQueue(), None, Mock()), 400 * MB
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

    def measure_released_bytes():
        ctypes.memset(address := libc.malloc(size_bytes), 1, size_bytes)
        before = sampler.take_sample(END_BOUNDARY, {}, warming=False, exact=True)
        (thread := threading.Thread(target=libc.free, args=[address])).start()
        while thread.is_alive() and read_malloc_usage()[0] > before.malloc_used - size_bytes / 2:
            time.sleep(0)
        after = sampler.take_sample(END_BOUNDARY, {}, warming=False, exact=True)
        thread.join()
        return before.resident - after.resident

    assert median(measure_released_bytes() for _ in range(5)) == pytest.approx(size_bytes, rel=0.05)
    sampler.process.close()
