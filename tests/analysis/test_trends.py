"""Growth is distinguished from warm-up, from noise and from a buffer that has filled."""

import itertools

import numpy as np
import pytest
from support.synthetic import build_step_counts
from support.synthetic_traces import Container, diagnose_synthetic_job

from fitprobe.analysis.results import Cause, FindingKind, Verdict
from fitprobe.diagnosis import diagnose_trace
from fitprobe.tracefile.reader import Trace
from fitprobe.tracefile.schema import End, Sample, Start
from fitprobe.tracefile.steps import START_BOUNDARY, Step, build_step_boundary
from fitprobe.units import KB, MB


def get_single_leak(report):
    assert report.verdict is Verdict.LEAK
    [finding] = report.findings
    assert (finding.kind, finding.retainer, finding.step) == (FindingKind.GROWTH, "kept[*]", "epoch")
    return finding


def make_approximate(size_bytes):
    return pytest.approx(size_bytes, rel=0.1)


@pytest.mark.parametrize("snapshots", [None, [2, 3, 5, 9, 20], [2, 3, 4]], ids=["all", "few", "only early"])
def test_steady_leak_size_and_rate_are_independent_of_snapshot_schedule(snapshots):
    finding = get_single_leak(diagnose_synthetic_job(Container("kept", 10 * MB), snapshots=snapshots, noise=MB))
    assert (finding.bytes, finding.bytes_per_step) == (make_approximate(200 * MB), make_approximate(10 * MB))


@pytest.mark.parametrize("snapshots", [None, [82, 83, 85, 90, 100]], ids=["all", "few"])
def test_late_leak_rate_is_measured_from_its_start(snapshots):
    late = Container("kept", 10 * MB, lambda epoch: max(0, epoch - 80))
    finding = get_single_leak(diagnose_synthetic_job(late, epochs=100, snapshots=snapshots))
    assert (finding.bytes, finding.bytes_per_step) == (make_approximate(200 * MB), make_approximate(10 * MB))


