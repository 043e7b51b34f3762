"""The `fitprobe` marker. These tests also run under pytest 6.2."""

import sys

import pytest
from support.jobs import PROGRAMS
from support.synthetic import get_expected_location, get_json_report, read_documented_blocks

pytest_plugins = ["pytester"]

CASES = PROGRAMS / "pytest_marker_cases.py"


@pytest.fixture
def temporary_directory(pytester, monkeypatch):
    directory = pytester.mkdir("temporary")
    monkeypatch.setenv("TMPDIR", str(directory))
    return directory


@pytest.fixture
def run_case(pytester, temporary_directory):
    """A function that runs one test of CASES in a subprocess, checks its outcome and returns pytest's output."""
    pytester.makepyfile(**{CASES.stem: CASES.read_text()})

    def run_named_case(name, **expected_outcomes):
        result = pytester.runpytest_subprocess("--strict-markers", f"{CASES.name}::{name}")
        result.assert_outcomes(**expected_outcomes)
        return result.stdout.str()

    return run_named_case


def test_healthy_test_passes_and_keeps_trace_at_requested_path(run_case, pytester):
    run_case("test_healthy", passed=1)
    assert get_json_report("report", pytester.path / "healthy.bin")["verdict"] == "clean"


def test_growth_within_limit_passes_and_deletes_temporary_trace(run_case, temporary_directory):
    run_case("test_leaking_within_limit", passed=1)
    assert not list(temporary_directory.glob("*.bin"))


def test_leaking_test_fails_with_finding_and_keeps_trace(run_case, temporary_directory):
    output = run_case("test_leaking", failed=1)
    [trace_path] = temporary_directory.glob("*.bin")
    for expected in ("over the limit of 1.0 MB per round", "kept[*]", get_expected_location(CASES), str(trace_path)):
        assert expected in output


def test_inconclusive_test_fails_and_keeps_trace(run_case, temporary_directory):
    assert "too short" in run_case("test_one_round", failed=1)
    assert len(list(temporary_directory.glob("*.bin"))) == 1


def test_raising_test_keeps_its_failure_and_deletes_temporary_trace(run_case, temporary_directory):
    output = run_case("test_raising", failed=1)
    assert "KeyError: 'original failure'" in output and "too short" not in output
    assert not list(temporary_directory.glob("*.bin"))


def test_exception_of_marked_test_is_recorded_in_trace(run_case, pytester):
    output = run_case("test_out_of_memory", failed=1)
    report = get_json_report("report", pytester.path / "out_of_memory.bin")
    assert "MemoryError" in output and "MemoryError" in report["ending"]
    assert report["verdict"] != "clean"
    assert report["largest_holders"][0]["bytes"] == pytest.approx(50_000_000, rel=0.05)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("test_invalid_limit", "such as 50MB"), ("test_missing_limit", "): missing 1 required positional argument")],
)
def test_invalid_marker_fails_with_usage_message(run_case, name, expected):
    assert expected in run_case(name, failed=1)


def test_plugin_import_loads_no_large_library(pytester):
    result = pytester.run(sys.executable, "-c", "import sys, fitprobe.pytest_plugin; print(*sys.modules)")
    modules = set(result.stdout.str().split())
    assert "fitprobe.pytest_plugin" in modules
    assert not {"numpy", "scipy", "rich", "matplotlib", "jinja2", "humanize", "tensorflow"} & modules


@pytest.mark.requires("tensorflow")
def test_documented_example_passes(pytester):
    [example] = read_documented_blocks("ci.md", "python")
    pytester.runpytest_subprocess(pytester.makepyfile(test_memory=example)).assert_outcomes(passed=1)
