import os
import signal
import subprocess

import pytest
from support.synthetic import FITPROBE, Recording, get_usage_error, run_command, write_trace


def test_piped_output_has_progress_lines_then_final_report(tmp_path):
    recording = Recording(tmp_path / "trace.bin").train(1)
    with subprocess.Popen(
        [*FITPROBE, "watch", recording.path, "--interval", "0.02"], stdout=subprocess.PIPE, text=True
    ) as watch:
        try:
            assert "after epoch 1: 510 MB" in watch.stdout.readline()
            recording.train(9)
            line = next(line for line in watch.stdout if "after epoch 10" in line)
        finally:
            recording.finish()
        assert line.startswith("LEAK")
        assert "train.py:7" in watch.stdout.read()
    assert watch.returncode == 0


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_terminal_shows_live_report_until_sigint(tmp_path):
    recording = Recording(tmp_path / "trace.bin").train(10)
    master_fd, slave_fd = os.openpty()
    environment = {**os.environ, "TERM": "xterm", "LINES": "24", "COLUMNS": "80"}
    with subprocess.Popen(
        [*FITPROBE, "watch", recording.path], stdout=slave_fd, stderr=subprocess.PIPE, env=environment
    ) as watch:
        os.close(slave_fd)
        output = b""
        while b"kept[*]" not in output:
            output += os.read(master_fd, 65536)
        watch.send_signal(signal.SIGINT)
        assert watch.stderr.read() == b""
    os.close(master_fd)
    recording.finish()
    assert b"Running" in output and b"did not finish" not in output
    assert watch.returncode == 130


def test_finished_job_is_reported_immediately(tmp_path):
    trace = write_trace(tmp_path / "trace.bin")
    assert run_command("watch", trace).stdout == run_command("report", trace).stdout


@pytest.mark.parametrize("interval", ["0", "-1", "nan", "inf", "soon"])
def test_invalid_interval_is_usage_error(interval):
    assert "--interval" in get_usage_error("watch", "trace.bin", f"--interval={interval}")
