"""A traced job has the output and exit status of an untraced one."""

import sys
import sysconfig

import pytest
from support.jobs import needs_linux, run_program

from fitprobe.diagnosis import diagnose_trace
from fitprobe.tracefile.reader import read_trace

pytestmark = needs_linux


@pytest.mark.parametrize(
    ("scenario", "expected_status"),
    [
        ("replace_descriptors", 0),
        ("replace_high_descriptors", 0),
        ("replace_descriptors_under_memray", 0),
        ("block_sigterm", 0),
        ("block_sigterm_after_report", 0),
        ("fork_with_warnings", 0),
        ("interrupt_fork", 0),
        ("interrupt_fork_before_python_hook", 0),
        ("signal_fork_during_snapshot", 7),
        ("leak_under_address_limit", 0),
        ("leak_under_address_limit_without_numpy", 0),
        ("start_user_memray", 0),
        ("call_resize_in_library_under_tracers", 0),
        ("call_resize_after_dropping_container", 0),
    ],
)
def test_output_and_status_equal_those_of_untraced_job(tmp_path, scenario, expected_status):
    untraced, traced = (
        run_program(tmp_path / mode, "job_behavior.py", scenario, mode, status=expected_status, timeout=120)
        for mode in ("untraced", "traced")
    )
    assert traced.stdout == untraced.stdout, traced.stderr
    assert read_trace(traced.trace).end is not None


@pytest.mark.parametrize("scenario", ["replace_descriptors", "leak_under_address_limit"])
def test_leak_is_diagnosed_despite_closed_descriptors_or_address_limit(tmp_path, scenario):
    assert run_program(tmp_path, "job_behavior.py", scenario, "traced").stderr == ""
    assert diagnose_trace(read_trace(tmp_path / "trace.bin")).findings[0].retainer == "leaked[*]"


@pytest.mark.skipif(sys.version_info < (3, 13), reason="the GIL cannot be disabled")
def test_disabled_gil_gives_no_snapshot_and_a_note(tmp_path):
    arguments = [] if sysconfig.get_config_var("Py_GIL_DISABLED") else ["--disable-gil"]
    job = run_program(tmp_path, "buffer_leak.py", *arguments)
    trace = read_trace(job.trace)
    report = diagnose_trace(trace)
    assert trace.snapshots == []
    assert report.verdict.value != "clean"
    assert report.growth_bytes == pytest.approx(80e6, rel=0.25)
    assert any("the GIL is disabled" in note for note in report.notes)
    assert "the GIL is disabled" in job.stdout
