"""The `dev` script, the README's commands and the `--require` option."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support.synthetic import read_documented_blocks, run_process

PROJECT = Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(os.name != "posix", reason="requires a POSIX shell")


def run_dev_script(venv, *arguments, **environment):
    return run_process(
        [PROJECT / "dev", *arguments], PROJECT, env={**os.environ, "FITPROBE_VENV": str(venv), **environment}
    )


def test_ci_runs_the_test_command_of_the_readme():
    run_command, test_command = (block.strip() for block in read_documented_blocks("../README.md", "sh")[:2])
    assert run_command == "./dev python examples/python_objects.py"
    assert test_command in (PROJECT / ".ci/run").read_text().splitlines()


def test_dev_names_the_supported_versions_when_path_has_none(tmp_path):
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
    (tmp_path / "python3.14").symlink_to(shutil.which("false"))  # like the shim of a version that is not selected
    result = run_dev_script(tmp_path / "venv", "python", PATH=str(tmp_path))
    assert result.returncode == 2 and "found no Python 3.11 to 3.14" in result.stderr
    assert not (tmp_path / "venv").exists()


def test_dev_does_not_replace_an_unsupported_environment(tmp_path):
    (tmp_path / "pyvenv.cfg").write_text("version = 3.10.0")
    result = run_dev_script(tmp_path, "python")
    assert result.returncode == 2 and "delete it" in result.stderr
    assert os.listdir(tmp_path) == ["pyvenv.cfg"]


def test_dev_reuses_an_installed_environment_and_returns_the_exit_status(tmp_path):
    run_process([sys.executable, "-m", "venv", "--without-pip", tmp_path], None, check=True)
    (tmp_path / "installed-from").write_text(f"{PROJECT}\n{(PROJECT / 'pyproject.toml').read_text()}")
    result = run_dev_script(tmp_path, "python", "-c", "import sys; print(sys.prefix); sys.exit(7)")
    assert (result.returncode, result.stdout, result.stderr) == (7, f"{tmp_path}\n", "")


def test_require_option_stops_pytest_when_the_module_is_absent():
    result = run_process([sys.executable, "-m", "pytest", "--collect-only", "--require", "absent_module"], PROJECT)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR and "not installed: absent_module" in result.stderr
