"""Runs a training script in a subprocess and reads its report through the command line."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

EXPECTED_LINE_MARKER = "# the line to change"
PROGRAMS = Path(__file__).parents[1] / "programs"
ERROR_WARNING = "Training goes on."  # the suffix of the warning about an internal profiler error
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONDONTWRITEBYTECODE": "1"}

needs_monitoring = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses glibc, fork and memray")


@dataclass
class Job:
    script: Path
    directory: Path
    status: int
    stdout: str
    stderr: str
    trace_name: str = "trace.bin"

    @property
    def trace(self):
        return self.directory / self.trace_name

    @cached_property
    def report(self):
        command = [sys.executable, "-m", "fitprobe", "report", self.trace, "--format", "json"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    @property
    def finding(self):
        assert self.report["findings"], self.stdout + self.stderr
        return self.report["findings"][0]

    @property
    def expected_lines(self):
        return [
            line_number
            for line_number, line in enumerate(self.script.read_text().splitlines(), 1)
            if EXPECTED_LINE_MARKER in line
        ]

    @property
    def results(self):
        """The value that the program printed with `print("RESULTS", json.dumps(...))`."""
        line = next(line for line in self.stdout.splitlines() if line.startswith("RESULTS "))
        return json.loads(line.removeprefix("RESULTS "))


def run_program(directory, program, *arguments, env=None, status=0, timeout=240):
    """Run `program`, a path or a name in tests/programs, in `directory`. `status=None` accepts any exit status."""
    directory.mkdir(parents=True, exist_ok=True)
    result = subprocess.run(
        [sys.executable, PROGRAMS / program, *map(str, arguments)],
        cwd=directory,
        env=os.environ | QUIET | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return Job(PROGRAMS / program, directory, result.returncode, result.stdout, result.stderr)
