"""The work that fitprobe skips to limit its overhead, and when it must not. No test reads a real clock."""

from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
from support.jobs import run_program
from support.synthetic import build_step_counts
from support.synthetic_traces import diagnose_synthetic_job

from fitprobe.analysis.results import Cause
from fitprobe.collectors.cached_counter import CachedCounter
from fitprobe.recording.sampling_policy import SamplingPolicy
from fitprobe.recording.snapshot_policy import SnapshotPolicy
from fitprobe.recording.tracer_scheduler import TracerRequest, TracerScheduler
from fitprobe.runtime.overhead_budget import Activity, OverheadBudget
from fitprobe.runtime.tuning import TUNING
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile import reader
from fitprobe.tracefile.fields import Location
from fitprobe.tracefile.labels import NativeFrame
from fitprobe.tracefile.schema import Allocation, Model, Sample, Window
from fitprobe.tracefile.steps import Step, build_step_boundary
from fitprobe.tracers.counter_tracer import CounterTracer
from fitprobe.tracers.memray_tracer import MemrayTracer
from fitprobe.units import MB


class FakeClock:
    seconds = 0.0

    def __call__(self):
        return self.seconds


def create_budget():
    clock, cpu_clock = FakeClock(), FakeClock()
    budget = OverheadBudget(clock, cpu_clock)

    def spend_time(activity, seconds):
        with budget.charge_time(activity):
            cpu_clock.seconds += seconds

    return budget, spend_time


def test_budget_limits_total_time_and_starves_no_activity():
    budget, spend_time = create_budget()
    seconds = dict.fromkeys(Activity, 0.0)
    for index in range(10_000):
        budget.clock.seconds = index / 10
        # One activity runs alone at first.
        for activity in Activity if index >= 5000 else [Activity.HOOK_SAMPLES]:
            if budget.has_time(activity):
                spend_time(activity, 0.002)
                seconds[activity] += 0.002
    assert sum(seconds.values()) < 0.01 * budget.clock.seconds
    assert min(seconds.values()) > 0.0009 * budget.clock.seconds


def test_nested_time_is_charged_to_inner_activity_only():
    budget, spend_time = create_budget()
    with budget.charge_time(Activity.HOOK_SAMPLES):
        spend_time(Activity.CHILD_SCAN, 1.0)
    assert (budget.has_time(Activity.HOOK_SAMPLES), budget.has_time(Activity.CHILD_SCAN)) == (True, False)


def test_over_budget_counter_is_read_only_after_resident_memory_changes():
    budget, spend_time = create_budget()
    spend_time(Activity.BLOCK_COUNTER, 1.0)
    counter = CachedCounter(iter(range(9)).__next__, budget, Activity.BLOCK_COUNTER, quick_seconds=0, change_bytes=MB)
    assert [counter.read(size * MB, exact=False) for size in (100, 100, 105, 105)] == [0, 0, 1, 1]


def make_sample(time, used_bytes, epoch, boundary):
    return Sample(
        time, time, boundary, build_step_counts({Step.EPOCH: epoch}), resident=used_bytes, malloc_used=used_bytes
    )


