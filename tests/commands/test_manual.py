"""Runs the shell commands in the docs verbatim."""

import os
import shutil
import sys

import pytest
from support.jobs import PROGRAMS
from support.synthetic import read_documented_blocks, run_process, write_script, write_trace


@pytest.mark.parametrize("page", ["commands.md", "run.md", "why.md", "diff.md", "ci.md", "several-workers.md"])
def test_documented_commands_succeed(page, tmp_path):
    commands = "".join(read_documented_blocks(page, "sh"))
    if ".svg" in commands and shutil.which("dot") is None:
        pytest.skip("needs Graphviz")
    shutil.copy(PROGRAMS / "marked_epochs.py", tmp_path / "train.py")
    write_trace(tmp_path / "trace.bin", root_name="sweep.saved_weights")
    search_path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    result = run_process(["sh", "-ec", commands], tmp_path, env={**os.environ, "PATH": search_path})
    assert result.returncode == 0, result.stderr
    assert "fitprobe " in result.stdout + result.stderr


def test_documented_why_example_prints_retainer(tmp_path):
    [example] = read_documented_blocks("why.md", "python")
    assert "cache[" in run_process([sys.executable, write_script(tmp_path, example)], tmp_path, check=True).stdout
    assert (tmp_path / "why.dot").read_text().startswith("digraph")
