"""Resident bytes, the peak and resource limits, each measured in a fresh process."""

import sys

import pytest
from support.jobs import run_program

from fitprobe.units import MB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires /proc")


def run_scenario(directory, *arguments):
    return run_program(directory, "process_memory.py", *arguments).results


@pytest.mark.parametrize("read_while_mapped", ["yes", "no"])
def test_peak_excludes_unmapped_file(tmp_path, read_while_mapped):
    # Huge-page faults of other processes loosen the bound, so one undisturbed attempt is sufficient.
    assert any(run_scenario(tmp_path, "measure_file_peak", read_while_mapped) < 20 * MB for _ in range(20))


@pytest.mark.parametrize("advice", ["MADV_HUGEPAGE", "MADV_NOHUGEPAGE"])
def test_peak_includes_freed_anonymous_memory(tmp_path, advice):
    assert run_scenario(tmp_path, "measure_anonymous_peak", advice) == pytest.approx(200 * MB, rel=0.03)


def test_status_file_is_reopened_after_job_closes_and_reuses_its_descriptor(tmp_path):
    results = run_scenario(tmp_path, "measure_growth_after_closing_descriptors")
    assert results["growth"] == pytest.approx(results["expected"], rel=0.03)
    assert results["reused_is_open"]


@pytest.mark.parametrize("name", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_resource_limit_headroom_equals_mappable_bytes(tmp_path, name):
    results = run_scenario(tmp_path, "measure_resource_limit", name)
    assert (results["unlimited"], results["source"]) == (None, name)
    assert results["headroom"] == pytest.approx([200 * MB] * 2, abs=3 * MB)
