"""The adapters use private framework names, which any release may change.

`tests/programs/private_api_*.py` have one check per name, stating the behaviour that the adapter relies on.
"""

import os

import pytest
from support.jobs import run_program

BACKEND = os.environ.get("KERAS_BACKEND", "tensorflow")


@pytest.mark.parametrize(
    "library",
    [
        *(pytest.param(name, marks=pytest.mark.requires(name)) for name in ("tensorflow", "jax", "torch")),
        pytest.param("keras", marks=pytest.mark.requires("keras", BACKEND)),
    ],
)
def test_framework_provides_private_names_used_by_adapters(tmp_path, library):
    results = run_program(tmp_path, f"private_api_{library}.py").results
    assert results
    assert {check: result for check, result in results.items() if result is not True} == {}
