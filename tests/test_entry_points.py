"""Every way to start a trace gives the same finding on the same leak, in real processes."""

import sys
from contextlib import suppress

import psutil
import pytest
from support.jobs import PROGRAMS, Job, needs_linux, run_program
from support.synthetic import run_process, wait_until

import fitprobe
from fitprobe.tracefile.reader import TraceError, read_trace

FITPROBE = [sys.executable, "-m", "fitprobe"]


def assert_finding(job, retainer, megabytes):
    assert (job.report["verdict"], job.report["complete"]) == ("leak", True)
    assert (job.finding["cause"], job.finding["retainer"]) == ("python-objects", retainer)
    assert job.finding["location"]["line"] in job.expected_lines
    assert job.finding["bytes"] / 1e6 == pytest.approx(megabytes, rel=0.2)


@pytest.mark.parametrize(
    "entry_point", ["use_start_and_stop", "use_start_until_exit", "use_decorator", "use_coroutine_decorator"]
)
def test_function_gives_same_finding_as_block(tmp_path, entry_point):
    assert_finding(run_program(tmp_path, "entry_points.py", entry_point), "embeddings[*]", 60)


def test_report_is_available_while_block_runs(tmp_path):
    job = run_program(tmp_path, "entry_points.py", "use_block")
    assert_finding(job, "embeddings[*]", 60)
    assert (job.results["complete"], job.results["findings"][0]["retainer"]) == (False, "embeddings[*]")
    labels = [line.split()[0] for line in job.stderr[job.stderr.index("LEAK") :].splitlines()[:5]]
    assert labels == ["LEAK", "1.", "retainer", "line", "fix"]


def test_misuse_raises_clear_errors():
    with pytest.raises(RuntimeError, match="start_trace"):
        fitprobe.stop_trace()
    with pytest.raises(TypeError, match="parentheses"):
        fitprobe.trace(print)(1)


@pytest.mark.requires("tensorflow")
def test_keras_callback_gives_same_finding_as_block(tmp_path):
    assert_finding(run_program(tmp_path, "attached_fit.py", "callback"), "retained[*]", 32)


@needs_linux
def test_daemon_stays_traced(tmp_path):
    run_process([*FITPROBE, "run", PROGRAMS / "daemon_leak.py"], tmp_path, check=True)

    def has_ended():
        with suppress(TraceError):
            return read_trace(tmp_path / "trace.daemon.bin").end

    wait_until(has_ended, 60)
    assert_finding(Job(PROGRAMS / "daemon_leak.py", tmp_path, 0, "", "", "trace.daemon.bin"), "blocks[*]", 60)
    wait_until(lambda: not is_running(read_trace(tmp_path / "trace.daemon.bin").start.pid))


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
