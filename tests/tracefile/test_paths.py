"""Path selection for a new trace, and rotation of existing traces."""

import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.synthetic import EVERY_RECORD, FITPROBE, Recording, get_json_report, run_process, write_trace

from fitprobe.tracefile import paths
from fitprobe.tracefile.paths import reserve_path
from fitprobe.tracefile.reader import parse_trace, read_trace
from fitprobe.tracefile.writer import Writer

PROGRAM = Path(__file__).parents[1] / "programs" / "trace_paths.py"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.bin"


def list_file_names(directory):
    return sorted(file.name for file in directory.iterdir())


def test_older_traces_are_rotated_unchanged(path):
    contents = [write_trace(path, epochs).read_bytes() for epochs in (1, 2, 3)]
    assert [path.with_name(name).read_bytes() for name in ("trace.1.bin", "trace.2.bin", "trace.bin")] == contents
    assert len(list_file_names(path.parent)) == 3


@pytest.mark.parametrize("content", [b"", b"the user's weights"])
def test_non_trace_file_is_neither_changed_nor_moved(path, content):
    path.write_bytes(content)
    assert reserve_path(path).name == "trace.1.bin"
    assert path.read_bytes() == content


def test_trace_of_running_job_is_not_rotated(path):
    running = Recording(path).train(2)
    assert write_trace(path).name == "trace.1.bin"
    assert running.finish() == path and len(read_trace(path).samples) == 4


def test_unclosed_trace_of_exited_process_is_rotated(path):
    run_process([sys.executable, PROGRAM, "reserve", path], path.parent, check=True)
    old_contents = path.read_bytes()
    assert reserve_path(path) == path
    assert path.with_name("trace.1.bin").read_bytes() == old_contents


def test_concurrent_reservation_keeps_its_file(path, monkeypatch):
    old, is_being_written, concurrent_paths = write_trace(path).read_bytes(), paths.is_being_written, []

    def check_then_reserve_concurrently(file):
        result = is_being_written(file)
        monkeypatch.undo()
        concurrent_paths.append(reserve_path(path))
        return result

    monkeypatch.setattr(paths, "is_being_written", check_then_reserve_concurrently)
    assert reserve_path(path) not in concurrent_paths
    assert old in [file.read_bytes() for file in path.parent.iterdir()]


def test_concurrent_jobs_get_distinct_files(tmp_path):
    def start_recording(path, barrier, number):
        barrier.wait()
        return Recording(path, worker=str(number))

    for attempt in range(20):
        path, barrier = tmp_path / str(attempt) / "trace.bin", threading.Barrier(8)
        write_trace(path, epochs=0, worker="old")
        with ThreadPoolExecutor(8) as pool:
            jobs = list(pool.map(start_recording, [path] * 8, [barrier] * 8, range(8)))
        assert [read_trace(job.finish()).start.worker for job in jobs] == list("01234567")
        assert sorted(read_trace(file).start.worker for file in path.parent.iterdir()) == [*"01234567", "old"]


def test_stale_lock_is_removed(path):
    write_trace(path)
    lock_path = path.with_name(".trace.bin.lock")
    lock_path.touch()
    os.utime(lock_path, (0, 0))
    assert [write_trace(path).name for _ in range(2)] == ["trace.1.bin", "trace.bin"]


def test_reserved_trace_is_not_rotated_until_owner_closes_it(path):
    reserve_path(path)
    run_process([sys.executable, PROGRAM, "append", path], path.parent, check=True)
    assert reserve_path(path).name == "trace.1.bin"
    Writer(path, pytest.fail, reserved=True).close()
    assert reserve_path(path) == path


def test_missing_directories_are_created(tmp_path):
    assert write_trace(tmp_path / "runs" / "é 1" / "trace.bin").is_file()


def test_directory_path_uses_default_file_name(tmp_path):
    (tmp_path / "runs").mkdir()
    assert [write_trace(tmp_path / "runs") for _ in range(2)] == [tmp_path / "runs" / "trace.bin"] * 2
    assert list_file_names(tmp_path) == ["runs"]


def test_run_treats_trailing_slash_as_directory(tmp_path):
    run_process([*FITPROBE, "run", "-o", "runs/", PROGRAM, "noop"], tmp_path, check=True)
    assert get_json_report("report", tmp_path / "runs" / "trace.bin")["complete"]


def test_null_device_produces_report_without_file_or_warning(tmp_path):
    # Use a symbolic link, so that a wrongly numbered file would be created here and not in /dev.
    (tmp_path / "null").symlink_to(os.devnull)
    result = run_process([sys.executable, PROGRAM, "trace", "null"], tmp_path, check=True)
    assert result.stdout == "None\n" and "INCONCLUSIVE" in result.stderr and "written" not in result.stderr
    assert list_file_names(tmp_path) == ["null"]


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_pipe_warns_once_and_keeps_trace_in_memory(path):
    os.mkfifo(path)
    warnings = []
    writer = Writer(path, warnings.append)
    for record in EVERY_RECORD:
        writer.write(record)
    assert len(warnings) == 1 and "Not a regular file" in str(warnings[0])
    assert parse_trace(writer.read_contents()).end and list_file_names(path.parent) == ["trace.bin"]


@pytest.mark.parametrize("stat_count", range(1, 5))
def test_trace_that_another_job_rotates_meanwhile_is_no_stream(tmp_path, monkeypatch, stat_count):
    path, call_numbers, read_status = tmp_path / "trace.bin", itertools.count(1), os.stat
    write_trace(path, epochs=0)

    def read_status_and_rotate(target, **options):
        status = read_status(target, **options)
        if target in (path, str(path)) and next(call_numbers) == stat_count:
            path.rename(tmp_path / "trace.1.bin")
        return status

    monkeypatch.setattr(os, "stat", read_status_and_rotate)
    assert reserve_path(path) == path
