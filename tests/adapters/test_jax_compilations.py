"""The listener for `jax.jit` compilations."""

import pytest
from support.jobs import run_program

from fitprobe.tracefile.labels import ArgumentChange, ChangeKind
from fitprobe.tracefile.reader import read_trace
from fitprobe.tracefile.schema import Function


@pytest.mark.requires("jax")
def test_recompilations_are_recorded_with_names_from_source_code(tmp_path):
    job = run_program(tmp_path, "jit_recompilation.py", env={"NAME": "jane_doe"})
    assert "fitprobe failed" not in job.stderr
    function = read_trace(job.trace).get_records(Function)[-1]
    assert (function.name, function.traces) == ("scale_batch", 10)
    assert ArgumentChange("batch", ChangeKind.SHAPE) in function.changing
    assert b"jane_doe" not in job.trace.read_bytes()
