"""A snapshot stays within the available memory, and growth that it could not inspect is an unattributed leak."""

import tracemalloc

import numpy as np
import pytest
from support.heaps import Heap, allocate_array, approximate_bytes
from support.jobs import run_program

from fitprobe.units import MB


@pytest.mark.parametrize(
    "create_container",
    [lambda: [[index + 0.5] for index in range(150_000)], lambda: {index: np.ones(1) for index in range(40_000)}],
    ids=["lists", "arrays"],
)
@pytest.mark.parametrize("max_bytes", [10 * MB, 40 * MB])
def test_traversal_stays_within_max_bytes_and_measures_small_containers(create_container, max_bytes):
    Heap().take(max_nodes=10**6, max_bytes=MB)  # excludes one-time imports and caches from the peak
    heap = Heap(large=create_container(), small=[allocate_array(), allocate_array()])
    tracemalloc.start()
    try:
        retainers = heap.take(max_nodes=10**7, max_bytes=max_bytes)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < max_bytes
    assert heap.heap_summary.is_truncated
    assert retainers["small"].bytes == approximate_bytes(4 * MB)


def test_traversal_with_enough_memory_is_complete():
    heap = Heap(arrays=[np.ones(100) for _ in range(20_000)])
    assert heap.take(max_nodes=10**7, max_bytes=2000 * MB)["arrays[*]"].count == 20_000
    assert not heap.heap_summary.is_truncated


@pytest.mark.parametrize(
    ("headroom_bytes", "expected_note"), [(100 * MB, "memory was short"), (30 * MB, "too little memory")]
)
def test_growth_is_unattributed_when_headroom_prevents_full_heap_snapshot(tmp_path, headroom_bytes, expected_note):
    job = run_program(tmp_path, "low_memory.py", headroom_bytes)
    assert (job.report["verdict"], job.finding["cause"]) == ("leak", "unattributed")
    assert job.finding["bytes"] == pytest.approx(120 * MB, rel=0.25)
    assert any(expected_note in note for note in job.report["notes"])
    assert job.results["peak_growth_bytes"] < 120 * MB + headroom_bytes
    assert job.results["imported_modules"] == []
