"""`fitprobe attach`, against real processes that the tests start."""

import json
import os
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support.jobs import PROGRAMS, QUIET, Job, needs_linux
from support.synthetic import get_usage_error, run_process, wait_until

from fitprobe.tracefile.reader import read_trace
from fitprobe.tracefile.steps import Step

pytestmark = [needs_linux, pytest.mark.skipif(sys.version_info < (3, 14), reason="needs sys.remote_exec")]

ATTACH = [sys.executable, "-m", "fitprobe", "attach"]
UNHOOKED_STATE = [1, 0, False, False]


@contextmanager
def start_job(directory, *arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (directory / "job.log").open("w") as log,
        subprocess.Popen(
            [sys.executable, *arguments], cwd=directory, env=os.environ | QUIET, stderr=log, **pipes
        ) as job,
    ):
        try:
            assert job.stdout.readline().startswith("READY")
            yield job
        finally:
            job.kill()


def read_job_state(job):
    print(file=job.stdin, flush=True)
    return json.loads(job.stdout.readline())


def attach_job(directory, job, *options):
    return run_process([*ATTACH, str(job.pid), *options], directory, env=os.environ | {"TMPDIR": str(directory)})


def test_leak_is_found_and_job_detaches_after_ctrl_c_and_after_kill(tmp_path):
    script = PROGRAMS / "entry_points.py"
    with start_job(tmp_path, script, "wait_for_attach") as job:
        for signal_number in (signal.SIGKILL, signal.SIGINT):
            options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(tmp_path)}, "text": True}
            with subprocess.Popen([*ATTACH, str(job.pid)], stderr=subprocess.PIPE, **options) as client:
                assert "tracing process" in client.stderr.readline()
                [directory] = tmp_path.glob("fitprobe-*")
                modes = [stat.S_IMODE(path.stat().st_mode) for path in (directory, directory / "attach.py")]
                assert modes == [0o700, 0o600]
                if signal_number == signal.SIGINT:
                    assert "already being traced" in attach_job(tmp_path, job, "-o", "other.bin").stderr
                    wait_until(lambda: len(read_trace(tmp_path / "trace.bin").snapshots) > 5)
                client.send_signal(signal_number)
                output = client.communicate()[1]
            wait_until(lambda: read_job_state(job) == UNHOOKED_STATE and not list(tmp_path.glob("fitprobe-*")))
    assert client.returncode == 0 and "Largest retainers when tracing began" in output
    result = Job(script, tmp_path, 0, "", output)
    assert (result.report["complete"], result.finding["retainer"]) == (True, "embeddings[*]")
    assert result.finding["location"]["line"] in result.expected_lines
    assert "wait_for_attach() local tables[*]" in [entry["label"] for entry in result.report["largest_holders"]]
    assert (result.report["script"], (tmp_path / "job.log").read_text()) == (script.name, "")


@pytest.mark.requires("tensorflow")
@pytest.mark.parametrize("attach_count", [1, pytest.param(50, marks=pytest.mark.exhaustive)])
def test_fit_is_traced_from_its_middle_and_keeps_its_weights(tmp_path, attach_count):
    with start_job(tmp_path, PROGRAMS / "attached_fit.py") as job:
        with subprocess.Popen([*ATTACH, str(job.pid)], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as client:
            assert "tracing process" in client.stderr.readline()
            wait_until(lambda: read_trace(tmp_path / "trace.bin").samples[-1].get_step_count(Step.EPOCH) > 80)
            client.send_signal(signal.SIGINT)
            client.communicate()
        for _ in range(attach_count - 1):
            assert attach_job(tmp_path, job, "--duration", "0.1", "-o", "short.bin").returncode == 0
        result = Job(PROGRAMS / "attached_fit.py", tmp_path, 0, job.communicate()[0], "")
    assert result.results[0] == result.results[1]
    assert "fitprobe" not in (tmp_path / "job.log").read_text()
    assert (result.finding["retainer"], result.finding["step"]) == ("retained[*]", "epoch")
    assert result.finding["location"]["line"] in result.expected_lines


def test_job_in_native_call_is_refused_and_left_unchanged(tmp_path):
    with start_job(tmp_path, PROGRAMS / "entry_points.py", "block_in_native_call") as job:
        assert "native call" in get_usage_error("attach", job.pid, "--timeout", "0.2s", "-o", tmp_path / "trace.bin")
        assert job.wait() == 0
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("job.log", "")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [(["-I", "-S"], "install it"), (["-X", "disable-remote-debug"], "remote debugging enabled")],
)
def test_unsuitable_job_is_refused_with_remedy(tmp_path, options, expected):
    code = "import time\nprint('READY', flush=True)\nwhile True: time.sleep(0.02)"
    with start_job(tmp_path, *options, "-c", code) as job:
        assert expected in get_usage_error("attach", job.pid, "-o", tmp_path / "trace.bin")
        assert job.poll() is None
    assert not (tmp_path / "trace.bin").exists()


def test_missing_process_and_bad_duration_are_refused():
    assert "there is no process" in get_usage_error("attach", 2**22 + 1)
    assert "not a duration" in get_usage_error("attach", 2**22 + 1, "--duration", "soon")
