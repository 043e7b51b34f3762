"""Which steps get a snapshot, for simulated memory curves."""

import random

import pytest
from msgspec.structs import replace
from support.synthetic import build_step_counts

from fitprobe.recording.growth_trigger import GrowthTrigger
from fitprobe.recording.snapshot_policy import SnapshotPolicy
from fitprobe.tracefile.schema import Device, Sample
from fitprobe.tracefile.steps import Step, build_step_boundary
from fitprobe.units import MB

BASE_BYTES = 300 * MB


def make_sample(step, seconds, size_bytes, space):
    sample = Sample(
        step,
        seconds,
        build_step_boundary(Step.MARK, step),
        build_step_counts({Step.MARK: step}),
        resident=BASE_BYTES + size_bytes * (space != "device"),
        malloc_used=BASE_BYTES + size_bytes * (space in ("malloc", "no hooks")),
        devices=(Device("GPU:0", size_bytes * (space == "device"), 0),),
        overhead_seconds=seconds / 2,
    )
    return replace(sample, boundary=None, steps={}) if space == "no hooks" else sample


def list_snapshot_steps(get_size_mb, step_count, space="malloc", step_seconds=1.0):
    policy, snapshot_steps = SnapshotPolicy(), []
    for step in range(step_count + 1):
        sample = make_sample(step, step * step_seconds, round(get_size_mb(step) * MB), space)
        policy.observe_sample(sample)
        if policy.is_due(sample):
            policy.record_snapshot(sample)
            snapshot_steps.append(step)
    return snapshot_steps


BACKGROUNDS = {
    "flat": lambda step: 0,
    "earlier cache": lambda step: 25 * min(step, 20),
    "cache until onset": lambda step: 2.5 * min(step, 200),
    "earlier slow cache": lambda step: 0.8 * min(step, 80),
    "earlier peak": lambda step: 400 * (100 <= step < 110),
    "jump": lambda step: 400 * (step >= 100),
}


@pytest.mark.parametrize("space", ["malloc", "mmap", "device"])
@pytest.mark.parametrize("background", BACKGROUNDS)
def test_leak_of_16_mb_gets_three_snapshots(background, space):
    steps = list_snapshot_steps(lambda step: BACKGROUNDS[background](step) + max(0, step - 200) / 4, 264, space)
    assert sum(step > 200 for step in steps) >= 3


@pytest.mark.parametrize("has_scope_expanded", [False, True])
def test_first_full_snapshot_gets_a_last_one_to_be_compared_with(has_scope_expanded):
    policy, sample = SnapshotPolicy(), make_sample(1, 1.0, 0, "malloc")
    policy.observe_sample(sample)
    policy.record_snapshot(sample, has_scope_expanded=has_scope_expanded)
    assert not policy.is_due(sample)
    assert policy.is_due(sample, is_last=True) == has_scope_expanded


def test_leak_beside_sawtooth_gets_three_snapshots():
    steps = list_snapshot_steps(lambda step: 12 * (step % 10) + max(0, step - 200) / 4, 270)
    assert sum(step > 200 for step in steps) >= 3


@pytest.mark.parametrize("background", ["flat", "earlier cache", "earlier peak"])
def test_snapshots_do_not_depend_on_speed(background):
    first, *others = (
        list_snapshot_steps(lambda step: BACKGROUNDS[background](step) + step, 500, step_seconds=seconds)
        for seconds in (1e-4, 1.0, 1e4)
    )
    assert first
    assert others == [first, first]


@pytest.mark.parametrize("space", ["malloc", "mmap", "no hooks"])
@pytest.mark.parametrize("period", [1, 7])
def test_snapshot_count_is_logarithmic_and_last_snapshot_is_recent(period, space):
    short, long = (list_snapshot_steps(lambda step: step // period * period, count, space) for count in (200, 20_000))
    assert 3 <= len(short) <= 11
    assert len(long) - len(short) <= 13
    assert long[-1] >= 0.65 * 20_000


def test_bursts_of_growth_get_logarithmic_snapshot_count():
    assert len(list_snapshot_steps(lambda step: 4 * (step // 50 * 5 + min(step % 50, 5)), 20_000)) <= 30


@pytest.mark.parametrize(
    ("get_size_mb", "max_count"),
    [
        (lambda step: random.Random(step).uniform(0, 5), 0),
        (lambda step: 50 * (step > 10), 0),
        (lambda step: 12 * (step % 10), 8),
    ],
    ids=["noise", "jump", "sawtooth"],
)
def test_bounded_memory_gets_few_snapshots(get_size_mb, max_count):
    assert len(list_snapshot_steps(get_size_mb, 10_000)) <= max_count


def test_one_burst_within_steady_growth_starts_no_new_series():
    trigger, snapshot_count = GrowthTrigger(6 * MB), 0
    for step in range(6000):
        trigger.observe_value(step, 16 * MB * (step // 600) + 10 * MB * (step > 2400))
        if step % 600 == 0 and trigger.is_due():
            trigger.record_snapshot()
            snapshot_count += 1
    assert snapshot_count <= 5
