"""No trace or report contains a secret, wherever the job stores it."""

import json
import subprocess
import sys

import pytest
from support.jobs import ERROR_WARNING, PROGRAMS, run_program

LOCATIONS = (
    "string",
    "array",
    "tensor",
    "dict key",
    "attribute",
    "key of an attribute dict",
    "global",
    "argument",
    "keyword",
    "environment",
    "command line",
    "source line",
    "comment",
    "long string",
    "exception",
    "mark",
    "model name",
    "function name",
    "dtype field",
)
SOURCE_SECRETS = {
    "source line": "jane_doe_source_line",
    "comment": "jane_doe_comment",
    "long string": "jane_doe_long_string",
}
# Numbered by letter: a mark name would keep any word that is also a string literal of the program.
SECRETS = {location: f"jane_doe_{chr(ord('A') + index)}" for index, location in enumerate(LOCATIONS)} | SOURCE_SECRETS


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    environment = {
        "SECRETS": json.dumps(SECRETS),
        "RANK": SECRETS["environment"],
        "TF_CONFIG": json.dumps({"task": {"type": SECRETS["environment"], "index": 0}}),
    }
    return run_program(tmp_path_factory.mktemp("secrets"), "secret_values.py", env=environment)


@pytest.fixture(scope="module")
def outputs(job):
    command = [sys.executable, "-m", "fitprobe", "report", job.trace, "--format"]
    formats = ("terminal", "json", "html", "markdown")
    reports = {name: subprocess.run([*command, name], capture_output=True, check=True).stdout for name in formats}
    return {"trace": job.trace.read_bytes(), "stderr": job.stderr.encode(), **reports}


def test_program_contains_exactly_the_source_code_secrets():
    source = (PROGRAMS / "secret_values.py").read_text("utf-8")
    assert {location: secret for location, secret in SECRETS.items() if secret in source} == SOURCE_SECRETS


@pytest.mark.parametrize("location", LOCATIONS)
@pytest.mark.requires("tensorflow")
def test_secret_is_in_no_output(outputs, location):
    encoded_secrets = [SECRETS[location].encode(encoding) for encoding in ("ascii", "utf-32-le")]
    assert [name for name, output in outputs.items() if any(secret in output for secret in encoded_secrets)] == []


@pytest.mark.requires("tensorflow")
def test_source_lines_and_retainers_of_secrets_are_recorded(job, outputs):
    assert ERROR_WARNING not in job.stderr
    source_lines = b'lines.append((allocate_array(), ["..."]))', b"long_text.append(allocate_array())"
    for expected in (*source_lines, b"namespace"):
        assert expected in outputs["trace"]
    assert "round 3" in [point["boundary"] for point in job.report["timeline"]]


@pytest.mark.requires("tensorflow")
def test_session_report_equals_json_report_after_exception(job):
    assert job.results["report"] == job.report
