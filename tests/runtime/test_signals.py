"""SIGINT and exceptions from signal handlers reach the job at any point of a recording."""

import signal

import pytest
from support.jobs import ERROR_WARNING, needs_linux, run_program
from support.synthetic import list_boundaries

from fitprobe.runtime.signals import defer_signals
from fitprobe.tracefile.reader import read_trace

pytestmark = needs_linux


@pytest.mark.parametrize(
    "scenario",
    [
        "block_entry",
        "snapshot",
        "tracemalloc_start",
        "counters_start",
        "memray_start",
        "tracemalloc_read",
        "tracemalloc_active",
        "counters_active",
        "memray_active",
        "block_exit",
        "diagnosis",
    ],
)
def test_sigint_reaches_job_restores_process_state_and_prints_report(tmp_path, scenario):
    job = run_program(tmp_path, "keyboard_interrupt.py", scenario)
    assert job.results == {"is_interrupted": True, "changes": []}
    assert "fitprobe  keyboard_interrupt.py" in job.stderr
    assert ERROR_WARNING not in job.stderr


def test_recording_continues_after_sigint_is_caught_at_any_line_of_a_sample(tmp_path):
    job = run_program(tmp_path, "interrupted_marks.py", timeout=60)
    assert job.results["caught_count"] == job.results["sent_count"] > 100
    assert job.results["changes"] == []
    assert "final 1" in list_boundaries(read_trace(job.trace))


@pytest.mark.parametrize("handler", ["function", "one_shot", "instance"])
def test_exception_from_signal_handler_reaches_job_after_snapshot_ends(tmp_path, handler):
    job = run_program(tmp_path, "alarm_during_snapshot.py", handler)
    assert job.results == {"added_reference_count": 0}
    assert ERROR_WARNING not in job.stderr


def test_second_sigint_is_not_deferred():
    previous_handler, deferred_indexes = signal.signal(signal.SIGINT, signal.default_int_handler), []
    try:
        with pytest.raises(KeyboardInterrupt), defer_signals(), defer_signals():
            for index in range(2):
                signal.raise_signal(signal.SIGINT)
                deferred_indexes.append(index)
    finally:
        assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler
    assert deferred_indexes == [0]
