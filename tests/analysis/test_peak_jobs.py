"""Peaks and out-of-memory errors of real jobs."""

import json
import os
import subprocess
import sys

import pytest
from support.jobs import ERROR_WARNING, PROGRAMS, QUIET, needs_linux, needs_monitoring

from fitprobe.units import MB

pytestmark = needs_linux
PROGRAM = PROGRAMS / "peak_jobs.py"


def run_fitprobe(directory, *arguments):
    command = [sys.executable, "-m", "fitprobe", *map(str, arguments)]
    return subprocess.run(command, cwd=directory, env=os.environ | QUIET, capture_output=True, text=True, timeout=240)


def diagnose_job(directory, *arguments, memory_limit=None):
    job = run_fitprobe(directory, "run", PROGRAM, *arguments)
    assert ERROR_WARNING not in job.stderr
    memory_limit = f"{job.stdout.split()[1]}B" if job.stdout.startswith("LIMIT") else memory_limit
    options = ["--memory-limit", memory_limit] if memory_limit else []
    report = json.loads(run_fitprobe(directory, "report", "trace.bin", "--format", "json", *options).stdout)
    peak = report["peaks"][0]
    assert sum(peak["breakdown"].values()) == peak["bytes"] == report["peak_bytes"]
    assert peak["breakdown"]["unexplained"] <= 0.1 * peak["bytes"]
    return report, peak


def get_comment(location):
    return PROGRAM.read_text().splitlines()[location["line"] - 1].partition("  # ")[2]


def get_largest_category(peak):
    return max(peak["breakdown"].keys() - {"baseline"}, key=peak["breakdown"].get)


def test_temporaries_of_one_line_are_found(tmp_path):
    _, peak = diagnose_job(tmp_path, "normalize_in_float64")
    assert (get_largest_category(peak), get_comment(peak["location"])) == ("temporaries", "temporaries")
    assert peak["bytes"] > 600 * MB  # of 700; a snapshot may run during the peak, and is allowed 80


@pytest.mark.parametrize(
    ("framework", "batch_size", "sample_bytes"),
    [
        pytest.param(framework, *sizes, marks=pytest.mark.requires(framework))
        # TensorFlow holds three or four tensors of 0.52 MB per sample, by the order in which its operations run.
        for framework, *sizes in [("torch", 160, 2.1 * MB), ("jax", 128, 3.2 * MB), ("keras", 128, 1.8 * MB)]
    ],
)
def test_activations_dominate_and_batch_size_is_extrapolated(tmp_path, framework, batch_size, sample_bytes):
    _, peak = diagnose_job(tmp_path, f"train_{framework}_mlp", batch_size, memory_limit="8 gb")
    assert (get_largest_category(peak), get_comment(peak["location"])) == ("activations", f"{framework} step")
    if framework != "torch" or sys.version_info >= (3, 12):
        assert (peak["batch_size"], peak["limit_bytes"]) == (batch_size, 8000 * MB)
        assert peak["max_batch_size"] == pytest.approx(0.9 * 7600 * MB / sample_bytes, rel=0.3)
        assert peak["remedies"][0]["saved_bytes"] >= peak["breakdown"]["activations"] // 2


@needs_monitoring
@pytest.mark.requires("torch")
def test_optimizer_dominates_and_no_batch_size_helps(tmp_path):
    _, peak = diagnose_job(tmp_path, "train_torch_embedding", 4)
    assert (get_largest_category(peak), get_comment(peak["location"])) == ("optimizer", "update")
    assert [peak["breakdown"][name] for name in ("weights", "gradients")] == pytest.approx([51.2 * MB] * 2, rel=0.01)
    text = run_fitprobe(tmp_path, "report", "trace.bin", "--memory-limit", f"{peak['bytes'] - 60 * MB}B").stdout
    assert "no batch size fits" in text and "Adafactor" in text


@pytest.mark.requires("tensorflow")
def test_update_of_a_keras_embedding_is_not_activations(tmp_path):
    _, peak = diagnose_job(tmp_path, "train_keras_embedding", 4, memory_limit="8GB")
    assert (get_largest_category(peak), peak["stage"], peak["max_batch_size"]) == ("optimizer", "update", None)
    assert peak["breakdown"]["activations"] == 0


@needs_monitoring
def test_caught_error_is_reported(tmp_path):
    report, _ = diagnose_job(tmp_path, "catch_memory_error")
    failure = report["out_of_memory"]
    assert (report["verdict"], get_comment(failure["location"])) == ("out-of-memory", "caught")
    assert (failure["memory_space"], failure["requested_bytes"], failure["is_caught"]) == ("host", 2**50, True)
    assert report["largest_holders"][0]["label"].endswith("local kept")


def test_chained_error_is_reported(tmp_path):
    report, _ = diagnose_job(tmp_path, "raise_chained_error")
    failure = report["out_of_memory"]
    assert (report["verdict"], get_comment(failure["location"])) == ("out-of-memory", "chained")
    assert (failure["reason"], failure["is_caught"]) == ("allocation", False)


@needs_monitoring
@pytest.mark.requires("torch")
def test_error_in_first_forward_pass_gets_batch_size(tmp_path):
    report, peak = diagnose_job(tmp_path, "exceed_limit_in_torch", 2000, memory_limit="2GB")
    failure = report["out_of_memory"]
    assert (report["verdict"], failure["reason"], report["findings"]) == ("out-of-memory", "step", [])
    assert failure["requested_bytes"] == 2000 * 64 * 1024 * 4
    assert report["step"] != "gradient step"  # sizing the failed step runs a backward pass, which is not the job's
    assert [note for note in report["notes"] if "lock" in note] == []
    assert peak["max_batch_size"] == pytest.approx(0.9 * 1600 * MB / (2.1 * MB), rel=0.2)


@needs_monitoring
@pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=pytest.mark.requires(name)) for name in ("torch", "keras")]
)
def test_kill_in_first_step_is_diagnosed(tmp_path, framework):
    report, peak = diagnose_job(tmp_path, f"get_killed_in_{framework}", 1000)
    failure = report["out_of_memory"]
    assert (report["verdict"], failure["reason"], failure["is_inferred"]) == ("out-of-memory", "step", True)
    assert (get_largest_category(peak), get_comment(peak["location"])) == ("activations", f"{framework} step")
    assert peak["batch_size"] == 1000


@pytest.mark.parametrize("limit", ["1MB", "16", "much"])
def test_bad_memory_limit_is_named(tmp_path, limit):
    result = run_fitprobe(tmp_path, "report", PROGRAMS.parent / "traces/corpus/healthy.bin", "--memory-limit", limit)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "--memory-limit" in result.stderr
