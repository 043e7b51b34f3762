"""Peaks and failures on a device, from synthetic traces."""

import pytest

from fitprobe.analysis.results import Breakdown, FailureReason, Verdict
from fitprobe.diagnosis import diagnose_trace
from fitprobe.tracefile.fields import Location
from fitprobe.tracefile.peak_records import AllocationFailure, Peak, Stage, Workload
from fitprobe.tracefile.reader import Trace
from fitprobe.tracefile.schema import Device, End, Sample, Start
from fitprobe.tracefile.steps import OUT_OF_MEMORY_BOUNDARY, START_BOUNDARY, STEP_IDS, Step, build_step_boundary
from fitprobe.units import GB, MB

LINE = Location("train.py", 7)
WORKLOAD = Workload(0, LINE, 32, GB, GB, 2 * GB, activation_bytes=4 * GB, parts=(("Conv", GB),), keeps_gradients=True)


def diagnose_device_job(*, step_count=10, leak_bytes=0, requested_bytes=None, reserved_bytes=0, memory_limit=None):
    """Each step needs 5 GB beside 4 GB of state, on a device of 16 GB."""

    def build_sample(index, boundary, step, current_bytes, peak_bytes):
        device = Device("CUDA:0", current_bytes, peak_bytes, 16 * GB, max(reserved_bytes, peak_bytes))
        return Sample(index, index, boundary, {STEP_IDS[Step.GRADIENT]: step}, GB, devices=(device,))

    samples, records = [build_sample(0, START_BOUNDARY, 0, GB, GB)], [WORKLOAD]
    for step in range(1, step_count + 1):
        size_bytes = (4 if step > 1 else 2) * GB + step * leak_bytes
        samples.append(
            build_sample(step, build_step_boundary(Step.GRADIENT, step), step, size_bytes, size_bytes + 5 * GB)
        )
        records.append(Peak(step, "CUDA:0", size_bytes + 5 * GB, LINE, Stage.BACKWARD))
    if requested_bytes:
        peak_bytes = samples[-1].devices[0].peak
        samples.append(build_sample(len(samples), OUT_OF_MEMORY_BOUNDARY, step_count, peak_bytes, peak_bytes))
        records.append(AllocationFailure(samples[-1].index, "CUDA:0", requested_bytes, LINE, Stage.FORWARD))
    records.append(End("OutOfMemoryError", out_of_memory=True) if requested_bytes else End())
    return diagnose_trace(Trace(Start("train.py", 1, 0.0, 80 * GB, "machine", 70 * GB), samples, records), memory_limit)


def test_device_peak_is_divided_and_host_has_no_model():
    host, device = diagnose_device_job().peaks
    assert host.breakdown == Breakdown(baseline=GB)
    assert (device.memory_space, device.location, device.limit_bytes) == ("cuda:0", LINE, 16 * GB)
    assert device.breakdown == Breakdown(weights=GB, gradients=GB, optimizer=2 * GB, activations=5 * GB)


@pytest.mark.parametrize("limit_bytes", [6 * GB, 16 * GB, 80 * GB])
def test_advised_batch_size_fits_and_a_quarter_more_does_not(limit_bytes):
    batch_size = diagnose_device_job(memory_limit=limit_bytes).peaks[1].max_batch_size
    assert 4 * GB + 5 * GB * batch_size / 32 <= limit_bytes < 4 * GB + 5 * GB * 1.25 * batch_size / 32


def test_no_batch_size_fits_under_the_state():
    assert diagnose_device_job(memory_limit=3 * GB).peaks[1].max_batch_size == 0


@pytest.mark.parametrize(
    ("options", "expected_verdict", "expected_reason"),
    [
        ({"leak_bytes": 600 * MB, "requested_bytes": GB}, Verdict.LEAK, FailureReason.LEAK),
        ({"leak_bytes": 5 * MB, "requested_bytes": 20 * GB}, Verdict.OUT_OF_MEMORY, FailureReason.STEP),
        ({"step_count": 0, "requested_bytes": 20 * GB}, Verdict.OUT_OF_MEMORY, FailureReason.STEP),
        ({"requested_bytes": GB, "reserved_bytes": 15 * GB}, Verdict.OUT_OF_MEMORY, FailureReason.FRAGMENTATION),
    ],
)
def test_reason_of_failure(options, expected_verdict, expected_reason):
    report = diagnose_device_job(**options)
    assert (report.verdict, report.out_of_memory.reason) == (expected_verdict, expected_reason)


def test_batch_size_that_has_failed_is_not_advised():
    assert diagnose_device_job(requested_bytes=20 * GB).peaks[1].max_batch_size is None


def test_failure_under_the_known_limit_lowers_it():
    assert diagnose_device_job(requested_bytes=GB).peaks[1].limit_bytes == 10 * GB
