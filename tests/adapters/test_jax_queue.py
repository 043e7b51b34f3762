"""The temporaries of JAX's queued steps and of its compilations are no growth."""

import pytest
from support.jobs import run_program

pytestmark = pytest.mark.requires("jax")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_program(tmp_path_factory.mktemp("queue"), "queued_steps.py")


def test_snapshots_wait_for_the_queued_steps(job):
    assert job.results["ready_states"]
    assert all(job.results["ready_states"])
    assert job.report["verdict"] != "clean"


def test_compilation_counts_as_a_running_call(job):
    assert (job.results["states_in_compilation"], job.results["is_running_afterwards"]) == ([True], False)
