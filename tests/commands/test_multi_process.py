import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
from support.jobs import PROGRAMS
from support.synthetic import FITPROBE, get_json_report, read_documented_blocks, run_process, write_script


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("localhost", 0))).getsockname()[1] for _ in range(count)]


@pytest.mark.requires("tensorflow")
def test_report_identifies_leaking_worker_of_distributed_job(tmp_path):
    cluster = {"worker": [f"localhost:{port}" for port in find_free_ports(2)]}
    arguments = [*FITPROBE, "run", "-o", "traces/trace.bin", PROGRAMS / "distributed_training.py"]
    with ExitStack() as stack:
        workers = []
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = {**os.environ, "TF_CONFIG": config, "CUDA_VISIBLE_DEVICES": ""}
            worker = subprocess.Popen(arguments, cwd=tmp_path, env=environment)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        assert [worker.wait(240) for worker in workers] == [0, 0]
    report = get_json_report("report", tmp_path / "traces")
    verdicts = {entry["report"]["worker"][-1:]: entry["report"]["verdict"] for entry in report["workers"]}
    assert verdicts == {"0": "clean", "1": "leak"}
    assert report["findings"][0]["retainer"] == "summaries[*]"
    assert [(entry["report"]["step"], entry["report"]["steps"]) for entry in report["workers"]] == [("epoch", 6)] * 2


def test_report_identifies_leaking_trial_of_joblib_sweep(tmp_path):
    [example] = read_documented_blocks("several-workers.md", "python")
    source = (PROGRAMS / "sweep_definitions.py").read_text() + example
    result = run_process([sys.executable, write_script(tmp_path, source)], tmp_path)
    assert result.returncode == 0, result.stderr
    report = get_json_report("report", tmp_path / "traces")
    assert [entry["report"]["verdict"] for entry in report["workers"]] == ["clean", "leak", "clean"]
    assert report["findings"][0]["workers"] == ["trial1.bin"]
    assert "outputs[*]" in report["findings"][0]["retainer"]
