"""Runs the blocks of docs/recipes.md verbatim. Those marked `exhaustive` run in `nox -s remedies`."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sysconfig
import time
from contextlib import suppress
from http.client import HTTPConnection

import psutil
import pytest
from support.jobs import PROGRAMS, Job, needs_linux, run_program
from support.synthetic import get_json_report, read_documented_blocks, run_process, wait_until

pytestmark = needs_linux

TORCHRUN_RECIPE, SLURM_RECIPE, SERVER_RECIPE = read_documented_blocks("recipes.md", "sh")
LIGHTNING_RECIPE, TRANSFORMERS_RECIPE = read_documented_blocks("recipes.md", "python")
MOCK_SRUN = 'srun() { shift; for rank in 0 1; do SLURM_NTASKS=2 SLURM_PROCID=$rank "$@" & done; wait; }\n'
ENVIRONMENT = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}


def create_exhaustive_parameters(module, *values):
    return pytest.param(module, *values, marks=[pytest.mark.requires(module), pytest.mark.exhaustive], id=module)


@pytest.mark.requires("torch")
def test_ranks_of_torchrun_have_own_traces_that_diff_and_watch_match(tmp_path):
    shutil.copy(PROGRAMS / "ranked_training.py", tmp_path / "train.py")
    for mode in ("leak", "fixed"):
        variables = {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1", "MODE": mode}
        run_process(["sh", "-ec", TORCHRUN_RECIPE], tmp_path, check=True, env=ENVIRONMENT | variables)
        (tmp_path / "traces").rename(tmp_path / mode)
    assert sorted(os.listdir(tmp_path / "leak")) == ["trace.rank0.bin", "trace.rank1.bin"]
    workers = get_json_report("diff", tmp_path / "leak", tmp_path / "fixed")["workers"]
    [change] = workers["rank 1"]["changes"]
    assert (workers["rank 0"]["changes"], change["status"], change["step"]) == ([], "gone", "epoch")
    output = run_process(["fitprobe", "watch", "leak"], tmp_path, check=True, env=ENVIRONMENT).stdout
    assert "1 of 2 workers: rank 1" in output


def test_slurm_tasks_have_own_traces(tmp_path):
    shutil.copy(PROGRAMS / "marked_epochs.py", tmp_path / "train.py")
    environment = ENVIRONMENT | {"SLURM_JOB_ID": "7"}
    output = run_process(["sh", "-ec", MOCK_SRUN + SLURM_RECIPE], tmp_path, check=True, env=environment).stdout
    assert sorted(os.listdir(tmp_path / "traces" / "7")) == ["trace.rank0.bin", "trace.rank1.bin"]
    assert "rank 0" in output and "rank 1" in output


def test_container_command_passes_sigterm_on_as_first_process(tmp_path):
    unshare = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if run_process([*unshare, "true"], tmp_path).returncode:
        pytest.skip("needs permission to create a PID namespace")
    [instruction] = read_documented_blocks("recipes.md", "dockerfile")
    (tmp_path / "train.py").write_text("import time\nprint(flush=True)\ntime.sleep(100)\n")
    command = [*unshare, *json.loads(instruction.removeprefix("CMD"))]
    with subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        psutil.Process(process.pid).children()[0].terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert "SIGTERM" in get_json_report("report", tmp_path / "traces" / "trace.bin")["ending"]


def serve_requests(directory, command, interval_seconds=0):
    """Run the shell `command` of a server, send it 300 requests and then SIGTERM, and return its exit status."""
    with socket.create_server(("127.0.0.1", 0)) as unused_socket:
        port = unused_socket.getsockname()[1]
    shutil.copy(PROGRAMS / "leaking_server.py", directory / "app.py")

    def send_request():
        time.sleep(interval_seconds)
        with suppress(ConnectionRefusedError):
            (connection := HTTPConnection("127.0.0.1", port)).request("GET", "/")
            return connection.getresponse().status == 200

    options = {"cwd": directory, "env": ENVIRONMENT | {"PORT": str(port)}}
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(["sh", "-c", f"exec {command}"], stdout=log, stderr=log, **options) as process,
    ):
        try:
            wait_until(send_request)
            assert all(send_request() for _ in range(299))
        finally:
            process.terminate()
    return process.returncode


def assert_leak_per_request(directory):
    job = Job(directory / "app.py", directory, 1, "", "")
    assert (job.report["verdict"], job.finding["retainer"].removeprefix("app.")) == ("leak", "responses[*]")
    assert job.finding["location"]["line"] in job.expected_lines
    assert (job.finding["step"], job.finding["bytes_per_step"]) == ("request", pytest.approx(200_000, rel=0.1))
    return job.report


@pytest.mark.parametrize("server", [pytest.param("uvicorn", marks=pytest.mark.requires("uvicorn")), "wsgiref"])
def test_requests_are_steps_and_sigterm_is_a_normal_end(tmp_path, server):
    command = SERVER_RECIPE if server == "uvicorn" else 'fitprobe run --fail-over 10kB/request app.py "$PORT"'
    assert serve_requests(tmp_path, command) == 1
    assert assert_leak_per_request(tmp_path)["complete"]


@pytest.mark.parametrize(
    ("module", "command"),
    [
        create_exhaustive_parameters("gunicorn", 'gunicorn --bind "127.0.0.1:$PORT" traced:serve_wsgi'),
        create_exhaustive_parameters("waitress", 'waitress-serve --listen "127.0.0.1:$PORT" traced:serve_wsgi'),
        create_exhaustive_parameters("flask", 'flask --app traced:flask_app run --port "$PORT"'),
    ],
)
def test_trace_started_in_application_module_counts_requests(tmp_path, module, command):
    source = "import fitprobe\nfrom app import serve_wsgi\nfitprobe.start_trace()\n"
    flask_source = "import flask\nflask_app = flask.Flask('app')\nflask_app.wsgi_app = serve_wsgi\n"
    (tmp_path / "traced.py").write_text(source + flask_source * (module == "flask"))
    # With a thread for each request, a burst would end during the first snapshot.
    serve_requests(tmp_path, command, interval_seconds=0.03)
    assert_leak_per_request(tmp_path)


@pytest.mark.parametrize(
    ("module", "code", "step"),
    [
        create_exhaustive_parameters("lightning", LIGHTNING_RECIPE, "epoch"),
        create_exhaustive_parameters("transformers", TRANSFORMERS_RECIPE, "epoch"),
        create_exhaustive_parameters("keras_tuner", "with fitprobe.trace(): tuner.search()", "trial"),
    ],
)
def test_steps_of_library_are_counted_without_marks(tmp_path, module, code, step):
    job = run_program(tmp_path, "library_trainers.py", module, code)
    assert (job.finding["retainer"], job.finding["step"]) == ("retained[*]", step)
    assert job.finding["bytes_per_step"] == pytest.approx(8e6, rel=0.1)
    assert job.finding["location"]["line"] in job.expected_lines
    command = ["fitprobe", "report", "trace.bin", "--fail-over", f"1MB/{step}"]
    assert run_process(command, tmp_path, env=ENVIRONMENT).returncode == 1


def test_slowly_leaking_server_runs_during_snapshots(tmp_path):
    job = run_program(tmp_path, "request_latency.py")
    assert job.results["concurrent_count"] > 0
    assert (job.finding["retainer"], job.finding["step"]) == ("responses[*]", "request")
    assert job.finding["bytes"] == pytest.approx(24_200_000, rel=0.1)
