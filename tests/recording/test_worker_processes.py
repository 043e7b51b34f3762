"""Worker processes of each supported library and start method."""

import subprocess
import sys

import pytest
from support.jobs import EXPECTED_LINE_MARKER, PROGRAMS, run_program

from fitprobe.tracefile import reader
from fitprobe.tracefile.schema import Snapshot
from fitprobe.units import MB

START_METHODS = ["fork", "forkserver", "spawn"]
LEAKED_BYTES = 240 * MB


def run_workers(directory, program, *arguments):
    # With bytecode caching disabled, a spawned worker would compile the monitor's modules, which adds to its memory.
    job = run_program(directory, program, *arguments, env={"PYTHONDONTWRITEBYTECODE": ""})
    assert "fitprobe:" not in job.stderr
    return job


def assert_leak(job, retainer, file_name, comment, leaked_bytes=LEAKED_BYTES):
    finding = job.finding
    assert (job.report["verdict"], finding["cause"]) == ("leak", "worker-processes")
    assert finding["bytes"] == pytest.approx(leaked_bytes, rel=0.25)
    assert finding["retainer"] == f"{retainer} in each worker"
    assert finding["evidence"][0].startswith("2 processes ")
    assert finding["location"]["file"].endswith(file_name)
    assert comment in (PROGRAMS / file_name).read_text().splitlines()[finding["location"]["line"] - 1]


@pytest.mark.parametrize(
    ("library", "start_method"),
    [*((name, method) for name in ("process", "pool", "executor") for method in START_METHODS), ("joblib", "loky")],
)
def test_worker_leak_reports_bytes_retainer_and_line(tmp_path, library, start_method):
    job = run_workers(tmp_path, "worker_job.py", library, start_method)
    assert_leak(job, "worker_tasks.cache[*]", "worker_tasks.py", EXPECTED_LINE_MARKER)


@pytest.mark.parametrize("start_method", START_METHODS)
@pytest.mark.parametrize(
    ("library", "retainer"),
    [
        pytest.param("keras", "<Clips>.decoded[*]", marks=pytest.mark.requires("keras")),
        pytest.param("torch", "<Frames>.tensors[*]", marks=pytest.mark.requires("torch")),
    ],
)
def test_dataset_leak_reports_bytes_retainer_and_line(tmp_path, library, retainer, start_method):
    job = run_workers(tmp_path, "worker_job.py", library, start_method)
    assert_leak(job, retainer, "worker_job.py", f"# stores in {library}")


def test_leak_in_function_pickled_by_value_reports_line(tmp_path):
    job = run_workers(tmp_path, "worker_job.py", "joblib-script", "loky")
    assert_leak(job, "run_trial() local outputs[*]", "worker_job.py", "# stores in the script")


@pytest.mark.parametrize("start_method", START_METHODS)
def test_worker_leak_of_30_mb_has_two_snapshots(tmp_path, start_method):
    trace = reader.read_trace(run_workers(tmp_path, "worker_small_leak.py", start_method, 30).trace)
    first, *_, last = (
        max(retainer.bytes for retainer in snapshot.retainers)
        for snapshot in trace.get_records(Snapshot)
        if snapshot.worker_pid
    )
    assert last - first >= 5 * MB


@pytest.mark.parametrize("start_method", START_METHODS)
def test_worker_leak_of_45_mb_reports_retainer_and_line(tmp_path, start_method):
    job = run_workers(tmp_path, "worker_small_leak.py", start_method, 45)
    assert job.finding["retainer"] == "cache[*] in each worker"
    assert [job.finding["location"]["line"]] == job.expected_lines


def test_leak_of_millions_of_small_objects_reports_retainer(tmp_path):
    job = run_workers(tmp_path, "worker_job.py", "small-objects", "fork")
    assert_leak(job, "worker_tasks.cache[*]", "worker_tasks.py", "cache.", leaked_bytes=270 * MB)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_worker_imports_are_counted_but_not_reported_as_leak(tmp_path, start_method):
    job = run_workers(tmp_path, "worker_job.py", "imports", start_method)
    assert job.report["findings"] == []
    assert max(sample.children for sample in reader.read_trace(job.trace).samples) == pytest.approx(300 * MB, rel=0.2)


def test_worker_memory_excludes_mapped_file_pages(tmp_path):
    samples = reader.read_trace(run_workers(tmp_path, "worker_isolation.py", "mapped-file", "fork").trace).samples
    assert samples[-1].child_count == 1
    assert max(sample.children for sample in samples) < 20 * MB


@pytest.mark.parametrize("start_method", START_METHODS)
def test_inspection_adds_at_most_10_mb_to_worker(tmp_path, start_method):
    untraced, traced = (
        run_workers(tmp_path, "worker_overhead.py", start_method, mode, "numpy") for mode in ("untraced", "traced")
    )
    assert "fill_cache() local cache" in subprocess.check_output(
        [sys.executable, "-m", "fitprobe", "why", traced.trace, "cache"], text=True
    )
    assert int(traced.stdout) - int(untraced.stdout) <= 10 * MB


@pytest.mark.parametrize("start_method", START_METHODS)
@pytest.mark.parametrize("scenario", ["environment", "outlives-block", "reused-descriptors"])
def test_monitor_does_not_affect_worker(tmp_path, scenario, start_method):
    assert run_workers(tmp_path, "worker_isolation.py", scenario, start_method).stderr == ""


def test_worker_runs_when_monitor_import_fails(tmp_path):
    assert run_workers(tmp_path, "worker_isolation.py", "broken-install", "spawn").stderr == ""
