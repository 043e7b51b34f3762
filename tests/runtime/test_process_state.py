"""A traced block restores the process-wide state, and preserves the settings of the job."""

import pytest
from support.jobs import ERROR_WARNING, needs_linux, run_program

pytestmark = needs_linux


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_program(tmp_path_factory.mktemp("global_settings"), "global_settings.py")


def test_hooks_collector_settings_and_switch_interval_are_restored(job):
    assert job.results["changes"] == []


def test_global_random_generators_are_not_advanced(job):
    assert job.results["random_values"] == job.results["expected_random_values"]


def test_warning_filters_are_preserved(job):
    assert job.results["has_initial_filters"]
    assert job.results["catch_all_filters"] == []


def test_error_warning_filter_causes_no_internal_error(job):
    assert ERROR_WARNING not in job.stderr
