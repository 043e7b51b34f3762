"""Each byte is attributed to one cause, and the forecast follows from the rates."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.synthetic_traces import SECONDS_PER_EPOCH, WARM_UP_BYTES, Container, diagnose_synthetic_job

from fitprobe.analysis.results import Cause, FindingKind, Verdict
from fitprobe.tracefile.schema import InputCopy, MemoryKind, Model, RootKind
from fitprobe.units import GB, MB


def get_bytes_by_cause(report):
    return {finding.cause: finding.bytes for finding in report.findings}


def make_linear_curve(size_bytes):
    return lambda epoch: size_bytes * epoch


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (MemoryKind.OBJECT, Cause.PYTHON_OBJECTS),
        (MemoryKind.ARRAY, Cause.PYTHON_OBJECTS),
        (MemoryKind.TENSOR, Cause.EAGER_TENSORS),
        (MemoryKind.WEIGHT_COPY, Cause.STORED_WEIGHTS),
        (MemoryKind.INPUT, Cause.INPUT_COPIES),
    ],
)
def test_memory_kind_determines_cause(kind, cause):
    assert get_bytes_by_cause(diagnose_synthetic_job(Container("kept", 10 * MB, kind=kind))) == {cause: 200 * MB}


@pytest.mark.parametrize(
    ("curve", "cause"), [("native", Cause.NATIVE), ("freed", Cause.ALLOCATOR), ("children", Cause.WORKER_PROCESSES)]
)
def test_growth_outside_heap_is_attributed_by_counter(curve, cause):
    report = diagnose_synthetic_job(**{curve: make_linear_curve(10 * MB)}, snapshots=range(2, 21))
    assert get_bytes_by_cause(report) == {cause: pytest.approx(200 * MB, rel=0.1)}


@pytest.mark.parametrize(("freed", "expected_cause"), [(15 * MB, Cause.EAGER_TENSORS), (50 * MB, Cause.ALLOCATOR)])
def test_allocator_finding_ranks_first_only_when_much_larger_than_leak(freed, expected_cause):
    report = diagnose_synthetic_job(Container("kept", 10 * MB, kind=MemoryKind.TENSOR), freed=make_linear_curve(freed))
    assert get_bytes_by_cause(report).keys() == {Cause.EAGER_TENSORS, Cause.ALLOCATOR}
    assert report.findings[0].cause is expected_cause


def test_allocator_reserve_fluctuating_at_plateau_is_clean():
    megabytes = [0, 30, 75, 90, 100, 104, 95, 108, 112, 98, 90, 105, 112, 124, 130]
    assert diagnose_synthetic_job(freed=lambda epoch: megabytes[epoch] * MB, epochs=14).verdict is Verdict.CLEAN


def test_evidence_counts_weight_copies():
    report = diagnose_synthetic_job(
        Container("kept", 10 * MB, kind=MemoryKind.WEIGHT_COPY), records=[Model(0, "encoder", 10 * MB)]
    )
    assert "20 copies of the weights of `encoder`" in report.findings[0].evidence[0]


def test_only_garbage_cycles_are_freed_by_gc_collect():
    garbage = Container("<garbage> Scene", 10 * MB, origin=RootKind.GARBAGE)
    freed = {
        finding.cause: finding.freed_by.gc_collect
        for finding in diagnose_synthetic_job(garbage, Container("kept", 5 * MB)).findings
    }
    assert freed == {Cause.GARBAGE_CYCLES: True, Cause.PYTHON_OBJECTS: False}


def test_input_copy_is_one_off_finding_only_when_large():
    def diagnose_with_copy(size_bytes):
        copy = InputCopy(1, "x", "float32", size_bytes, "fit")
        return diagnose_synthetic_job(native=lambda epoch: size_bytes if epoch else 0, records=[copy])

    large = diagnose_with_copy(800 * MB)
    assert (large.verdict, [finding.kind for finding in large.findings]) == (Verdict.CLEAN, [FindingKind.ONE_OFF])
    assert diagnose_with_copy(MB).findings == ()


def test_findings_are_sorted_by_size():
    report = diagnose_synthetic_job(Container("losses", 2 * MB, kind=MemoryKind.TENSOR), Container("images", 10 * MB))
    assert [(finding.retainer, finding.bytes) for finding in report.findings] == [
        ("images[*]", 200 * MB),
        ("losses[*]", 40 * MB),
    ]
    assert report.bytes_per_step == 12 * MB


def test_ledger_separates_leak_full_buffer_and_warm_up():
    report = diagnose_synthetic_job(
        Container("kept", 10 * MB), Container("replay", 10 * MB, lambda epoch: min(max(epoch - 1, 0), 5))
    )
    assert {entry.label: entry.bytes for entry in report.ledger} == {
        "finding 1: python-objects": 200 * MB,
        "buffers that filled and stopped": 50 * MB,
        "warm-up": WARM_UP_BYTES,
        "unexplained": 0,
    }


rates = st.sampled_from([0, 3 * MB, 10 * MB, 40 * MB])


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(rates, rates, rates, rates, rates, st.sampled_from([range(2, 21), [2, 3, 5, 9, 20]]))
def test_simultaneous_leaks_are_each_counted_once(arrays, tensors, native, freed, children, snapshots):
    containers = Container("arrays", arrays), Container("tensors", tensors, kind=MemoryKind.TENSOR)
    curves = {
        "native": make_linear_curve(native),
        "freed": make_linear_curve(freed),
        "children": make_linear_curve(children),
    }
    report = diagnose_synthetic_job(*containers, snapshots=snapshots, **curves)
    injected_rates = {
        Cause.PYTHON_OBJECTS: arrays,
        Cause.EAGER_TENSORS: tensors,
        Cause.NATIVE: native,
        Cause.ALLOCATOR: freed,
        Cause.WORKER_PROCESSES: children,
    }
    leaked_bytes = 20 * sum(injected_rates.values())
    assert report.growth_bytes == WARM_UP_BYTES + leaked_bytes
    # The unexplained entry is the remainder, so the ledger always sums to the growth. Bytes that are counted twice
    # give a negative entry, and bytes that are missed give a large remainder.
    # Native growth that is small relative to a leak in the heap gets no finding, and only that may stay unexplained.
    unreported_bytes = 0 if Cause.NATIVE in get_bytes_by_cause(report) else 20 * native
    assert report.unexplained_bytes <= unreported_bytes + 0.05 * leaked_bytes
    assert all(entry.bytes >= 0 for entry in report.ledger)
    for finding in report.findings:
        pinned_bytes = 20 * freed if finding.cause is Cause.NATIVE and finding.free_page_bytes else 0
        assert finding.bytes == pytest.approx(20 * injected_rates[finding.cause] + pinned_bytes, rel=0.1)


def test_forecast_gives_step_and_time_when_headroom_is_exhausted():
    forecast = diagnose_synthetic_job(Container("kept", 10 * MB), headroom=WARM_UP_BYTES + 1400 * MB).forecast
    assert (forecast.at_step, forecast.in_seconds) == (140, pytest.approx(120 * SECONDS_PER_EPOCH))
    assert (forecast.limit_bytes, forecast.limit_source) == (8 * GB, "cgroup")
    assert forecast.text == "out of memory near epoch 140, in about 2 h"


def test_forecast_sums_rates_of_all_leaks():
    leaks = Container("kept", 10 * MB), Container("more", 10 * MB)
    assert diagnose_synthetic_job(*leaks, headroom=WARM_UP_BYTES + 1400 * MB).forecast.at_step == 70


def test_forecast_is_zero_seconds_when_headroom_is_exceeded():
    assert diagnose_synthetic_job(Container("kept", 10 * MB), headroom=MB).forecast.in_seconds == 0


def test_forecast_is_omitted_beyond_one_year():
    assert diagnose_synthetic_job(Container("kept", MB), headroom=1000 * GB).forecast is None


@pytest.mark.parametrize("limit_source", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_resource_limit_forecast_excludes_workers_and_is_an_upper_bound(limit_source):
    options = {
        "children": make_linear_curve(30 * MB),
        "headroom": WARM_UP_BYTES + 1400 * MB,
        "limit_source": limit_source,
    }
    report = diagnose_synthetic_job(Container("kept", 10 * MB), **options)
    assert Cause.WORKER_PROCESSES in get_bytes_by_cause(report)
    assert (report.forecast.at_step, report.forecast.limit_source) == (140, limit_source)
    assert "or sooner" in report.forecast.text
    assert diagnose_synthetic_job(**options).forecast is None
