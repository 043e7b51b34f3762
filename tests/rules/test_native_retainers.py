"""Objects that only native code holds, and native memory that grows beside the Python heap."""

import pytest
from support.jobs import needs_linux, run_program
from support.synthetic_traces import Container, diagnose_synthetic_job

from fitprobe.analysis.results import Cause
from fitprobe.tracefile.fields import LibraryFile, Location
from fitprobe.tracefile.schema import Allocation, MemoryKind, RootKind, Window
from fitprobe.units import MB

ALLOCATING_LINE, STORING_LINE = Location("train.py", 7, "", "image = render()"), Location("train.py", 9, "", "show()")
LIBRARY = LibraryFile("plotter", "1.0")
COUNTER_WINDOW = Window("counters", 5, (Allocation(ALLOCATING_LINE, 10 * MB, 0, library=LIBRARY),), 10 * MB)


def test_tensors_that_native_code_holds_get_the_line_of_the_counters():
    container = Container("hooks", 10 * MB, kind=MemoryKind.TENSOR, origin=RootKind.NATIVE)
    (finding,) = diagnose_synthetic_job(container, records=[COUNTER_WINDOW]).findings
    assert (finding.cause, finding.location) == (Cause.EAGER_TENSORS, ALLOCATING_LINE)
    assert "hooks" not in finding.remedy


def test_native_memory_is_linked_to_the_growing_container_of_its_library():
    container = Container("figures", 2 * MB, fields={"defined_in": LIBRARY, "stored_at": STORING_LINE})
    report = diagnose_synthetic_job(container, native=lambda epoch: 10 * MB * epoch, records=[COUNTER_WINDOW])
    native, objects = report.findings
    assert (native.cause, native.retainer, native.remedy) == (Cause.NATIVE, "figures[*]", objects.remedy)
    assert (native.location, native.allocated_at) == (STORING_LINE, ALLOCATING_LINE)


def test_native_step_change_beside_a_leak_in_the_heap_is_no_second_leak():
    def get_native_bytes(epoch):
        return 10 * MB * min(epoch, 5)

    report = diagnose_synthetic_job(
        Container("kept", 2 * MB), epochs=40, snapshots=(1, 2, 3, 4, 5), native=get_native_bytes
    )
    assert [finding.cause for finding in report.findings] == [Cause.PYTHON_OBJECTS]


def test_native_growth_that_is_too_small_beside_a_leak_is_not_ruled_out():
    report = diagnose_synthetic_job(Container("kept", 10 * MB), native=lambda epoch: 2 * MB * epoch)
    assert [finding.cause for finding in report.findings] == [Cause.PYTHON_OBJECTS]
    assert "native" not in report.checked
    assert "native" in diagnose_synthetic_job(Container("kept", 10 * MB)).checked


@needs_linux
@pytest.mark.parametrize("content", ["arrays", "strings"])
def test_native_leak_beside_a_leak_in_the_heap_has_its_own_size(tmp_path, content):
    """The strings are larger than the typical block, and the snapshot of the full heap imports scipy."""
    findings = run_program(tmp_path, "heap_and_native_leaks.py", content).report["findings"]
    sizes = {finding["cause"]: finding["bytes"] for finding in findings}
    assert sizes == pytest.approx({"native": 60 * MB, "python-objects": 60 * MB}, rel=0.2)


def test_leak_in_a_library_is_not_called_native_without_a_scan_of_the_heap():
    report = diagnose_synthetic_job(native=lambda epoch: 5 * MB * epoch, is_full_heap=False)
    assert [finding.cause for finding in report.findings] == [Cause.UNATTRIBUTED]
