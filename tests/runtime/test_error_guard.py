"""An error in fitprobe causes one warning, and the job continues."""

import pytest
from support.jobs import ERROR_WARNING, needs_linux, run_program


@needs_linux
@pytest.mark.parametrize(
    "scenario",
    [
        "sample",
        "poll",
        "thread_start",
        "process_metadata",
        "snapshot",
        "tracer_start",
        "tracer_read",
        "tracer_poll",
        "line_event",
        "framework_import",
        "diagnosis",
    ],
)
def test_internal_error_warns_once_without_its_message_and_restores_process_state(tmp_path, scenario):
    job = run_program(tmp_path, "internal_errors.py", scenario)
    assert job.stderr.count(ERROR_WARNING) == 1
    assert "private" not in job.stderr
    assert job.results["changes"] == []
