"""The hooks that measure a step are invisible to `torch.compile`."""

import pytest
from support.jobs import ERROR_WARNING, run_program


@pytest.mark.requires("torch")
def test_compiled_training_has_same_weights_graphs_and_warnings(tmp_path):
    traced, untraced = (run_program(tmp_path, "compiled_torch_training.py", mode) for mode in ("traced", "untraced"))
    assert ERROR_WARNING not in traced.stderr
    assert traced.results == untraced.results
