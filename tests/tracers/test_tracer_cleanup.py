"""An active tracer is removed at the end of the block and in a forked child, without a crash."""

import pytest
from support.jobs import ERROR_WARNING, needs_linux, run_program

pytestmark = needs_linux


@pytest.mark.parametrize("tool", ["tracemalloc", "counters", "memray"])
@pytest.mark.parametrize(("action", "expected_child_status"), [("exit", None), ("fork", 0)])
def test_active_tracer_is_removed(tmp_path, tool, action, expected_child_status):
    job = run_program(tmp_path, "active_tracer.py", tool, action)
    assert job.results == {"child_status": expected_child_status, "changes": [], "is_complete": True}, job.stderr
    assert ERROR_WARNING not in job.stderr


def test_stopping_tracemalloc_does_not_crash_native_threads_that_call_into_python(tmp_path):
    assert run_program(tmp_path, "native_thread_callbacks.py").results["call_count"] > 0
