"""The framework-dependent causes, on the backend in KERAS_BACKEND.

Importing a framework takes seconds, so one job runs all the cases, each in its own traced block.
"""

import json
import os
import re

import pytest
from support.jobs import run_program

from fitprobe.tracefile import reader
from fitprobe.tracefile.schema import Snapshot
from fitprobe.units import MB

BACKEND = os.environ.get("KERAS_BACKEND", "tensorflow")

pytestmark = pytest.mark.requires(BACKEND, "keras")

COMMON_CASES = ["fit_without_leak", "retain_weights", "retain_tensors", "retain_models"]
BACKEND_CASES = {
    "tensorflow": ["trigger_retracing", "retain_string_tensors", "copy_inputs", "cache_infinite_dataset"],
    "jax": ["compile_new_shapes", "compile_new_static_values"],
    "torch": ["retain_losses", "sum_losses", "run_custom_loop", "run_compiled_loop"],
}


def require_backend(backend):
    return pytest.mark.skipif(backend != BACKEND, reason=f"requires KERAS_BACKEND={backend}")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    cases = COMMON_CASES + BACKEND_CASES[BACKEND]
    return run_program(tmp_path_factory.mktemp("causes"), "backend_causes.py", *cases, timeout=900)


def get_only_finding(job, case, expected_cause):
    """Return the finding of `case`, after asserting that it is the only one and has the expected cause and line."""
    report = job.results[case]
    assert [finding["cause"] for finding in report["findings"]] == [expected_cause], json.dumps(
        report | {"timeline": ""}
    )
    finding = report["findings"][0]
    assert job.script.read_text().splitlines()[finding["location"]["line"] - 1].endswith(f"# {case}")
    return finding


def test_healthy_fit_is_clean(job):
    report = job.results["fit_without_leak"]
    assert (report["verdict"], report["findings"]) == ("clean", [])
    assert (report["step"], report["steps"]) == ("epoch", 8)


def test_adapters_cause_no_error_or_framework_warning(job):
    assert [note for report in job.results.values() for note in report["notes"] if "failed" in note] == []
    assert "fitprobe" not in job.stderr.replace(str(job.script), "")


def test_report_lists_framework_versions(job):
    versions = job.results["fit_without_leak"]["versions"]
    assert BACKEND in versions
    assert ("tf_keras" if os.environ.get("TF_USE_LEGACY_KERAS") else "keras") in versions


def test_tensors_count_buffer_bytes_and_aliases_add_nothing(job):
    finding = get_only_finding(job, "retain_tensors", "eager-tensors")
    assert finding["retainer"].endswith("outputs[*]")
    assert finding["bytes_per_step"] == pytest.approx(8 * MB, rel=0.05)
    assert any("float32" in line and "on CPU:0" in line for line in finding["evidence"])


def test_stored_weights_are_distinguished_from_other_arrays(job):
    finding = get_only_finding(job, "retain_weights", "stored-weights")
    assert finding["retainer"].endswith("saved[*]")
    assert finding["bytes_per_step"] == pytest.approx(8 * MB, rel=0.05)


def test_stale_model_size_includes_optimizer_slots(job):
    finding = get_only_finding(job, "retain_models", "stale-models")
    assert finding["retainer"].endswith("models[*]")
    optimizer_count, megabytes = re.search(
        r"(\d+) optimizers.* ([\d.]+) MB of variables", finding["evidence"][0]
    ).groups()
    copy_count = 4 if BACKEND == "torch" else 3  # the weights, Adam's two slots, and the gradients that PyTorch retains
    assert float(megabytes) / int(optimizer_count) == pytest.approx(6 * copy_count, rel=0.05)


@require_backend("tensorflow")
def test_retracing_reports_changing_argument(job):
    finding = get_only_finding(job, "trigger_retracing", "retracing")
    assert "compute_spread" in finding["retainer"]
    assert [line for line in finding["evidence"] if line.startswith("argument")] == [
        "argument `noise` is a new Python float at each trace"
    ]


@require_backend("tensorflow")
def test_string_tensors_count_text_bytes_in_model_with_lookup_table(job):
    assert get_only_finding(job, "retain_string_tensors", "eager-tensors")["bytes_per_step"] == pytest.approx(
        8 * MB, rel=0.05
    )


@require_backend("tensorflow")
def test_array_copy_made_by_fit_is_reported(job):
    finding = get_only_finding(job, "copy_inputs", "input-copies")
    assert finding["kind"] == "one-off"
    assert finding["bytes"] == pytest.approx(64 * MB, rel=0.05)


@require_backend("tensorflow")
def test_cache_of_infinite_dataset_is_reported(job):
    assert get_only_finding(job, "cache_infinite_dataset", "data-pipeline")["kind"] == "growth"


@require_backend("jax")
@pytest.mark.parametrize(
    ("case", "function", "change"),
    [
        ("compile_new_shapes", "compute_score", "`batch` has a new shape"),
        ("compile_new_static_values", "sum_rows", "`row_count` is a new Python int"),
    ],
)
def test_recompilation_reports_function_and_changing_argument(job, case, function, change):
    finding = get_only_finding(job, case, "retracing")
    assert function in finding["retainer"]
    assert any(change in line for line in finding["evidence"])


@require_backend("torch")
@pytest.mark.parametrize(("case", "retainer"), [("retain_losses", "losses[*]"), ("sum_losses", "total")])
def test_retained_loss_size_includes_graph_activations(job, case, retainer):
    finding = get_only_finding(job, case, "eager-tensors")
    assert finding["retainer"].endswith(retainer)
    assert finding["bytes_per_step"] == pytest.approx(6 * MB, rel=0.25)  # a snapshot can be taken within a step
    assert "detach()" in finding["remedy"]


@require_backend("torch")
def test_backward_pass_of_custom_loop_counts_as_step(job):
    report = job.results["run_custom_loop"]
    assert (report["step"], report["steps"], report["findings"]) == ("gradient step", 16, [])


@require_backend("torch")
def test_compiled_steps_are_counted_without_compiling_the_hook(job):
    assert job.results["run_compiled_loop"]["steps"] == 5


@require_backend("torch")
def test_first_snapshot_of_retained_loss_includes_activations(job):
    trace = reader.parse_trace((job.directory / "sum_losses.bin").read_bytes())
    assert any(
        retainer.edge.name == "total" and retainer.bytes > MB for retainer in trace.get_records(Snapshot)[0].retainers
    )
