import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest
from support.cgroup_files import write_cgroup_files
from support.jobs import PROGRAMS
from support.synthetic import (
    FITPROBE,
    get_expected_location,
    get_json_report,
    get_usage_error,
    run_process,
    wait_until,
    write_script,
)

from fitprobe.launcher.exit_status import wait_for_exit
from fitprobe.tracefile.schema import End

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")

LEAKING_PROGRAM = PROGRAMS / "marked_leak.py"


def run_traced(directory, *arguments, **options):
    return run_process([*FITPROBE, "run", *arguments], directory, **options)


@contextmanager
def start_supervised_job(directory, *job_arguments):
    """Run wait_for_signal.py, and yield the supervisor and job processes once the job has printed its pid."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    arguments = [*FITPROBE, "run", PROGRAMS / "wait_for_signal.py", *job_arguments]
    # A test runner in the background ignores SIGINT, and its children would inherit that.
    restore_sigint = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        arguments, cwd=directory, start_new_session=True, preexec_fn=restore_sigint, **pipes
    ) as supervisor:
        try:
            yield supervisor, psutil.Process(int(supervisor.stdout.readline()))
        finally:
            supervisor.kill()


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_job_state_and_exit_status_match_plain_python(tmp_path, target):
    shutil.copy(PROGRAMS / "print_main_state.py", tmp_path / "job.py")
    arguments = [*target, "-o", "two words", "--help", "--", "-m", "--fail"]
    untraced = run_process([sys.executable, *arguments], tmp_path, input="typed\n", env=dict(os.environ))
    traced = run_traced(tmp_path, *arguments, input="typed\n", env=dict(os.environ))
    assert (traced.returncode, traced.stdout) == (7, untraced.stdout)
    assert get_json_report("report", tmp_path / "trace.bin")["script"].removesuffix(".py").endswith("job")


def test_leak_without_trace_block_exceeds_fail_over_limit(tmp_path):
    result = run_traced(tmp_path, "-o", "out/a.bin", "--fail-over", "1MB/round", LEAKING_PROGRAM)
    assert result.returncode == 1
    assert "kept[*]" in result.stderr and "Traceback" not in result.stderr
    assert get_expected_location(LEAKING_PROGRAM) in result.stderr
    assert get_json_report("report", tmp_path / "out/a.bin")["complete"]


def test_traceback_is_unchanged_and_precedes_report(tmp_path):
    name = write_script(tmp_path, "raise KeyError(1)")
    result = run_traced(tmp_path, name)
    assert result.returncode == 1
    assert result.stderr.startswith(run_process([sys.executable, name], tmp_path).stderr)
    assert "KeyError" in get_json_report("report", tmp_path / "trace.bin")["ending"]


def test_killed_job_report_names_signal(tmp_path):
    result = run_traced(tmp_path, LEAKING_PROGRAM, "--kill")
    assert result.returncode == -signal.SIGKILL
    assert "cause of the SIGKILL is unknown" in result.stderr and "kept[*]" in result.stderr
    assert not get_json_report("report", tmp_path / "trace.bin")["complete"]


@pytest.mark.parametrize(
    ("membership", "directory", "file_name"),
    [("0::/job\n", "job", "memory.events"), ("4:memory:/docker/a\n0::/\n", "memory", "memory.oom_control")],
    ids=["version 2", "version 1"],
)
@pytest.mark.parametrize("kill_count", [3, 4])
def test_sigkill_is_out_of_memory_only_when_own_cgroup_counted_a_kill(
    tmp_path, membership, directory, file_name, kill_count
):
    def write_counts(cgroup_count, machine_count):
        parent = {"": {"memory.events": f"oom_kill {machine_count}"}}
        write_cgroup_files(tmp_path, membership, parent | {directory: {file_name: f"oom 9\noom_kill {cgroup_count}"}})
        (tmp_path / "proc/vmstat").write_text(f"oom_kill {machine_count}\n")
        return -signal.SIGKILL

    write_counts(3, 10)
    *notes, end = wait_for_exit(SimpleNamespace(wait=lambda _: write_counts(kill_count, 11)), tmp_path).build_records()
    assert end == End(killed_by="SIGKILL", out_of_memory=kill_count > 3)
    assert ["user-space" in str(note) for note in notes] == ([] if end.out_of_memory else [True])


def test_cause_of_sigkill_is_unknown_without_cgroup_counter(tmp_path):
    note, end = wait_for_exit(SimpleNamespace(wait=lambda _: -signal.SIGKILL), tmp_path).build_records()
    assert "no per-cgroup count" in str(note) and not end.out_of_memory


@pytest.mark.parametrize("status", [0, 3])
def test_job_that_skips_exit_handlers_is_reported(tmp_path, status):
    assert run_traced(tmp_path, write_script(tmp_path, f"import os; os._exit({status})")).returncode == status
    assert get_json_report("report", tmp_path / "trace.bin")["complete"] == (status == 0)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("program", "status", "verdict"),
    [(sys.executable, 1, "leak"), ("true", 2, "inconclusive"), ("./missing", 0, "clean")],
)
def test_job_stays_traced_after_exec_of_python(tmp_path, program, status, verdict):
    result = run_traced(tmp_path, "--fail-over", "1MB/step", PROGRAMS / "exec_then_leak.py", program)
    report = get_json_report("report", tmp_path / "trace.bin")
    assert (result.returncode, report["verdict"], report["complete"]) == (status, verdict, status != 2)
    assert any("replaced itself" in note for note in report["notes"]) == (status == 2)
    assert (tmp_path / "trace.1.bin").exists() == (verdict == "leak")


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_to_supervisor_terminates_job_and_supervisor(tmp_path, signal_number):
    with start_supervised_job(tmp_path) as (supervisor, _):
        supervisor.send_signal(signal_number)
        assert "the trace is in trace.bin" in supervisor.communicate()[1]
        assert supervisor.returncode == -signal_number


def test_signal_to_process_group_reaches_job_once(tmp_path):
    with start_supervised_job(tmp_path, "--handle") as (supervisor, _):
        wait_until(lambda: len(psutil.Process(supervisor.pid).children()) == 2)
        os.killpg(supervisor.pid, signal.SIGINT)
        assert int(supervisor.stdout.readline()) == signal.SIGINT
        supervisor.send_signal(signal.SIGUSR1)  # forwarded in order, so a second SIGINT would come before it
        assert supervisor.stdout.read().split() == [str(signal.SIGUSR1.value)]
        assert supervisor.wait() == 0


def test_killing_supervisor_kills_job(tmp_path):
    def is_dead():
        with suppress(psutil.NoSuchProcess):
            return job.status() == psutil.STATUS_ZOMBIE
        return True

    with start_supervised_job(tmp_path, "--handle") as (supervisor, job):
        wait_until(lambda: len(psutil.Process(supervisor.pid).children()) == 2)
        assert not is_dead()
        supervisor.kill()
        wait_until(is_dead)


def test_spawned_and_forked_children_run_untraced(tmp_path):
    result = run_traced(tmp_path, PROGRAMS / "fork_and_spawn_children.py")
    assert (result.returncode, result.stdout) == (0, "[False]\n")
    assert [path.name for path in tmp_path.glob("*.bin")] == ["trace.bin"]
    assert get_json_report("report", tmp_path / "trace.bin")["complete"]


def test_user_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    write_script(tmp_path / "site", "GREETING = 'hello'", "sitecustomize.py")
    name = write_script(
        tmp_path, "import os, sys; print(sys.modules['sitecustomize'].GREETING, os.environ['PYTHONPATH'])"
    )
    assert run_traced(tmp_path, name, env={**os.environ, "PYTHONPATH": "site"}).stdout == "hello site\n"


def test_invalid_arguments_are_usage_errors_and_write_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = write_script(tmp_path, "")
    assert "name a script" in get_usage_error("run")
    assert "no script absent.py" in get_usage_error("run", "absent.py")
    assert "leave out the word python" in get_usage_error("run", "python", name)
    assert "no module absent.main" in get_usage_error("run", "-m", "absent.main")
    assert "1 or more" in get_usage_error("run", "--snapshot-every", "0", name)
    assert "cannot write" in get_usage_error("run", "-o", f"{name}/trace.bin", name)
    os.mkfifo("pipe")
    assert "not a regular file" in get_usage_error("run", "-o", "pipe", name)
    assert not list(tmp_path.glob("*.bin"))


def test_exception_of_failed_test_is_not_reported_as_uncaught(tmp_path):
    result = run_traced(
        tmp_path, "-m", "pytest", write_script(tmp_path, "def test_fails(): raise KeyError", "test_inner.py")
    )
    assert result.returncode == 1 and "1 failed" in result.stdout
    assert get_json_report("report", tmp_path / "trace.bin")["ending"] == ""


@pytest.mark.parametrize("options", [[], ["-I"]], ids=str)
@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]], ids=str)
@pytest.mark.parametrize(("source", "name"), [("raise KeyError(1)", "KeyError"), ("1 +", "SyntaxError")])
def test_uncaught_exception_is_recorded(tmp_path, options, target, source, name):
    write_script(tmp_path, source)
    options = ["-E"] if options and "-m" in target else options  # -I does not search the working directory
    assert run_process([sys.executable, *options, "-m", "fitprobe", "run", *target], tmp_path).returncode == 1
    assert name in get_json_report("report", tmp_path / "trace.bin")["ending"]


@pytest.mark.skipif(sys.platform != "linux", reason="memray's tracer is tested on Linux")
@pytest.mark.parametrize("kill_target", ["job", "group"])
def test_kill_during_native_tracing_leaves_no_file_with_the_command_line(tmp_path, kill_target):
    secret = "--token=hunter2-7f3a9c"
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    arguments = (PROGRAMS / "killed_during_native_tracing.py", kill_target, secret)
    result = run_traced(tmp_path, *arguments, env=environment, start_new_session=True)
    assert result.returncode == -signal.SIGKILL, result.stderr
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files == [tmp_path / "trace.bin"]
    assert secret.encode() not in files[0].read_bytes()
