"""Free pages that grow along with a leak count toward its cost once, and never as a leak of their own."""

import pytest
from support.synthetic import build_step_counts
from support.synthetic_traces import Container, diagnose_synthetic_job

from fitprobe.analysis.results import Cause, Verdict
from fitprobe.diagnosis import diagnose_trace
from fitprobe.tracefile.peak_records import Workload
from fitprobe.tracefile.reader import Trace
from fitprobe.tracefile.schema import End, Sample, Start
from fitprobe.tracefile.steps import END_BOUNDARY, START_BOUNDARY, Step, build_step_boundary
from fitprobe.units import MB


def test_native_leak_includes_free_pages_that_grow_with_it():
    report = diagnose_synthetic_job(native=lambda epoch: 10 * MB * epoch, freed=lambda epoch: 6 * MB * epoch)
    (finding,) = report.findings
    assert finding.cause is Cause.NATIVE
    assert (finding.bytes, finding.free_page_bytes) == pytest.approx((320 * MB, 120 * MB), rel=0.06)
    assert sum(entry.bytes for entry in report.ledger) == report.growth_bytes
    assert report.unexplained_bytes < 10 * MB


def test_small_native_leak_is_the_cause_of_more_free_pages():
    (finding,) = diagnose_synthetic_job(
        native=lambda epoch: 2 * MB * epoch, freed=lambda epoch: 10 * MB * epoch
    ).findings
    assert (finding.cause, finding.bytes) == (Cause.NATIVE, pytest.approx(240 * MB, rel=0.06))


def test_native_leak_excludes_free_pages_that_have_stopped_growing():
    report = diagnose_synthetic_job(native=lambda epoch: 10 * MB * epoch, freed=lambda epoch: 30 * MB * min(epoch, 4))
    assert [(finding.bytes, finding.free_page_bytes) for finding in report.findings] == [
        (pytest.approx(200 * MB, rel=0.06), 0)
    ]


@pytest.mark.parametrize("is_native", [False, True])
def test_forecast_counts_growing_free_pages_once(is_native):
    containers = [] if is_native else [Container("saved", 10 * MB)]
    report = diagnose_synthetic_job(
        *containers, native=lambda epoch: 10 * MB * epoch * is_native, freed=lambda epoch: 6 * MB * epoch
    )
    assert report.forecast.at_step == pytest.approx(7000 / 16, rel=0.06)


def test_free_pages_below_their_initial_level_are_no_unattributed_leak():
    report = diagnose_synthetic_job(freed=lambda epoch: 2 * MB * epoch if epoch else 150 * MB)
    assert not report.findings


def test_fluctuating_free_pages_below_their_initial_level_leave_job_clean():
    sizes = [150, 0, 10, 2, 19, 0, 25]
    assert diagnose_synthetic_job(epochs=6, freed=lambda epoch: sizes[epoch] * MB).verdict is Verdict.CLEAN


@pytest.mark.parametrize(
    "megabytes",
    [
        [0, 4, 20, 20, 36, 36, 68, 68, 68, 68, 68, 68, 100, 68, 84, 100, 100],
        [0, 63, 33, 63, 153, 183, 183, 123, 183, 213, 213, 213, 213, 213, 243, 243, 243],
        [0, 4, 34, 64, 154, 154, 185, 214, 214],
    ],
    ids=["jax", "torch", "never released"],
)
def test_free_pages_that_move_by_whole_temporaries_are_no_leak(megabytes):
    report = diagnose_synthetic_job(epochs=len(megabytes) - 1, freed=lambda epoch: megabytes[epoch] * MB)
    assert not report.findings


def test_free_pages_that_rise_evenly_for_a_few_steps_are_not_clean():
    assert diagnose_synthetic_job(epochs=5, freed=lambda epoch: 30 * MB * epoch).verdict is Verdict.INCONCLUSIVE


