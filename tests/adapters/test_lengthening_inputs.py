"""A variable whose one tensor becomes larger is no container."""

import pytest
from support.jobs import run_program


@pytest.mark.requires("torch")
def test_growing_tensor_gets_its_assignment_and_a_remedy_for_its_shape(tmp_path):
    job = run_program(tmp_path, "lengthening_inputs.py")
    assert job.finding["location"]["line"] in job.expected_lines
    assert job.finding["remedy"].startswith("Bound the shape of `inputs`")
