"""Ownership hooks attribute objects that only native code refers to."""

import ctypes

import numpy as np
import pytest
from support.heaps import Heap, allocate_array, approximate_bytes
from support.jobs import run_program

from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.tracefile.schema import ObjectRole, RootKind
from fitprobe.units import MB


class Owner:
    pass


class Resource:
    def __init__(self):
        self.data = allocate_array(3)


@pytest.fixture
def native_resource():
    """Create a `Resource` whose only reference is one that the garbage collector cannot see."""
    address = ctypes.c_void_p(id(resource := Resource()))
    ctypes.pythonapi.Py_IncRef(address)
    del resource
    yield
    ctypes.pythonapi.Py_DecRef(address)


def find_resource_owners(view):
    resources = view.graph.select_nodes_by_type([cls is Resource for cls in view.graph.types])
    return resources, np.flatnonzero(view.has_role(ObjectRole.TAPE))


def test_object_without_hook_is_attributed_to_native_code(native_resource):
    retainer = Heap(owner=Owner()).take()["<held by native code> Resource"]
    assert (retainer.bytes, retainer.origin) == (approximate_bytes(3 * MB), RootKind.NATIVE)


def test_hook_attributes_object_to_its_owner(native_resource):
    registry = TypeRegistry(roles={Owner: ObjectRole.TAPE}, ownership_hooks=[find_resource_owners])
    retainers = Heap(registry, owner=Owner()).take()
    assert retainers["owner"].bytes == approximate_bytes(3 * MB)
    assert "<held by native code> Resource" not in retainers


@pytest.mark.requires("tensorflow")
def test_gradient_tape_owns_the_tensors_that_it_recorded(tmp_path):
    assert run_program(tmp_path, "tape_ownership.py").results == {
        "with_hook": {
            "tape": approximate_bytes(8 * MB),
            "large_tape": approximate_bytes(24 * MB),
            "active_tape": approximate_bytes(2 * MB),
            "empty_tape": approximate_bytes(0),
            "<held by native code> EagerTensor": approximate_bytes(40 * MB),
        },
        "without_hook": approximate_bytes(0),
        "compiled": approximate_bytes(8 * MB),
        "gradients": [2.0, 1e6],
    }
