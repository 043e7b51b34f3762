"""Each example is diagnosed with the cause that it is named after."""

import shutil
from pathlib import Path

import pytest
from support.jobs import run_program

pytestmark = pytest.mark.requires("tensorflow")

EXAMPLES = Path(__file__).parent.parent / "examples"
CAUSES = [path.stem for path in sorted(EXAMPLES.glob("*.py")) if path.stem != "healthy"]
MAX_LEDGER_ERROR_FRACTION = 0.25


def run_example(directory, name):
    """Run a copy named job.py, so that the file name in the report cannot match the name of the cause."""
    return run_program(directory, shutil.copy(EXAMPLES / f"{name}.py", directory / "job.py"))


@pytest.mark.parametrize("name", CAUSES)
def test_example_is_diagnosed_with_its_cause_and_line(name, tmp_path):
    job = run_example(tmp_path, name)
    finding, report = job.finding, job.report
    assert finding["cause"] == name.replace("_", "-"), job.stderr
    assert finding["location"]["line"] in job.expected_lines, job.stderr
    assert 100e6 < finding["bytes"] < 220e6, job.stderr
    assert report["verdict"] == ("clean" if name == "input_copies" else "leak")
    # The ledger always sums to the growth: an undercount becomes unexplained bytes, an overcount a negative entry.
    max_error_bytes = MAX_LEDGER_ERROR_FRACTION * report["growth_bytes"]
    assert report["unexplained_bytes"] <= max_error_bytes, report["ledger"]
    assert min(entry["bytes"] for entry in report["ledger"]) >= -max_error_bytes, report["ledger"]
    assert finding["cause"] in job.stderr
    assert not [note for note in report["notes"] if "failed" in note]


def test_healthy_example_prints_short_clean_report(tmp_path):
    job = run_example(tmp_path, "healthy")
    assert (job.report["verdict"], job.report["findings"]) == ("clean", [])
    assert len(job.stderr.splitlines()) < 15
