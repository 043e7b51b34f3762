"""The memray tracer leaves no file, contacts no server, runs no user module and yields to other profilers."""

import socket
import sys

import pytest
from support.jobs import ERROR_WARNING, needs_linux, run_program

from fitprobe.runtime.background_thread import BackgroundThread
from fitprobe.tracers.memray_tracer import MemrayTracer

pytestmark = needs_linux


def test_kill_during_memray_tracing_leaves_no_temporary_file(tmp_path):
    (temporary_directory := tmp_path / "temporary").mkdir()
    job = run_program(tmp_path, "memray_tracer.py", "kill", env={"TMPDIR": str(temporary_directory)}, status=-9)
    assert job.stdout == "memray\n"
    assert list(temporary_directory.iterdir()) == []


def test_symbol_resolution_contacts_no_debuginfod_server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        environment = {"DEBUGINFOD_URLS": f"http://127.0.0.1:{server.getsockname()[1]}", "DEBUGINFOD_TIMEOUT": "1"}
        job = run_program(tmp_path, "memray_tracer.py", "finish", env=environment)
        assert "memray" in job.stdout
        assert job.stderr == ""
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_capture_reader_imports_no_module_from_working_directory(tmp_path):
    (tmp_path / "json.py").write_text("open('imported', 'w')")
    job = run_program(tmp_path, "memray_tracer.py", "finish")
    assert "memray" in job.stdout
    assert not (tmp_path / "imported").exists()
    assert ERROR_WARNING not in job.stderr


def test_memray_is_not_started_under_cprofile(tmp_path):
    assert run_program(tmp_path, "memray_tracer.py", "profile").stdout == ""


def test_memray_is_not_started_on_background_thread_when_main_thread_has_profile_hook():
    thread, results, previous_hook = BackgroundThread(lambda: None), [], sys.getprofile()
    sys.setprofile(lambda *_: None)
    thread.start()
    sys.setprofile(previous_hook)
    thread.run_task(lambda: results.append(MemrayTracer.is_possible()))
    thread.stop()
    assert results == [False]
