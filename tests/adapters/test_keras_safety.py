"""Tracing a Keras job records every call, and changes none of its results."""

import os

import pytest
from support.jobs import ERROR_WARNING, needs_linux, run_program
from support.synthetic import list_boundaries

from fitprobe.tracefile.reader import read_trace
from fitprobe.tracefile.schema import Snapshot
from fitprobe.tracefile.steps import Step

pytestmark = [needs_linux, pytest.mark.requires("tensorflow")]

SNAPSHOT_COUNT = int(os.environ.get("FITPROBE_TEST_SNAPSHOTS", "6"))
LOADERS = ("generator", "threads", "processes")
EPOCHS_PER_LOADER = SNAPSHOT_COUNT // len(LOADERS) + 1


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_program(tmp_path_factory.mktemp("keras"), "keras_safety.py", timeout=480)


def read_block_trace(job, block_name):
    return read_trace(job.directory / f"{block_name}.bin")


def read_step_counts(job, block_name):
    counts = zip(Step, map(read_block_trace(job, block_name).samples[-1].get_step_count, Step), strict=True)
    return {step.value: count for step, count in counts if count and step is not Step.BATCH}


def test_weights_after_seeded_fit_are_bit_identical(job):
    assert job.results["traced"]["weights"] == job.results["untraced"]["weights"]
    assert any(isinstance(record, Snapshot) for record in read_block_trace(job, "seeded").records)


def test_random_generators_are_not_advanced(job):
    assert job.results["traced"]["random_values"] == job.results["untraced"]["random_values"]


def test_lifetimes_of_models_tensors_datasets_and_graphs_are_unchanged(job):
    assert job.results["traced"]["is_alive"] == job.results["untraced"]["is_alive"]
    assert not any(job.results["traced"]["is_alive"]["after_collection"])


def test_each_call_of_model_built_inside_block_is_counted_once(job):
    batch_counts = {"train_on_batch": 2, "test_on_batch": 2, "predict_on_batch": 2}
    assert read_step_counts(job, "calls") == {"fit": 2, "epoch": 5, "evaluate": 1, "predict": 1, **batch_counts}


def test_each_epoch_is_a_boundary(job):
    boundaries = set(list_boundaries(read_block_trace(job, "calls")))
    assert {f"epoch {number}" for number in range(1, 6)} <= boundaries


@pytest.mark.parametrize("copy_method", ["load_model", "pickle", "deepcopy", "clone_model", "tf.function"])
def test_model_copied_inside_block_has_equal_output(job, copy_method):
    assert job.results["is_output_equal"][copy_method]


def test_fit_override_of_subclass_is_called_and_counted(job):
    assert job.results["subclass_fit_result"] == "custom"
    assert read_step_counts(job, "subclass") == {"fit": 1, "epoch": 2}


def test_fits_in_two_threads_are_counted(job):
    assert read_step_counts(job, "threads") == {"fit": 2, "epoch": 6}


@pytest.mark.parametrize(
    ("block_name", "expected_exception"),
    [
        ("calls", None),
        ("exception", "ZeroDivisionError"),
        ("sigint", "KeyboardInterrupt"),
        ("sigint_in_snapshot", "KeyboardInterrupt"),
    ],
)
def test_block_exit_removes_patches_and_prints_report(job, block_name, expected_exception):
    block = job.results["blocks"][block_name]
    assert {"Model.fit", "CallbackList.on_train_batch_end", "CONCRETE_FUNCTION_CALLBACKS"} <= set(block["patches"])
    assert block["changes"] == []
    assert block["exception"] == expected_exception
    assert "fitprobe  keras_safety.py" in block["stderr"]
    assert read_block_trace(job, block_name).end.exception == (expected_exception or "")


def test_neither_fitprobe_nor_autograph_prints_a_warning(job):
    stderr = job.stderr + "".join(block["stderr"] for block in job.results["blocks"].values())
    assert ERROR_WARNING not in stderr
    assert "AutoGraph" not in stderr


@pytest.fixture(scope="module")
def loader_job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("loaders")
    return run_program(directory, "keras_loaders.py", EPOCHS_PER_LOADER, timeout=300 + 10 * SNAPSHOT_COUNT)


@pytest.mark.parametrize("loader", LOADERS)
def test_fit_completes_during_snapshots(loader_job, loader):
    assert loader_job.results["epoch_counts"][loader] == EPOCHS_PER_LOADER


def test_no_loader_thread_or_worker_raises(loader_job):
    assert loader_job.results["errors"] == []
    assert "Traceback" not in loader_job.stderr
    assert ERROR_WARNING not in loader_job.stderr


def test_trace_has_all_snapshots_and_no_mark_of_a_worker(loader_job):
    trace = read_trace(loader_job.trace)
    assert sum(isinstance(record, Snapshot) for record in trace.records) >= SNAPSHOT_COUNT
    assert trace.end
    assert not any(boundary.startswith("child") for boundary in list_boundaries(trace))
    assert [path.name for path in loader_job.directory.glob("*.bin")] == ["trace.bin"]


def test_session_report_equals_json_report(loader_job):
    assert loader_job.results["report"] == loader_job.report
