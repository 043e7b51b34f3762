"""Which traces of a directory belong to its latest run. A synthetic job lasts 20 s."""

import pytest
from support.synthetic import Recording, run_command, write_trace

from fitprobe.tracefile.discovery import read_traces


@pytest.mark.parametrize(
    ("start_times", "expected_earlier"),
    [
        ({"trace.1.bin": 0, "trace.bin": 100}, ["trace.1.bin"]),
        ({"trace.1.bin": 0, "trace.bin": 10}, []),
        ({"trace.1.bin": 0, "trace.2.bin": 15, "trace.bin": 30}, []),
        ({"trace.1.bin": 0, "trace.2.bin": 1, "trace.bin": 100, "trace.3.bin": 101}, ["trace.1.bin", "trace.2.bin"]),
        ({"trace.bin": 0, "trace.1.bin": 100}, ["trace.bin"]),
        ({"trace.1": 0, "trace": 100}, ["trace.1"]),
        ({"trial0.bin": 0, "trial1.bin": 100}, []),
        ({"trial.1.bin": 0, "trial.2.bin": 100}, []),
        ({"trial0.1.bin": 0, "trial1.bin": 100, "trial0.bin": 200}, ["trial0.1.bin"]),
    ],
    ids=[
        "rerun",
        "overlap",
        "chain",
        "two workers",
        "not rotated",
        "no suffix",
        "sweep",
        "numbered sweep",
        "one trial rerun",
    ],
)
def test_directory_omits_only_superseded_traces(tmp_path, start_times, expected_earlier):
    for name, started_at in start_times.items():
        write_trace(tmp_path / name, started_at=started_at)
    trace_set = read_traces([tmp_path])
    assert [file.name for file in trace_set.earlier_runs] == expected_earlier
    assert {file.name for file in trace_set.traces} == set(start_times) - set(expected_earlier)


def test_traces_with_one_run_id_are_one_run(tmp_path):
    for started_at in (0, 100):
        write_trace(tmp_path / "trace.bin", started_at=started_at, run_id="5f3a9c01")
    assert len(read_traces([tmp_path]).traces) == 2


def test_running_worker_overlaps_every_later_one(tmp_path):
    running_job = Recording(tmp_path / "trace.bin").train(1)
    write_trace(tmp_path / "trace.bin", started_at=100)
    assert len(read_traces([tmp_path]).traces) == 2
    running_job.finish()


def test_fixed_leak_passes_the_limit_unless_the_earlier_trace_is_named(tmp_path):
    write_trace(tmp_path / "trace.bin")
    write_trace(tmp_path / "trace.bin", leak=0, started_at=100)
    result = run_command("report", tmp_path, "--fail-over", "1MB/epoch")
    assert result.returncode == 0 and "trace.1.bin" in result.stderr
    result = run_command("report", tmp_path, tmp_path / "trace.1.bin", "--fail-over", "1MB/epoch")
    assert result.returncode == 1 and "earlier run" not in result.stderr
