"""A report calls a cause checked only if the recording could have shown it."""

import pytest
from support.synthetic_traces import Container, diagnose_synthetic_job

from fitprobe.tracefile.notes import Note, NoteCode
from fitprobe.tracefile.schema import Coverage, MemoryCounter, Versions
from fitprobe.units import MB

VERSIONS = Versions({"tensorflow": "2.22.1", "keras": "3.16.0"})
FULL_COVERAGE = Coverage(("tensorflow", "keras"), (MemoryCounter.MALLOC,))


def list_checked_causes(*records):
    return set(diagnose_synthetic_job(records=[VERSIONS, *records]).checked)


def test_framework_whose_adapter_failed_to_attach_is_not_checked():
    without_keras = list_checked_causes(Coverage(("tensorflow",), FULL_COVERAGE.counters))
    assert list_checked_causes(FULL_COVERAGE) - without_keras == {"stale models", "stored weights"}


def test_allocator_is_not_checked_without_malloc_counters():
    without_malloc = list_checked_causes(Coverage(FULL_COVERAGE.adapters, ()))
    assert list_checked_causes(FULL_COVERAGE) - without_malloc == {"allocator"}


@pytest.mark.parametrize("code", [NoteCode.SNAPSHOT_SKIPPED, NoteCode.ADAPTER_DISABLED, NoteCode.INTERNAL_ERROR])
def test_heap_causes_are_not_checked_after_a_snapshot_is_lost(code):
    assert list_checked_causes(FULL_COVERAGE, Note(code)) == {"worker processes"}


def test_heap_causes_are_not_checked_beside_a_leak_while_another_retainer_may_be_growing():
    recent = Container("recent", 20 * MB, lambda epoch: max(0, epoch - 18) * 2)
    report = diagnose_synthetic_job(Container("kept", 30 * MB), recent, records=[VERSIONS, FULL_COVERAGE])
    assert [finding.retainer for finding in report.findings] == ["kept[*]"]
    assert report.checked == ("worker processes",)
