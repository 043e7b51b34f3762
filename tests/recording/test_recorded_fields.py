"""What a real recording stores about itself, its steps and its resident memory."""

import pytest
from support.jobs import PROGRAMS, needs_linux, run_program

from fitprobe.runtime.path_redaction import redact_path
from fitprobe.tracefile.reader import iterate_records, read_trace
from fitprobe.tracefile.schema import MemoryCounter, Sample
from fitprobe.tracefile.steps import StepDefinition
from fitprobe.units import MB

pytestmark = needs_linux


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_program(tmp_path_factory.mktemp("job"), "mapped_file.py")


def test_rss_includes_mapped_files_and_resident_does_not(job):
    trace = read_trace(job.trace)
    [sample] = [sample for sample in trace.samples if trace.format_boundary(sample.index) == "read 1"]
    assert sample.rss == pytest.approx(job.results["rss_bytes"], abs=5 * MB)
    assert sample.resident < sample.rss - 95 * MB


def test_each_mark_name_has_a_definition_and_a_count(job):
    trace = read_trace(job.trace)
    counts = {
        definition.name: trace.samples[-1].steps[definition.id] for definition in trace.get_records(StepDefinition)
    }
    assert counts == {"": 4, "load": 3, "read": 1}


def test_samples_are_written_with_consecutive_indexes(job):
    indexes = [record.index for record in iterate_records(job.trace.read_bytes()) if isinstance(record, Sample)]
    assert indexes == list(range(len(indexes))) and len(indexes) >= 6


def test_start_has_project_root_and_a_new_run_id(job, tmp_path):
    assert job.report["project_root"] + "/mapped_file.py" == redact_path(str(PROGRAMS / "mapped_file.py"))
    assert job.report["run_id"] not in ("", run_program(tmp_path, "mapped_file.py").report["run_id"])


def test_coverage_has_no_adapter_without_a_framework(job):
    coverage = read_trace(job.trace).coverage
    assert coverage.adapters == () and MemoryCounter.PROCESS_STATUS in coverage.counters
