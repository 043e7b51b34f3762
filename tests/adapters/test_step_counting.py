"""Step counts are exact, although most batches are neither sampled nor polled."""

import pytest
from support.jobs import needs_monitoring, run_program

from fitprobe.analysis.boundary_lookup import select_range
from fitprobe.tracefile import reader
from fitprobe.tracefile.steps import Step


@pytest.mark.requires("tensorflow")
def test_batches_and_later_function_calls_are_counted_excluding_validation(tmp_path):
    job = run_program(tmp_path, "step_counting.py", "run_batches_and_function_calls")
    trace = reader.read_trace(job.trace)
    counts = {trace.step_definitions[step_id].display_name: count for step_id, count in trace.samples[-1].steps.items()}
    assert (counts["batch"], counts["tf.function call"]) == (3 * 1500 + 150 + 700, 7)
    assert (counts["training batch"], counts["prediction batch"]) == (3 * 1500 + 700, 150)
    assert counts["validation batch"] == 3 * 50


@pytest.mark.requires("tensorflow")
def test_every_epoch_of_many_short_fits_can_be_selected(tmp_path):
    job = run_program(tmp_path, "step_counting.py", "run_short_fits")
    trace = reader.read_trace(job.trace)
    for epoch in range(1, 13):
        assert trace.samples[select_range(trace, f"epoch {epoch}", None).first].get_step_count(Step.EPOCH) == epoch


@pytest.mark.requires("tensorflow")
def test_short_steps_are_all_counted_while_few_are_sampled(tmp_path):
    job = run_program(tmp_path, "step_counting.py", "run_short_steps")
    samples = reader.read_trace(job.trace).samples
    counts = {step: count for step in Step if (count := samples[-1].get_step_count(step))}
    assert counts == {Step.TRAIN_ON_BATCH: 2000, Step.MODEL_CALL: 2000, Step.FUNCTION_CALL: 2000}
    assert len(samples) < 1000


@needs_monitoring
@pytest.mark.requires("jax")
def test_jit_calls_of_several_lines_are_all_counted_and_sampled_at_powers_of_two(tmp_path):
    job = run_program(tmp_path, "jit_calls.py")
    samples, call_count = reader.read_trace(job.trace).samples, job.results["call_count"]
    # The first call of each line precedes the compilation that shows the line.
    assert samples[-1].get_step_count(Step.JIT_CALL) == call_count - 2
    sampled_counts = {sample.get_step_count(Step.JIT_CALL) for sample in samples if sample.boundary}
    assert {2**exponent for exponent in range((call_count - 2).bit_length())} <= sampled_counts
    assert len(samples) < 1000