@pytest.mark.parametrize("epochs", [50, 54, 59])
@pytest.mark.parametrize("snapshots", [None, [20, 30, 40, 50]], ids=["all", "at the increases"])
def test_periodic_leak_is_found_for_any_run_length(epochs, snapshots):
    periodic_container = Container("kept", 30 * MB, lambda epoch: epoch // 10)
    finding = get_single_leak(diagnose_synthetic_job(periodic_container, epochs=epochs, snapshots=snapshots))
    assert (finding.bytes, finding.bytes_per_step) == (make_approximate(150 * MB), make_approximate(3 * MB))


@pytest.mark.parametrize("noise", [0, 2 * MB])
def test_slow_leak_is_found_over_500_epochs(noise):
    report = diagnose_synthetic_job(
        Container("kept", 100 * KB), epochs=500, snapshots=[60, 90, 130, 200, 300, 500], noise=noise
    )
    finding = get_single_leak(report)
    assert (finding.bytes, finding.bytes_per_step) == (make_approximate(50 * MB), make_approximate(100 * KB))


def test_freed_garbage_does_not_mask_growth_before_first_snapshot():
    def get_garbage_bytes(epoch):
        return 200 * MB if epoch == 0 else 0

    report = diagnose_synthetic_job(
        Container("kept", 5 * MB), epochs=10, snapshots=[8, 9, 10], native=get_garbage_bytes
    )
    assert get_single_leak(report).bytes == pytest.approx(50 * MB, rel=0.15)


def test_growth_below_finding_threshold_produces_note():
    report = diagnose_synthetic_job(Container("kept", 200 * KB))
    assert (report.verdict, report.findings, report.steady_bytes) == (Verdict.CLEAN, (), make_approximate(4 * MB))
    assert "kept[*] gains 200 kB per epoch" in report.notes[0]


def test_bytes_retained_before_trace_are_excluded():
    assert get_single_leak(
        diagnose_synthetic_job(Container("kept", 10 * MB, lambda epoch: 100 + epoch))
    ).bytes == make_approximate(200 * MB)


@pytest.mark.parametrize("full_at", [3, 10, 15])
def test_filled_buffer_is_clean(full_at):
    report = diagnose_synthetic_job(Container("replay", 10 * MB, lambda epoch: min(epoch, full_at)), noise=MB)
    assert (report.verdict, report.findings, report.forecast) == (Verdict.CLEAN, (), None)
    assert "and then stopped" in report.notes[0]


def test_samples_detect_plateau_after_last_snapshot():
    report = diagnose_synthetic_job(Container("replay", 10 * MB, lambda epoch: min(epoch, 8)), snapshots=[2, 3, 5, 7])
    assert report.verdict is Verdict.CLEAN


@pytest.mark.parametrize(("capacity", "verdict"), [(22, Verdict.CLEAN), (100_000, Verdict.LEAK)])
def test_growing_deque_is_clean_only_near_capacity(capacity, verdict):
    assert diagnose_synthetic_job(Container("replay", 10 * MB, fields={"capacity": capacity})).verdict is verdict


def test_single_increase_is_clean():
    assert diagnose_synthetic_job(Container("table", 200 * MB, lambda epoch: int(epoch >= 18))).verdict is Verdict.CLEAN


@pytest.mark.parametrize("seed", range(10))
def test_warm_up_and_noise_are_clean(seed):
    assert diagnose_synthetic_job(noise=20 * MB, seed=seed).verdict is Verdict.CLEAN


@pytest.mark.parametrize("epochs", [20, 21, 22, 23, 24])
def test_periodically_cleared_list_is_clean(epochs):
    assert (
        diagnose_synthetic_job(Container("window", 10 * MB, lambda epoch: epoch % 5), epochs=epochs).verdict
        is Verdict.CLEAN
    )


@pytest.mark.parametrize("containers", [(), (Container("kept", 100 * MB),)], ids=["flat", "growing"])
@pytest.mark.parametrize("epochs", [0, 1])
def test_short_run_is_inconclusive_with_no_checked_causes(containers, epochs):
    report = diagnose_synthetic_job(*containers, epochs=epochs)
    assert (report.verdict, report.checked) == (Verdict.INCONCLUSIVE, ())


def test_growth_without_snapshots_is_unattributed_leak():
    report = diagnose_synthetic_job(Container("kept", 10 * MB), snapshots=[])
    assert report.verdict is Verdict.LEAK
    assert [(finding.cause, finding.bytes) for finding in report.findings] == [
        (Cause.UNATTRIBUTED, make_approximate(200 * MB))
    ]


@pytest.mark.parametrize("end", [None, End(killed_by="SIGKILL")])
def test_killed_job_reports_leak_and_is_incomplete(end):
    report = diagnose_synthetic_job(Container("kept", 10 * MB), end=end)
    assert get_single_leak(report) and not report.complete and "did not finish" in report.ending


def test_periodic_sample_is_not_used_as_step_end():
    indexes = itertools.count()

    def build_sample(time, boundary, step_count, freed, in_use=0):
        steps = build_step_counts({Step.TRAIN_ON_BATCH: step_count})
        return Sample(
            next(indexes),
            time,
            boundary,
            steps,
            500 * MB + freed + in_use,
            malloc_used=300 * MB + in_use,
            malloc_free=freed,
        )

    samples = [build_sample(0.0, START_BOUNDARY, 0, 0)]
    for week in range(1, 11):  # each iteration reuses the pages that the previous one freed, and frees more
        samples.append(build_sample(week - 0.5, None, 40 * (week - 1), 0, 20 * MB * week))
        samples.append(
            build_sample(week, build_step_boundary(Step.TRAIN_ON_BATCH, 40 * week - 9), 40 * week - 9, 20 * MB * week)
        )
    report = diagnose_trace(Trace(Start("train.py", 1, 0.0, 8000 * MB, "cgroup", 7000 * MB), samples, [End()]))
    assert [(finding.cause, finding.kind) for finding in report.findings] == [(Cause.ALLOCATOR, FindingKind.GROWTH)]


@pytest.mark.parametrize(
    ("is_reused", "step_bytes", "causes"),
    [(True, 0, []), (False, 0, [Cause.ALLOCATOR]), (True, 2 * MB, [Cause.UNATTRIBUTED])],
    ids=["larger models", "idle pages", "larger models and a leak"],
)
def test_memory_that_each_trial_trains_in_is_no_leak(is_reused, step_bytes, causes):
    samples = [Sample(0, 0.0, START_BOUNDARY, {}, 500 * MB, malloc_used=300 * MB)]
    for trial, index in itertools.product(range(1, 11), range(9)):
        is_trial_end, model_bytes = index == 8, 20 * MB * trial
        counts = {Step.TRIAL: trial - (not is_trial_end), Step.GRADIENT: 8 * (trial - 1) + min(index + 1, 8)}
        step = Step.TRIAL if is_trial_end else Step.GRADIENT
        used_bytes = model_bytes if is_reused and not is_trial_end else 0
        leaked_bytes = step_bytes * counts[Step.GRADIENT]
        samples.append(
            Sample(
                len(samples),
                len(samples) / 10,
                build_step_boundary(step, counts[step]),
                build_step_counts(counts),
                500 * MB + model_bytes + leaked_bytes,
                malloc_used=300 * MB + used_bytes + leaked_bytes,
                malloc_free=model_bytes - used_bytes,
            )
        )
    report = diagnose_trace(Trace(Start("train.py", 1, 0.0, 8000 * MB, "cgroup", 7000 * MB), samples, [End()]))
    assert [finding.cause for finding in report.findings] == causes
    assert report.verdict is (Verdict.LEAK if causes else Verdict.CLEAN)


def test_growth_with_later_python_owner_is_not_native():
    late_container = Container("kept", 10 * MB, lambda epoch: epoch if epoch > 8 else 0)
    report = diagnose_synthetic_job(late_container, native=lambda epoch: 10 * MB * epoch if epoch <= 8 else 0)
    assert [finding.cause for finding in report.findings] == [Cause.PYTHON_OBJECTS]


@pytest.mark.parametrize("epochs", [29, 30, 31])
def test_list_cleared_every_round_is_clean_for_any_run_length(epochs):
    updates = Container("updates", 10 * MB, lambda epoch: 3 * (epoch % 3))
    assert not diagnose_synthetic_job(updates, epochs=epochs, snapshots=[1, 2, 3, 6]).findings


@pytest.mark.parametrize("epochs", range(240, 266, 2))
def test_container_that_is_emptied_regularly_is_no_leak_at_any_phase_of_its_last_period(epochs):
    containers = [
        Container(name, size_bytes, lambda epoch: epoch % 25)
        for name, size_bytes in (("targets", MB // 2), ("predictions", MB // 4))
    ]
    report = diagnose_synthetic_job(*containers, epochs=epochs, snapshots=[1, 9, 10, 13, 16, 37, 87, 117, 120, 123])
    assert not report.findings


def test_container_that_is_empty_in_some_snapshots_is_no_leak():
    cache = Container("cache", 10 * MB, lambda epoch: min(epoch, 16))
    table = Container("table", 200 * MB, lambda epoch: int(epoch >= 66))
    scratch = Container("scratch", 10 * MB, lambda epoch: epoch % 10)
    report = diagnose_synthetic_job(cache, table, scratch, epochs=72, snapshots=[2, 3, 4, 6, 10, 16, 25, 50, 60, 67])
    assert not report.findings


@pytest.mark.parametrize("last_snapshots", [(85, 99), (85, 100), (80, 100), (77, 100), (85, 92), (75, 84)])
@pytest.mark.parametrize("period", [10, 20])
@pytest.mark.parametrize("offset", [0, 1])
def test_leak_beside_a_larger_sawtooth_is_found_wherever_the_snapshots_fall(last_snapshots, period, offset):
    report = diagnose_synthetic_job(
        Container("scratch", 120 * MB // period, lambda epoch: (epoch + offset) % period),
        Container("leaked", MB),
        epochs=100,
        snapshots=[2, 3, 4, 6, 10, 16, 25, 38, 39, 49, 59, 69, *last_snapshots],
    )
    assert [finding.retainer for finding in report.findings if finding.kind is FindingKind.GROWTH] == ["leaked[*]"]


def test_leak_of_a_loader_that_runs_ahead_during_a_snapshot_is_found():
    """The loader adds 12 entries between the sample of step 80 and its snapshot, and so ends before the steps do."""

    def count_entries(epoch):
        return epoch if epoch < 80 else round(np.interp(epoch, [80, 112, 120], [92, 118, 120]))

    report = diagnose_synthetic_job(
        Container("kept", 1500 * KB, count_entries),
        epochs=120,
        snapshots=(5, 20, 50, 80, 120),
        native=lambda epoch: -18 * MB * (epoch == 80),
    )
    assert get_single_leak(report).bytes == make_approximate(180 * MB)