def test_free_pages_that_gain_a_temporary_in_most_steps_are_a_leak():
    (finding,) = diagnose_synthetic_job(epochs=40, freed=lambda epoch: 4 * MB * (epoch - epoch // 4)).findings
    assert (finding.cause, finding.bytes) == (Cause.ALLOCATOR, pytest.approx(120 * MB, rel=0.06))


def test_few_steps_show_growing_free_pages_when_blocks_accumulate_between_them():
    (finding,) = diagnose_synthetic_job(Container("kept", MB), epochs=5, freed=lambda epoch: 30 * MB * epoch).findings
    assert (finding.cause, finding.bytes) == (Cause.ALLOCATOR, pytest.approx(150 * MB, rel=0.06))


def test_pages_that_a_jitted_call_is_still_unmapping_are_not_its_level():
    def build_sample(index, call_count, resident_mb, malloc_mb, *, is_boundary=False):
        boundary = build_step_boundary(Step.JIT_CALL, call_count) if is_boundary else None
        steps = build_step_counts({Step.JIT_CALL: call_count})
        return Sample(index, index / 10, boundary, steps, resident_mb * MB, malloc_used=malloc_mb * MB)

    samples = [build_sample(0, 0, 100, 40), build_sample(1, 0, 100, 40), build_sample(2, 0, 490, 440)]
    for call_count in (1, 2):
        samples.append(build_sample(len(samples), call_count, 470, 40, is_boundary=True))
        samples.append(build_sample(len(samples), call_count, 200, 440))
        samples.append(build_sample(len(samples), call_count, 490 + 5 * call_count, 440))
    records = [Workload(1, batch_size=8, step_bytes=400 * MB), End()]
    (peak,) = diagnose_trace(Trace(Start("train.py", 1, 0.0, 8000 * MB, "cgroup", 7000 * MB), samples, records)).peaks
    assert (peak.breakdown.activations, peak.breakdown.unexplained) == (400 * MB, 0)


def test_pages_that_another_thread_is_unmapping_at_the_last_epoch_leave_job_clean():
    samples = [Sample(0, 0.0, START_BOUNDARY, {}, 300 * MB, malloc_used=150 * MB)]
    for epoch, malloc_mb in enumerate((300, 300, 300, 150), 1):
        boundary, steps = build_step_boundary(Step.EPOCH, epoch), build_step_counts({Step.EPOCH: epoch})
        samples.append(Sample(epoch, epoch, boundary, steps, 450 * MB, malloc_used=malloc_mb * MB))
    samples.append(Sample(5, 4.1, END_BOUNDARY, steps, 300 * MB, malloc_used=150 * MB))
    report = diagnose_trace(Trace(Start("train.py", 1, 0.0, 8000 * MB, "cgroup", 7000 * MB), samples, [End()]))
    assert report.verdict is Verdict.CLEAN


def test_temporaries_whose_pages_are_not_yet_written_leave_job_clean():
    samples, steps = [Sample(0, 0.0, START_BOUNDARY, {}, 300 * MB, malloc_used=150 * MB)], {}
    for step, written_mb in enumerate((200, 200, 200, 150, 160, 170, 180, 190), 1):
        index, boundary = len(samples), build_step_boundary(Step.GRADIENT, step)
        samples.append(Sample(index, index, None, steps, (300 + written_mb) * MB, malloc_used=350 * MB))
        steps = build_step_counts({Step.GRADIENT: step})
        samples.append(Sample(index + 1, index + 1, boundary, steps, 300 * MB, malloc_used=150 * MB))
    report = diagnose_trace(Trace(Start("train.py", 1, 0.0, 8000 * MB, "cgroup", 7000 * MB), samples, [End()]))
    assert report.verdict is Verdict.CLEAN


@pytest.mark.parametrize(("mapped_mb", "is_leak"), [(0, False), (10, True)])
def test_released_free_pages_that_become_resident_again_are_no_mapped_leak(mapped_mb, is_leak):
    """malloc starts with 200 MB of free pages, few of them resident, and its counter of them lags."""
    samples = [Sample(0, 0.0, START_BOUNDARY, {}, 440 * MB, malloc_used=290 * MB, malloc_free=214 * MB)]
    for epoch, free_mb in enumerate((116, 115, 131, 147, 163, 163, 163, 163, 161, 180), 1):
        boundary, steps = build_step_boundary(Step.EPOCH, epoch), build_step_counts({Step.EPOCH: epoch})
        resident_bytes = (480 + (8 + mapped_mb) * epoch) * MB
        samples.append(
            Sample(epoch, epoch, boundary, steps, resident_bytes, malloc_used=400 * MB, malloc_free=free_mb * MB)
        )
    report = diagnose_trace(Trace(Start("train.py", 1, 0.0, 8000 * MB, "cgroup", 7000 * MB), samples, [End()]))
    assert (report.verdict is Verdict.LEAK) == is_leak


@pytest.mark.parametrize(("leak_mb", "expected_verdict"), [(0, Verdict.CLEAN), (1, Verdict.LEAK)])
def test_queued_batches_are_no_leak_if_each_epoch_frees_them(leak_mb, expected_verdict):
    """The queue is longer at each batch that gets a sample. A leak begins in the last two epochs."""
    samples = [Sample(0, 0.0, START_BOUNDARY, {}, 300 * MB, malloc_used=200 * MB)]

    def add_sample(boundary, batch, epoch, queued_mb):
        steps = build_step_counts({Step.BATCH: batch, Step.EPOCH: epoch})
        size_bytes = (200 + queued_mb + leak_mb * max(0, batch - 200)) * MB
        samples.append(
            Sample(len(samples), len(samples), boundary, steps, size_bytes + 100 * MB, malloc_used=size_bytes)
        )

    for epoch in range(1, 11):
        for batch in range(25 * epoch - 20, 25 * epoch + 1, 5):
            add_sample(None, batch, epoch - 1, (1 - leak_mb) * 8 * epoch)
        add_sample(build_step_boundary(Step.EPOCH, epoch), 25 * epoch, epoch, 0)
    report = diagnose_trace(Trace(Start("train.py", 1, 0.0, 8000 * MB, "cgroup", 7000 * MB), samples, [End()]))
    assert report.verdict is expected_verdict


def test_temporary_that_is_written_while_the_steps_run_ahead_is_no_leak():
    samples = [Sample(0, 0.0, START_BOUNDARY, {}, 300 * MB, malloc_used=100 * MB)]
    for step in range(1, 13):
        boundary, steps = build_step_boundary(Step.JIT_CALL, step), build_step_counts({Step.JIT_CALL: step})
        samples.append(Sample(step, step, boundary, steps, (300 + 10 * step) * MB, malloc_used=230 * MB))
    report = diagnose_trace(Trace(Start("train.py", 1, 0.0, 8000 * MB, "cgroup", 7000 * MB), samples, [End()]))
    assert report.verdict is Verdict.CLEAN


def test_free_pages_that_the_process_has_not_gained_are_no_leak():
    report = diagnose_synthetic_job(native=lambda epoch: -4 * MB * epoch, freed=lambda epoch: 5 * MB * epoch)
    assert report.verdict is not Verdict.LEAK


@pytest.mark.parametrize("levels", [(420, 420, 420), (420, 500, 420)], ids=["steady", "high once"])
def test_batch_size_follows_the_touched_part_of_a_saved_tensor(levels):
    samples = [Sample(0, 0.0, START_BOUNDARY, {}, 400 * MB, malloc_used=100 * MB)]
    for step, level in enumerate(levels, 1):
        boundary, steps = build_step_boundary(Step.GRADIENT, step), build_step_counts({Step.GRADIENT: step})
        samples.append(Sample(step, step, boundary, steps, level * MB, peak=620 * MB, malloc_used=120 * MB))
    sizes = {"weight_bytes": MB, "gradient_bytes": MB, "activation_bytes": 400 * MB}
    records = [Workload(0, batch_size=100, keeps_gradients=True, **sizes), End()]
    trace = Trace(Start("train.py", 1, 0.0, 8000 * MB, "cgroup", 7000 * MB), samples, records)
    fitting_size = (2420 - 420) / 2  # each sample touches 2 MB of its 4 MB
    assert fitting_size / 1.25 < diagnose_trace(trace, 2420 * MB).peaks[0].max_batch_size <= fitting_size


def test_temporaries_that_outlast_the_hook_of_the_last_compiled_step_are_activations():
    samples = [Sample(0, 0.0, START_BOUNDARY, {}, 100 * MB, malloc_used=50 * MB)]
    for step, (resident_mb, malloc_mb) in enumerate([(100, 50), (500, 450)], 1):
        boundary, steps = build_step_boundary(Step.JIT_CALL, step), build_step_counts({Step.JIT_CALL: step})
        samples.append(Sample(step, step, boundary, steps, resident_mb * MB, malloc_used=malloc_mb * MB))
    samples.append(Sample(3, 3.0, END_BOUNDARY, steps, 480 * MB, peak=510 * MB, malloc_used=50 * MB))
    records = [Workload(0, batch_size=100, step_bytes=400 * MB), End()]
    (peak,) = diagnose_trace(Trace(Start("train.py", 1, 0.0, 8000 * MB, "cgroup", 7000 * MB), samples, records)).peaks
    assert (peak.breakdown.activations, peak.breakdown.unexplained) == (410 * MB, 0)
