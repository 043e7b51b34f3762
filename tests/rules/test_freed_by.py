"""Compares the `freed_by` field of a finding with the bytes that each remedy actually frees."""

import pytest
from support.jobs import run_program

pytestmark = pytest.mark.requires("tensorflow")

EXPECTED_CAUSES = {
    "leak_array": "python-objects",
    "leak_tensor": "eager-tensors",
    "leak_cycle": "garbage-cycles",
    "leak_graph": "retracing",
    "leak_model_attribute": "python-objects",
    "leak_model": "stale-models",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    # Without the oneDNN pool, the malloc counters reflect every freed byte.
    return run_program(tmp_path_factory.mktemp("remedies"), "freed_by.py", env={"TF_ENABLE_ONEDNN_OPTS": "0"}).results


@pytest.mark.parametrize("leak", EXPECTED_CAUSES)
def test_first_effective_remedy_is_first_in_freed_by(results, leak):
    cause, freed_by, freed_fractions = (results[leak][key] for key in ("cause", "freed_by", "freed_fractions"))
    assert cause == EXPECTED_CAUSES[leak]
    effective_remedy = next((remedy for remedy, fraction in freed_fractions.items() if fraction > 0.7), None)
    assert effective_remedy == next((remedy for remedy in freed_fractions if freed_by[remedy]), None)
    assert effective_remedy or max(freed_fractions.values()) < 0.3


def test_process_per_round_removes_leak_when_freed_by_lists_it(results):
    assert results["leak_array"]["freed_by"]["process_per_round"]
    assert results["process_per_round_verdict"] == "clean"
