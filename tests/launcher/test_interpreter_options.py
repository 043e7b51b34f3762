"""Options before `-m fitprobe run` reach the job, and the job is still traced."""

import os
import shutil
import sys

import pytest
from support.jobs import PROGRAMS
from support.synthetic import get_json_report, run_process

from fitprobe.launcher.interpreter_options import parse_interpreter_options

PROGRAM = PROGRAMS / "interpreter_state.py"
STRICT_OPTIONS = ["-X", "dev", "-X", "warn_default_encoding", "-W", "error", "-bb"]


@pytest.fixture(autouse=True)
def remove_equivalent_environment_variables(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


def compare_with_untraced(options, target, directory, **process_options):
    untraced = run_process([sys.executable, *options, *target], directory, check=True, **process_options)
    traced = run_process([sys.executable, *options, "-m", "fitprobe", "run", *target], directory, **process_options)
    assert (traced.returncode, traced.stdout) == (0, untraced.stdout), traced.stderr
    assert "Warning" not in traced.stderr and "failed" not in traced.stderr
    return get_json_report("report", directory / "trace.bin")


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("-m fitprobe run -O", ""),
        ("-OOumfitprobe -b", "-OOu"),
        ("-bWerror -X dev bin/fitprobe -s", "-bWerror -X dev"),
        ("-W -m --check-hash-based-pycs never -c -u", "-W -m --check-hash-based-pycs never"),
        ("-s -- -O", "-s"),
        ("-u - -O", "-u"),
    ],
)
def test_parse_stops_at_the_program(command_line, expected):
    assert parse_interpreter_options(["python", *command_line.split()]) == expected.split()


@pytest.mark.parametrize("options", ["-O -u -B -b -s -P -X utf8", "-OO", "-I", "-E", " ".join(STRICT_OPTIONS)])
def test_options_reach_the_job_and_its_leak_is_found(tmp_path, options):
    report = compare_with_untraced(options.split(), [PROGRAM, "leak"], tmp_path)
    [finding] = report["findings"]
    assert (report["script"], finding["retainer"]) == (PROGRAM.name, "retained[*]")
    assert finding["location"]["line"] == 11


@pytest.mark.parametrize(("option", "target"), [("-E", "-m application"), ("-E", "application"), ("-I", "application")])
def test_module_and_directory_run_when_pythonpath_is_ignored(tmp_path, option, target):
    (tmp_path / "application").mkdir()
    shutil.copy(PROGRAM, tmp_path / "application/__main__.py")
    report = compare_with_untraced([option], target.split(), tmp_path)
    assert report["complete"] and report["script"] == "application"


def test_job_is_traced_without_the_site_module(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(PROGRAM.parents[2]), *sys.path])}
    assert compare_with_untraced(["-S"], [PROGRAM, "leak"], tmp_path, env=environment)["verdict"] == "leak"


@pytest.mark.parametrize(
    "arguments",
    ["report TRACE", "report TRACE -o out.html", "report TRACE -o out.md", "diff TRACE TRACE", "watch TRACE"],
)
def test_command_issues_no_warning_in_development_mode(tmp_path, arguments):
    shutil.copy(PROGRAM.parents[1] / "traces/v1.bin", tmp_path / "TRACE")
    result = run_process([sys.executable, "-X", "dev", "-W", "error", "-m", "fitprobe", *arguments.split()], tmp_path)
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
