"""The line and counter tracers, on the event source of the running Python version."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parents[1] / "programs" / "line_tracers.py"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses glibc")


def run_scenario(name):
    return json.loads(subprocess.check_output([sys.executable, PROGRAM, name], timeout=120))


@pytest.mark.parametrize(
    ("scenario", "expected_source"),
    [
        ("after_exception", "call_and_leak(raise_error)"),
        ("after_yield", "next(generator), leak_block()"),
        ("with_polling_thread", "leak_block()"),
        pytest.param(
            "existing_thread",
            "leak_block()",
            marks=pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring"),
        ),
    ],
)
def test_counter_tracer_attributes_growth_to_allocating_line(scenario, expected_source):
    assert run_scenario(scenario) == {"source": expected_source, "blocks": pytest.approx(20, rel=0.25)}


def test_consecutive_line_tracers_are_exclusive_and_record_their_own_targets():
    assert run_scenario("consecutive_targets") == [[[], True, True], [["first"], True, True], [["second"], True, True]]


def test_line_tracer_records_single_line_loop_that_is_already_running():
    assert run_scenario("running_comprehension") is True
