"""The roles and memory kinds of PyTorch's objects."""

import pytest
from support.heaps import approximate_bytes
from support.jobs import run_program

from fitprobe.units import MB

pytestmark = pytest.mark.requires("torch")


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    return run_program(tmp_path_factory.mktemp("torch"), "torch_objects.py").results


def test_only_outermost_module_is_a_model(roots):
    assert roots["old_models"]["roles"] == {"model": 3}
    assert roots["old_models"]["variable"] == approximate_bytes(3 * MB)


def test_optimizer_state_is_variables_and_other_attributes_are_tensors(roots):
    assert roots["optimizer"]["roles"] == {"optimizer": 1}
    # The weight, its gradient and two moments.
    assert roots["optimizer"]["variable"] == approximate_bytes(4 * MB)
    assert roots["optimizer"]["tensor"] == approximate_bytes(3 * MB)


def test_type_registry_does_not_keep_an_autograd_graph_alive(roots):
    assert roots["is_graph_freed"]


@pytest.mark.parametrize(("layout", "megabytes"), [("csr", 3), ("csc", 3), ("bsr", 1), ("bsc", 1)])
def test_compressed_sparse_tensor_has_its_values_and_indices(roots, layout, megabytes):
    assert roots[layout]["tensor"] >= megabytes * MB
    assert roots[layout]["tensor"] <= 2 * megabytes * MB  # the indices can be a view of a COO index matrix
