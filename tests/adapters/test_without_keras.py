"""A short training loop on PyTorch and on JAX, without Keras."""

import pytest
from support.jobs import run_program

from fitprobe.units import MB

pytestmark = pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=pytest.mark.requires(name)) for name in ("torch", "jax")]
)

EXPECTED_RETAINERS = {"torch": "validation_losses[*]", "jax": "history[*]"}


def run_training(framework, mode, directory):
    job = run_program(directory, f"{framework}_training.py", mode)
    assert framework in job.report["versions"]
    assert [note for note in job.report["notes"] if "failed" in note] == []
    return job


def test_leak_is_found_with_retainer_and_line(framework, tmp_path):
    job = run_training(framework, "leak", tmp_path)
    finding, *others = job.report["findings"]
    assert {other["cause"] for other in others} <= {"allocator"}  # retained tensors can fragment the malloc heap
    assert (finding["cause"], finding["retainer"]) == ("eager-tensors", EXPECTED_RETAINERS[framework])
    assert finding["bytes_per_step"] == pytest.approx(8 * MB, rel=0.2)
    assert finding["location"]["line"] in job.expected_lines


def test_healthy_job_is_clean(framework, tmp_path):
    report = run_training(framework, "healthy", tmp_path).report
    assert (report["verdict"], report["findings"]) == ("clean", [])
