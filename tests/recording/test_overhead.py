"""Which changes of memory during one of fitprobe's tasks are accounted to it."""

import pytest

from fitprobe.recording.overhead import MemoryUsage, ProfilerOverhead
from fitprobe.units import MB


@pytest.mark.parametrize(("job_freed_mb", "own_freed_mb"), [(160, 0), (160, 10), (0, 10)])
def test_memory_that_the_job_frees_during_a_task_is_not_subtracted_from_the_profiler(job_freed_mb, own_freed_mb):
    overhead = ProfilerOverhead()
    overhead.resident_bytes = 30 * MB
    after = MemoryUsage((500 - job_freed_mb - own_freed_mb) * MB, (300 - job_freed_mb) * MB, 0, 0)
    overhead.account_task(MemoryUsage(500 * MB, 300 * MB, 0, 0), after, 2 * MB)
    assert overhead.resident_bytes == (30 - own_freed_mb) * MB
