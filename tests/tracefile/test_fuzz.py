"""Any input produces a clear error or a partial report."""

import os
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.synthetic import run_process

from fitprobe.analysis.growth_limit import GrowthLimit, parse_limit
from fitprobe.units import format_bytes

fast_settings = settings(max_examples=200, derandomize=True, database=None, deadline=None)
BYTES_PER_UNIT = {"B": 1, "bytes": 1, "kB": 10**3, "KiB": 2**10, "mb": 10**6, "MiB": 2**20, "G": 10**9, "TiB": 2**40}
LIMIT_LIKE = st.lists(st.sampled_from([*"0159.,-e /\nkKMgTiıİKBb٣²", "bytes", " per ", "epoch", "9" * 15])).map("".join)  # noqa: RUF001


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory that is enforced")
def test_corrupted_traces_cause_no_traceback_within_resource_limits(tmp_path):
    python_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": python_path}
    result = run_process([sys.executable, "-m", "support.fuzzing", "0", "100"], tmp_path, env=environment)
    assert result.returncode == 0, result.stdout[-20:] + result.stderr


@fast_settings
@given(st.text() | LIMIT_LIKE)
def test_parse_limit_accepts_text_or_raises_one_line_error(text):
    try:
        parse_limit(text)
    except ValueError as error:
        assert re.fullmatch(r".* such as 50MB.*", str(error))


@fast_settings
@given(
    st.integers(0, 4000),
    st.sampled_from(list(BYTES_PER_UNIT)),
    st.sampled_from(["", " "]),
    st.sampled_from([("", ""), ("/epoch", "epoch"), (" / fit", "fit"), (" per gradient step", "gradient step")]),
)
def test_parse_limit_returns_generated_size_and_step(quarter_count, unit, separator, suffix_and_step):
    number, (suffix, step) = quarter_count / 4, suffix_and_step
    expected = GrowthLimit(round(number * BYTES_PER_UNIT[unit]), step)
    assert parse_limit(f"{number:g}{separator}{unit}{suffix}") == expected


@fast_settings
@given(st.integers(0, 2**50))
def test_parse_limit_accepts_formatted_size(size_bytes):
    assert parse_limit(format_bytes(size_bytes)).bytes == pytest.approx(size_bytes, rel=0.05)
