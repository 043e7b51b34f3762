"""A recording survives write errors and the deletion of its file, and a trace survives SIGKILL."""

import signal

import pytest
from support.jobs import ERROR_WARNING, needs_linux, run_program
from support.synthetic import list_boundaries

from fitprobe.diagnosis import diagnose_trace
from fitprobe.recording.sampling_policy import is_sampled_number
from fitprobe.tracefile.reader import read_trace
from fitprobe.tracefile.steps import START_BOUNDARY

pytestmark = needs_linux

KILLED_JOB_COUNT = 50


def run_with_write_error(directory, scenario):
    job = run_program(directory, "write_errors.py", scenario)
    assert job.results["stderr"].count(ERROR_WARNING) == 1
    assert job.results["changes"] == []
    return job


@pytest.mark.parametrize("scenario", ["fill_disk", "use_read_only_directory"])
def test_unwritable_trace_warns_once_and_is_diagnosed(tmp_path, scenario):
    job = run_with_write_error(tmp_path, scenario)
    assert (job.results["verdict"], job.stderr) == ("leak", "")


def test_memray_on_full_disk_prints_no_second_warning(tmp_path):
    assert run_with_write_error(tmp_path, "fill_disk_with_native_leak").stderr == ""


@pytest.mark.parametrize("scenario", ["delete_trace", "delete_directory"])
def test_deleted_trace_warns_once_and_is_rewritten_from_its_start(tmp_path, scenario):
    job = run_with_write_error(tmp_path, scenario)
    assert (job.results["verdict"], job.stderr) == ("leak", "")
    trace = read_trace(tmp_path / "output" / "trace.bin")
    assert trace.end
    assert trace.samples[0].boundary == START_BOUNDARY


@pytest.mark.parametrize("scenario", ["fail_mid_record", "fail_to_create"])
def test_records_reach_the_file_after_a_temporary_write_error(tmp_path, scenario):
    job = run_program(tmp_path, "temporary_write_error.py", scenario, status=-signal.SIGKILL)
    assert job.stderr.count(ERROR_WARNING) == 1
    assert [file.name for file in tmp_path.iterdir()] == ["trace.bin"]
    trace = read_trace(job.trace)
    assert list_boundaries(trace) == ["start", *(f"step {number}" for number in range(1, 31))]
    assert (trace.corruption, diagnose_trace(trace).verdict) == ("", "leak")


def test_trace_has_every_sampled_mark_completed_before_sigkill(tmp_path):
    mark_counts = run_program(tmp_path, "random_sigkill.py", KILLED_JOB_COUNT).results["mark_counts"]
    assert len(list(tmp_path.glob("*.bin"))) == len(mark_counts) == KILLED_JOB_COUNT
    assert any(mark_counts)
    for index, mark_count in enumerate(mark_counts):
        trace = read_trace(tmp_path / f"{index}.bin")
        sampled_numbers = filter(is_sampled_number, range(1, mark_count + 1))
        expected_boundaries = {"start", *(f"step {number}" for number in sampled_numbers)}
        assert expected_boundaries <= set(list_boundaries(trace))
        assert not diagnose_trace(trace).complete
