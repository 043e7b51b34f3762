"""The verdict follows from the samples, in whichever phase and memory space the growth is."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.synthetic_traces import Container, diagnose_synthetic_job

from fitprobe.analysis.comparison import compare_reports
from fitprobe.analysis.growth_limit import LimitStatus, check_growth_limit, parse_limit
from fitprobe.analysis.results import Cause, Verdict
from fitprobe.analysis.step_rates import count_steps
from fitprobe.diagnosis import diagnose_trace
from fitprobe.tracefile.reader import Trace
from fitprobe.tracefile.schema import Coverage, Device, End, MemoryCounter, Sample, Start
from fitprobe.tracefile.steps import START_BOUNDARY, STEP_IDS, Boundary, BoundaryKind, Step, StepTable
from fitprobe.units import GB, MB

SPACES = ("malloc", "mapped", "worker", "device")
NORMAL_END = End()


def build_trace(steps, *, space="malloc", static_bytes=0, step_seconds=1.0, idle_count=0, end=NORMAL_END):
    """`steps` has a mark name and the growth so far for each step. There is no snapshot."""
    step_table, counts, samples = StepTable(), Counter(), []
    for index, (name, size_bytes) in enumerate([("start", 0), *steps, *[("", steps[-1][1])] * idle_count]):
        boundary = None if index else START_BOUNDARY
        if 0 < index <= len(steps):
            step_id = step_table.define_mark(name)
            counts.update([STEP_IDS[Step.MARK], step_id])
            boundary = Boundary(BoundaryKind.STEP, step_id, counts[step_id])
        sizes = dict.fromkeys(SPACES, 0) | {space: size_bytes}
        used_bytes = 100 * MB + static_bytes + sizes["malloc"]
        samples.append(
            Sample(
                index,
                index * step_seconds,
                boundary,
                dict(counts),
                50 * MB + used_bytes + sizes["mapped"],
                malloc_used=used_bytes,
                children=sizes["worker"],
                child_count=32 * (space == "worker"),
                devices=(Device("GPU:0", sizes["device"], sizes["device"], 16 * GB),) * (space == "device"),
            )
        )
    records = [Coverage((), (MemoryCounter.MALLOC,)), *step_table.definitions.values(), *filter(None, [end])]
    return Trace(Start("train.py", 1, 0.0, 80 * GB, "machine", 70 * GB), samples, records)


def list_steps(step_count, step_bytes, name="train"):
    return [(name, number * step_bytes) for number in range(1, step_count + 1)]


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    step_count=st.integers(20, 80),
    step_bytes=st.sampled_from([0, 2 * MB, 30 * MB]),
    space=st.sampled_from(SPACES),
    static_bytes=st.sampled_from([0, 20 * GB]),
    cache_bytes=st.sampled_from([0, 500 * MB]),
    scratch_bytes=st.sampled_from([0, 40 * MB]),
    evaluation_count=st.sampled_from([0, 3, 200]),
    idle_count=st.sampled_from([0, 100]),
    step_seconds=st.sampled_from([0.001, 1, 600]),
)
def test_only_leak_decides_verdict(step_count, step_bytes, cache_bytes, scratch_bytes, evaluation_count, **options):
    steps = [
        (name, size_bytes + cache_bytes * min(index, 5) // 5 + scratch_bytes * (index % 3))
        for index, (name, size_bytes) in enumerate(list_steps(step_count, step_bytes))
    ]
    report = diagnose_trace(build_trace(steps + [("evaluate", steps[-1][1])] * evaluation_count, **options))
    # A sawtooth that stops at a peak may be the start of growth.
    healthy_verdicts = [Verdict.CLEAN, Verdict.INCONCLUSIVE] if scratch_bytes else [Verdict.CLEAN]
    assert report.verdict in ([Verdict.LEAK] if step_bytes else healthy_verdicts)


def test_step_change_before_leak_is_not_counted_as_growth():
    sizes = [120 * MB * (step >= 4) + 16 * MB * max(0, (step - 20) // 4) for step in range(53)]
    [finding] = diagnose_trace(build_trace([("train", size) for size in sizes])).findings
    assert finding.bytes == pytest.approx(128 * MB, rel=0.25)


def test_release_hides_no_leak_in_marks_that_alternate():
    steps = [
        (name, 300 * MB + 2 * MB * step - 200 * MB * (step > 25))
        for step in range(50)
        for name in ["train", *["evaluate"] * 5 * (step % 10 == 9)]
    ]
    assert diagnose_trace(build_trace(steps + [("evaluate", steps[-1][1])] * 30)).verdict is Verdict.LEAK


def test_evenly_growing_retainer_leaks_although_sawtooth_and_release_hide_it_in_totals():
    scratch = Container("scratch", 4 * MB, lambda epoch: epoch % 20)
    released = Container("raw", 24 * MB, lambda epoch: int(epoch < 94))
    report = diagnose_synthetic_job(
        scratch, released, Container("kept", 800_000), epochs=101, snapshots=range(3, 85, 9)
    )
    assert [finding.retainer for finding in report.findings] == ["kept[*]"]


@pytest.mark.parametrize(("idle_cpu_seconds", "expected_verdict"), [(0, Verdict.LEAK), (1, Verdict.CLEAN)])
def test_time_counts_as_steps_only_while_job_works(idle_cpu_seconds, expected_verdict):
    samples = [
        Sample(
            second,
            second,
            None,
            {},
            size,
            malloc_used=size,
            cpu_seconds=1 + min(second, 20) + idle_cpu_seconds * max(0, second - 20),
        )
        for second in range(80)
        for size in [100 * MB + 10 * MB * min(second, 20)]
    ]
    report = diagnose_trace(Trace(Start("serve.py", 1, 0.0, 80 * GB, "machine", 70 * GB), samples, [End()]))
    assert report.verdict is expected_verdict


def test_growth_belongs_to_mark_name_whose_steps_have_it():
    steps = [
        (name, (20 * epoch + (number if name == "train" else 20)) * 3 * MB)
        for epoch in range(4)
        for name in ("train", "evaluation")
        for number in range(1, 21)
    ]
    report = diagnose_trace(build_trace(steps))
    assert (report.step, report.steps, report.bytes_per_step) == ("train", 80, pytest.approx(3 * MB, rel=0.05))


@pytest.mark.parametrize("space", ["malloc", "mapped", "device"])
def test_growth_without_known_cause_is_unattributed_leak(space):
    report = diagnose_trace(build_trace(list_steps(40, 5 * MB), space=space))
    [finding] = report.findings
    assert (finding.cause, finding.bytes) == (Cause.UNATTRIBUTED, pytest.approx(200 * MB, rel=0.05))
    assert finding.device_bytes == finding.bytes * (space == "device")
    assert report.checked == ()


def test_device_leak_is_forecast_against_device_limit():
    forecast = diagnose_trace(build_trace(list_steps(40, 100 * MB), space="device")).forecast
    assert (forecast.limit_bytes, forecast.limit_source, forecast.at_step) == (16 * GB, "GPU:0", 160)


def test_clean_states_its_upper_bound():
    report = diagnose_trace(build_trace(list_steps(20, MB // 2)))
    assert (report.verdict, report.upper_bound_bytes) == (Verdict.CLEAN, pytest.approx(10 * MB, rel=0.1))
    assert "at most 9.5 MB" in report.summary


def test_growth_in_last_two_steps_is_inconclusive():
    steps = [*list_steps(98, 0), ("train", 160 * MB), ("train", 320 * MB)]
    assert diagnose_trace(build_trace(steps)).verdict is Verdict.INCONCLUSIVE


def test_job_that_raised_is_not_clean():
    assert diagnose_trace(build_trace(list_steps(20, 0), end=End("ValueError"))).verdict is Verdict.INCONCLUSIVE


@pytest.mark.parametrize(
    ("trace", "limit", "expected_status"),
    [
        (build_trace(list_steps(6, 2 * MB)), "1MB/step", LimitStatus.OVER),
        (build_trace(list_steps(6, 2 * MB), space="worker"), "10MB", LimitStatus.OVER),
        (build_trace(list_steps(3, 4 * MB)), "1MB/step", LimitStatus.UNDECIDED),
        (build_trace(list_steps(20, 0), end=None), "1MB/step", LimitStatus.UNDECIDED),
        (build_trace(list_steps(20, 0)), "1MB/step", LimitStatus.WITHIN),
    ],
)
def test_limit_counts_growth_under_minimum_size_and_needs_whole_trace(trace, limit, expected_status):
    assert check_growth_limit(parse_limit(limit), diagnose_trace(trace), trace).status is expected_status


@pytest.mark.parametrize(
    ("after_steps", "is_conclusive"),
    [(list_steps(6, 2 * MB), False), (list_steps(6, 0), False), (list_steps(20, 0), True)],
)
def test_comparison_is_conclusive_only_if_second_run_could_show_leak(after_steps, is_conclusive):
    before, after = diagnose_trace(build_trace(list_steps(20, 2 * MB))), build_trace(after_steps)
    report = diagnose_trace(after)
    assert compare_reports(before, report, count_steps(after, report)).conclusive is is_conclusive


@pytest.mark.parametrize(("step_bytes", "expected_verdict"), [(0, Verdict.CLEAN), (5 * MB, Verdict.LEAK)])
def test_imports_of_job_without_steps_are_not_growth(step_bytes, expected_verdict):
    sizes = [min(second, 40) * 10 * MB + max(0, second - 40) * step_bytes for second in range(50)]
    samples = [
        replace(build_trace([("", 0)]).samples[0], time=second, resident=size, malloc_used=size, warming=second <= 40)
        for second, size in enumerate(size + 100 * MB for size in sizes)
    ]
    report = diagnose_trace(Trace(Start("train.py", 1, 0.0, 80 * GB, "machine", 70 * GB), samples, [End()]))
    assert (report.verdict, report.steady_bytes) == (expected_verdict, pytest.approx(9 * step_bytes, rel=0.15))


def test_temporaries_after_a_filled_cache_do_not_end_a_generation_of_workers():
    steps = [("train", 100 * MB * min(index, 5) + 40 * MB * (index % 3)) for index in range(20)]
    assert not diagnose_trace(build_trace(steps, space="worker")).findings
