"""`estimate_peak_memory` and `find_max_batch_size` against real steps."""

import pytest
from support.jobs import needs_linux, run_program

import fitprobe

pytestmark = needs_linux
FRAMEWORKS = [pytest.param(name, marks=pytest.mark.requires(name)) for name in ("torch", "jax", "keras")]


@pytest.fixture(scope="module", params=FRAMEWORKS)
def results(request, tmp_path_factory):
    return run_program(tmp_path_factory.mktemp("estimate"), "peak_estimates.py", request.param).results


def test_estimate_is_near_measured_peak(results):
    estimate = results["estimate"]
    assert estimate["bytes"] == sum(estimate["breakdown"].values()) == pytest.approx(results["measured"], rel=0.25)
    assert estimate["breakdown"]["activations"] > 200e6


def test_largest_batch_size_for_estimated_peak_is_a_little_under_its_batch_size(results):
    assert 250 <= results["max_batch_size"] <= 440


def test_weights_gradients_and_random_state_are_unchanged(results):
    assert results["is_unchanged"]


def test_bad_argument_is_named(results):
    names = [message.split()[0].rstrip(":") for message in results["errors"]]
    assert names == ["input_shape", "batch_size", "memory_limit", "memory_limit"]


def test_object_that_is_no_model_is_refused():
    with pytest.raises(TypeError, match="model must be a Keras model"):
        fitprobe.estimate_peak_memory([], 8)
