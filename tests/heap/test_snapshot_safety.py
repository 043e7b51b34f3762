"""A snapshot runs no user code, keeps no user object alive, and breaks no thread of the job."""

import os
import sys

import pytest
from support.jobs import ERROR_WARNING, needs_linux, needs_monitoring, run_program

from fitprobe.tracefile.reader import read_trace
from fitprobe.tracefile.schema import Snapshot, format_paths

SNAPSHOT_COUNT = int(os.environ.get("FITPROBE_TEST_SNAPSHOTS", "8"))

needs_nonlocal_resize = pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="from Python 3.14 numpy resizes only an array in a local variable"
)


def read_snapshots(job):
    return [record for record in read_trace(job.trace).records if isinstance(record, Snapshot)]


@pytest.fixture(scope="module")
def adversarial_job(tmp_path_factory):
    pytest.importorskip("wrapt")
    return run_program(tmp_path_factory.mktemp("adversarial"), "adversarial_objects.py", timeout=120)


def test_snapshot_calls_no_method_of_object_or_metaclass(adversarial_job):
    assert adversarial_job.results["called_methods"] == []


def test_mock_records_no_call(adversarial_job):
    assert adversarial_job.results["mock_call_count"] == 0


def test_adversarial_objects_and_dead_proxies_are_measured(adversarial_job):
    assert ERROR_WARNING not in adversarial_job.stderr
    paths = format_paths(read_snapshots(adversarial_job)[-1].retainers)
    assert {"instance.payload", "objects[*].payload"} <= set(paths)


def test_memory_mapped_array_is_not_counted_as_resident(adversarial_job):
    assert max(retainer.bytes for retainer in read_snapshots(adversarial_job)[-1].retainers) < 50_000_000
    assert sys.platform != "linux" or adversarial_job.results["growth_bytes"] < 100_000_000


@pytest.fixture(scope="module")
def lifetime_results(tmp_path_factory):
    return run_program(tmp_path_factory.mktemp("lifetimes"), "object_lifetimes.py").results


@pytest.mark.parametrize(
    "reference_kind",
    [
        "local",
        "local_array",
        "generator_local",
        "thread_local",
        "global",
        "local_of_subprocess_caller",
        "model_argument",
        pytest.param("local_under_line_events", marks=needs_linux),
        pytest.param("local_of_tracer_caller", marks=needs_monitoring),
    ],
)
def test_object_is_freed_with_last_reference_without_collection(lifetime_results, reference_kind):
    assert lifetime_results["is_freed"][reference_kind]


def test_garbage_is_neither_collected_nor_resurrected(lifetime_results):
    assert lifetime_results["collection_count"] == 0
    assert lifetime_results["finalization_order"] == ["traversed", "finalized"]


def test_collector_stays_disabled_and_keeps_its_threshold(lifetime_results):
    assert not lifetime_results["is_collector_enabled"]
    assert lifetime_results["final_threshold"] == lifetime_results["initial_threshold"]


def test_frame_locals_captured_by_library_are_not_cleared(lifetime_results):
    assert lifetime_results["captured_local"] == 5


def test_thread_inside_profile_hook_keeps_its_locals(tmp_path):
    assert run_program(tmp_path, "concurrent_threads.py", "pause_in_profile_hook").results == {"batch": "batch"}


def test_settings_changed_during_snapshot_are_not_reverted(tmp_path):
    job = run_program(tmp_path, "concurrent_threads.py", "set_interpreter_settings")
    assert job.results == {"is_collector_enabled": False, "threshold": 1234, "switch_interval": 0.02}


@pytest.fixture(scope="module")
def mutating_job(tmp_path_factory):
    directory, timeout_seconds = tmp_path_factory.mktemp("mutating"), 60 + 20 * SNAPSHOT_COUNT
    return run_program(directory, "concurrent_threads.py", "mutate_objects", SNAPSHOT_COUNT, timeout=timeout_seconds)


@pytest.mark.parametrize(
    "operation",
    [
        "build_tuple",
        "call_resize_on_local",
        pytest.param("call_resize_on_list_item", marks=needs_nonlocal_resize),
        pytest.param("call_resize_on_attribute", marks=needs_nonlocal_resize),
    ],
)
def test_snapshot_breaks_no_operation_that_requires_unique_reference(mutating_job, operation):
    assert mutating_job.results["errors"][operation] == []


def test_concurrent_container_mutation_breaks_no_snapshot(mutating_job):
    assert ERROR_WARNING not in mutating_job.stderr
    assert len(read_snapshots(mutating_job)) >= SNAPSHOT_COUNT
