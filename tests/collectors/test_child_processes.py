"""The private pages of child processes."""

import pytest
from support.jobs import needs_linux, run_program


@needs_linux
def test_copied_pages_are_measured_without_time_budget(tmp_path):
    finding = run_program(tmp_path, "copy_on_write.py").finding
    assert (finding["cause"], finding["bytes"]) == ("worker-processes", pytest.approx(150e6, rel=0.25))
