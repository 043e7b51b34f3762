"""Diagnosis on a system without memray, /proc or glibc. The job simulates their absence."""

import pytest
from support.jobs import run_program

from fitprobe.units import MB

PROGRAM = "missing_platform_features.py"
ALL_FEATURES = ["memray", "mallinfo", "proc"]


def get_notes_text(job):
    """Return the joined notes of the report, after asserting that none reports a profiler error."""
    notes = " ".join(job.report["notes"])
    assert "failed" not in notes
    return notes


@pytest.fixture(scope="module")
def array_leak_job(tmp_path_factory):
    return run_program(tmp_path_factory.mktemp("platform"), PROGRAM, "leak_arrays", *ALL_FEATURES)


def test_leak_is_diagnosed_without_memray_proc_and_glibc(array_leak_job):
    finding = array_leak_job.finding
    assert (finding["cause"], finding["retainer"]) == ("python-objects", "frames[*]")
    assert finding["location"]["line"] in array_leak_job.expected_lines
    assert finding["bytes_per_step"] == pytest.approx(8 * MB, rel=0.2)


def test_notes_report_missing_proc_and_glibc(array_leak_job):
    assert "/proc" in get_notes_text(array_leak_job)
    assert "glibc" in get_notes_text(array_leak_job)


@pytest.mark.parametrize("missing_features", [["memray"], ALL_FEATURES], ids=["memray", "all"])
def test_native_leak_is_found_and_notes_report_missing_memray(tmp_path, missing_features):
    job = run_program(tmp_path, PROGRAM, "leak_native_memory", *missing_features)
    assert job.finding["cause"] == "native"
    assert job.finding["bytes_per_step"] == pytest.approx(8 * MB, rel=0.25)
    assert "memray" in get_notes_text(job)
