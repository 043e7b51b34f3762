"""Debuggers, coverage tools and other profilers keep working in a traced block."""

import pytest
from support.jobs import ERROR_WARNING, needs_linux, run_program

pytestmark = needs_linux


@pytest.mark.parametrize(
    ("scenario", "expected_cause"),
    [
        ("use_debugger", "native"),
        pytest.param("use_coverage", "native", marks=pytest.mark.requires("coverage")),
        ("use_tracemalloc", "python-objects"),
        ("use_memray", "native"),
        ("use_cprofile", "native"),
        ("use_gc_freeze", "python-objects"),
    ],
)
def test_tool_started_before_block_keeps_working_and_leak_is_found(tmp_path, scenario, expected_cause):
    job = run_program(tmp_path, "other_tools.py", scenario)
    assert job.results["is_tool_working"]
    assert job.results["causes"][:1] == [expected_cause]
    assert ERROR_WARNING not in job.stderr


def test_job_can_start_tracemalloc_while_tracer_uses_it(tmp_path):
    job = run_program(tmp_path, "other_tools.py", "start_tracemalloc_in_block")
    assert job.results["is_tool_working"]
    assert ERROR_WARNING not in job.stderr
