"""When unattributed growth starts or repeats the scan of the full heap."""

import pytest
from support.jobs import run_program

from fitprobe.recording.growth_trigger import NetGrowth
from fitprobe.recording.snapshot_scope import SnapshotDelta, SnapshotScope
from fitprobe.tracefile.reader import read_trace
from fitprobe.tracefile.schema import Sample
from fitprobe.units import MB


def count_intervals_until_second_scan(later_step_count):
    """Each interval has 20 MB that no retainer holds. The one before the first scan has 10 steps."""
    scope, size_bytes = SnapshotScope(), 20 * MB
    scope.record_delta(SnapshotDelta(size_bytes, size_bytes, 0, 0, 0, 10, size_bytes, size_bytes))
    assert scope.is_full_scan_due(size_bytes)
    scope.expand_to_full_heap()
    for count in range(1, 100):
        scope.record_delta(SnapshotDelta(size_bytes, size_bytes, 0, 0, 0, later_step_count, size_bytes, size_bytes))
        if scope.is_full_scan_due(size_bytes):
            return count
    return None


def test_growth_at_a_new_rate_is_scanned_sooner_than_growth_that_continues():
    assert count_intervals_until_second_scan(100) == count_intervals_until_second_scan(1) == 7
    assert 20 < count_intervals_until_second_scan(10) < 100


@pytest.mark.parametrize(
    ("sizes_mb", "is_scanned"),
    [
        pytest.param([0, 40, 60, 80], True, id="leak"),
        pytest.param([0, 40, 50, 250, 60], True, id="leak beside a temporary"),
        pytest.param([0, 500, 100, 120, 140], True, id="leak after the warm-up has released its temporaries"),
        pytest.param([0, 90, 91, 92], False, id="warm-up"),
        pytest.param([0, 40, 41, 141, 142], False, id="step change"),
        pytest.param([0, 40, 140, 41, 141], False, id="temporary"),
        pytest.param([0, 40, 90, 140, 45], False, id="released"),
    ],
)
def test_full_heap_is_scanned_only_for_repeated_net_growth(sizes_mb, is_scanned):
    """The first increase is warm-up, and the snapshots lack 50 MB."""
    scope, growth = SnapshotScope(), NetGrowth()
    for index, size_mb in enumerate(sizes_mb):
        growth.observe_sample(Sample(index, index, None, {}, size_mb * MB), is_warm_up=index == 1)
    scope.record_delta(SnapshotDelta(50 * MB, 50 * MB, 0, 0, 0, 10, 50 * MB, 50 * MB))
    scope.limit_to_net_growth(growth.total_bytes)
    assert scope.is_full_scan_due(growth.repeated_bytes) == is_scanned


@pytest.mark.requires("torch")
def test_activations_of_a_healthy_first_step_start_no_scan_of_the_full_heap(tmp_path):
    job = run_program(tmp_path, "slow_first_step.py")
    snapshots = read_trace(job.trace).snapshots
    assert job.report["verdict"] != "leak"
    assert snapshots
    assert not any(snapshot.is_full_heap for snapshot in snapshots)


def test_locals_that_have_become_garbage_start_no_scan_at_the_end(tmp_path):
    snapshots = read_trace(run_program(tmp_path, "returning_function.py").trace).snapshots
    assert snapshots
    assert not any(snapshot.is_full_heap for snapshot in snapshots)