@pytest.mark.parametrize("is_at_epoch_ends", [True, False])
def test_snapshot_policy_detects_growth_at_epoch_ends(is_at_epoch_ends):
    policy, used_bytes = SnapshotPolicy(), 300 * MB
    for quarter in range(17):
        boundary = build_step_boundary(Step.EPOCH, quarter // 4) if quarter % 4 == 0 else None
        used_bytes += 20 * MB if quarter % 4 == (0 if is_at_epoch_ends else 2) else 0
        policy.observe_sample(make_sample(quarter, used_bytes, quarter // 4, boundary))
    assert (policy.growth_stats.typical_bytes, policy.growth_stats.is_at_epoch_ends) == (20 * MB, is_at_epoch_ends)


class FakeTracer:
    tool, lines = "counters", frozenset()

    def is_full(self):
        return False

    def close(self):
        return []


@pytest.fixture
def create_scheduler(monkeypatch):
    monkeypatch.setattr(CounterTracer, "is_possible", lambda: True)

    def create_scheduler(clock, max_step_count, **options):
        scheduler = TracerScheduler(print, clock, **options)
        scheduler.request_tracer("counters", TracerRequest(CounterTracer, FakeTracer, 6 * MB, max_step_count))
        cleanup.callback(scheduler.discard_tracers)
        return scheduler

    with ExitStack() as cleanup:
        yield create_scheduler


@pytest.mark.parametrize("at_epoch_ends", [True, False])
def test_tracer_is_attempted_first_at_expected_timing_then_at_other(at_epoch_ends, create_scheduler):
    scheduler, attempts = create_scheduler(FakeClock(), 1), []
    scheduler.expects_growth_at_epoch_ends = at_epoch_ends
    for before_epoch_end in [not at_epoch_ends, at_epoch_ends, at_epoch_ends, not at_epoch_ends] * 3:
        scheduler.start_requested(0, before_epoch_end=before_epoch_end)
        attempts += [before_epoch_end] * len(scheduler.stop_finished(1, 0))
    assert attempts == [at_epoch_ends, not at_epoch_ends, not at_epoch_ends]


@pytest.mark.parametrize(
    ("step_seconds", "step_bytes", "expected_step"),
    [(0.001, 2 * MB, 3), (0.1, 2 * MB, 3), (0.001, 0, 10), (0.1, 0, 10), (0.6 * TUNING.max_tracer_seconds, 0, 2)],
)
def test_tracer_window_closes_by_bytes_or_steps_with_time_as_cap(
    step_seconds, step_bytes, expected_step, create_scheduler
):
    scheduler, step = create_scheduler(clock := FakeClock(), 10), 0
    scheduler.start_requested(step)
    while scheduler.active_requests:
        step, clock.seconds = step + 1, clock.seconds + step_seconds
        scheduler.stop_finished(step, step_bytes)
    assert step == expected_step


def test_request_that_a_conflict_has_blocked_starts_once_that_tracer_stops(create_scheduler):
    scheduler = create_scheduler(FakeClock(), 1)
    scheduler.request_tracer("later", later := TracerRequest(CounterTracer, FakeTracer, 6 * MB, 1))
    scheduler.start_requested(0)
    assert (later.tracer, scheduler.has_blocked_request) == (None, False)
    scheduler.stop_finished(1, 6 * MB)
    assert scheduler.has_blocked_request
    scheduler.start_requested(1, only_passive=True)
    assert scheduler.active_requests == [later]
    assert len(scheduler.stop_finished(2, 0)) == 1


def test_only_the_start_and_stop_of_a_tracer_are_changes_whose_memory_is_accounted(create_scheduler):
    change_steps = []
    scheduler = create_scheduler(FakeClock(), 100, track_memory=lambda: nullcontext(change_steps.append(step)))
    for step in range(101):
        scheduler.start_requested(step)
        scheduler.stop_finished(step, 0)
    assert change_steps == [0, 100]


def test_counter_window_of_job_without_steps_waits_for_a_line_to_end(monkeypatch):
    monkeypatch.setattr(CounterTracer, "has_results", False)
    request = TracerRequest(CounterTracer, FakeTracer, 6 * MB, growth_bytes=9 * MB)
    request.tracer = object.__new__(CounterTracer)
    assert not request.has_reached_target
    monkeypatch.setattr(CounterTracer, "has_results", True)
    assert request.has_reached_target


@pytest.mark.parametrize(("is_in_step", "expected_lines"), [(True, [1]), (False, [2, 1])])
def test_tracer_stopped_inside_step_drops_temporary_allocations(
    is_in_step, expected_lines, monkeypatch, create_scheduler
):
    allocations = [Allocation(Location("train.py", 2), 70 * MB, 1), Allocation(Location("train.py", 1), 12 * MB, 1)]
    monkeypatch.setattr(FakeTracer, "close", lambda self: allocations)
    scheduler = create_scheduler(FakeClock(), 1)
    scheduler.start_requested(0)
    (result,) = scheduler.stop_finished(1, 0, is_in_step=is_in_step)
    assert [allocation.location.line for allocation in result.allocations] == expected_lines


def test_required_boundaries_are_thinned_by_their_own_number():
    policy = SamplingPolicy(OverheadBudget(lambda: 0.0), Activity.HOOK_SAMPLES)
    numbers = range(1, 1_000_001)
    sampled = [number for number in numbers if policy.should_sample_required(build_step_boundary(Step.MARK, number))]
    assert sampled[:256] == list(range(1, 257)) and len(sampled) < 700 and sampled[-1] > 980_000
    assert policy.should_sample_required(build_step_boundary(Step.EPOCH, 7))


def test_over_budget_calls_are_sampled_only_while_memory_grows():
    budget, spend_time = create_budget()
    policy = SamplingPolicy(budget, Activity.HOOK_SAMPLES)
    policy.record_sample(0.1, 300 * MB)
    assert policy.is_sampling_calls(5.0)
    spend_time(Activity.HOOK_SAMPLES, 0.5)
    assert not policy.is_sampling_calls(5.0)
    policy.record_sample(5.0, 310 * MB)
    assert policy.is_sampling_calls(5.5)


@pytest.mark.parametrize(("memray_bytes", "expected_line"), [(int(1.5 * MB), 12), (15 * MB, 30)])
def test_small_memray_allocation_does_not_override_counter_tracer_line(memray_bytes, expected_line):
    leak, fit = Location("train.py", 12), Location("train.py", 30)
    records = [
        Model(1, "model", MB, fit),
        Window("counters", 4, (Allocation(leak, 20 * MB, 0),), 20 * MB),
        Window("memray", 6, (Allocation(fit, memray_bytes, 9, NativeFrame(op="MapDatasetOp")),), 20 * MB),
    ]
    (finding,) = diagnose_synthetic_job(native=lambda epoch: 20 * MB * epoch, records=records).findings
    assert (finding.cause, finding.location.line) == (Cause.NATIVE, expected_line)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
def test_released_pages_are_excluded_from_transparent_huge_pages(monkeypatch):
    from fitprobe.runtime import page_release

    blocks, empty = [], page_release.np.empty
    monkeypatch.setattr(page_release.np, "empty", lambda *shape: blocks.append(empty(*shape)) or blocks[-1])
    page_release.release_pages(8 * MB)
    monkeypatch.undo()
    midpoints = [block.ctypes.data + len(block) // 2 for block in blocks]
    flags, block_count = [], 0
    for first_field, *other_fields in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not first_field.endswith(":"):
            start, end = (int(address, 16) for address in first_field.split("-"))
            block_count = sum(start <= midpoint < end for midpoint in midpoints)
        elif first_field == "VmFlags:":
            flags += ["nh" in other_fields] * block_count
    assert flags == [True] * len(blocks) != []


@pytest.mark.requires("tensorflow")
def test_float_leak_needs_no_full_heap_snapshot_and_no_native_tracer(tmp_path):
    job = run_program(tmp_path, "float_list_leak.py")
    trace = reader.read_trace(job.trace)
    assert (job.finding["retainer"], job.finding["location"]["line"]) == ("losses[*]", job.expected_lines[0])
    assert job.finding["bytes"] == pytest.approx(30 * 60_000 * 40, rel=0.1)
    assert not any(snapshot.is_full_heap for snapshot in trace.snapshots)
    assert {window.tool for window in trace.get_records(Window)} == {"tracemalloc"}
    assert 0 < job.report["slowed_seconds"] < job.report["seconds"] - job.report["cost_seconds"]


@pytest.mark.skipif(not MemrayTracer.is_possible(), reason="needs memray")
@pytest.mark.parametrize(("negligible_bytes", "expected_mb"), [(0, [8, 1]), (2 * MB, [8]), (20 * MB, [])])
def test_memray_tracer_omits_negligible_allocations(negligible_bytes, expected_mb):
    tracer = MemrayTracer(UserCodeClassifier())
    large = bytes(8 * MB)
    small = bytes(MB)
    allocations = tracer.close(negligible_bytes)
    del large, small
    assert [allocation.bytes // MB for allocation in allocations if allocation.bytes >= MB] == expected_mb


@pytest.mark.parametrize(("overhead_seconds", "is_postponed"), [(0.0, False), (1.0, True)])
def test_over_budget_sample_postpones_next_poll(overhead_seconds, is_postponed):
    budget, spend_time = create_budget()
    policy = SamplingPolicy(budget, Activity.HOOK_SAMPLES)
    spend_time(Activity.HOOK_SAMPLES, overhead_seconds)
    policy.record_sample(0.0, 300 * MB)
    policy.should_sample(10.0, 300 * MB)
    scheduled_time = policy.next_poll_time
    policy.record_sample(10.1, 300 * MB)
    assert (policy.next_poll_time > scheduled_time) == is_postponed
