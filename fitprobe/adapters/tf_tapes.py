"""Finds the tensors that each gradient tape holds in C++, where the garbage collector cannot follow."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle
from operator import attrgetter
from types import FunctionType
from typing import Any

import numpy as np
from tensorflow.python import pywrap_tfe
from tensorflow.python.framework import ops

from fitprobe.heap import atomic
from fitprobe.heap.addresses import IntArray
from fitprobe.heap.heap_view import HeapView
from fitprobe.heap.introspection import is_instance
from fitprobe.tracefile.schema import MemoryKind, ObjectRole, RootKind

# The closures that `tf.function` and `tf.custom_gradient` pass to the active tapes, and to nothing else.
_BACKWARD_FUNCTION_NAMES = ("_backward_function_wrapper", "actual_grad_fn")


def find_tape_tensors(view: HeapView) -> tuple[IntArray, IntArray]:
    """Return the natively held tensors that a tape has recorded or saved for an op, and that tape for each."""
    has_python_root = view.has_origin(*(kind for kind in RootKind if kind is not RootKind.NATIVE))
    tapes = np.flatnonzero(view.has_role(ObjectRole.TAPE) & has_python_root)
    is_tensor = view.has_memory_kind(MemoryKind.TENSOR, MemoryKind.WEIGHT_TENSOR) & view.has_origin(RootKind.NATIVE)
    nodes = np.flatnonzero(is_tensor).tolist() if tapes.size else []
    objects = view.graph.objects
    node_by_address = {id(objects[node]): node for node in nodes if is_instance(objects[node], ops.EagerTensor)}
    tensors = sorted((objects[node] for node in node_by_address.values()), key=attrgetter("_id"))
    recording_tapes = dict(_iterate_recording_tapes(view, tapes, tensors)) if tensors else {}
    tape_by_address = dict(recording_tapes)
    # An op's backward function also holds the inputs that the tape does not watch, such as a batch.
    addresses_by_root = defaultdict(list)
    for address, node in node_by_address.items():
        addresses_by_root[view.forest.get_path(node)[0]].append(address)
    tuple_groups = atomic.group_addresses_by_tuple(set(node_by_address)) if recording_tapes else []
    for addresses in (*tuple_groups, *addresses_by_root.values()):
        if owners := [recording_tapes[address] for address in addresses if address in recording_tapes]:
            for address in addresses:
                tape_by_address.setdefault(address, owners[0])
    # Some tape holds each backward function, and TensorFlow does not tell which.
    backward_roots = [root for root in addresses_by_root if _is_backward_function(objects[root])]
    for root, tape in zip(backward_roots, cycle(tapes.tolist())):
        for address in addresses_by_root[root]:
            tape_by_address.setdefault(address, tape)
    owned_nodes = [node_by_address[address] for address in tape_by_address]
    return np.array(owned_nodes, np.intp), np.array(list(tape_by_address.values()), np.intp)


def _iterate_recording_tapes(view: HeapView, tapes: IntArray, tensors: list[Any]) -> Iterator[tuple[int, int]]:
    """Yield the address of each of `tensors` that one of `tapes` has recorded, and the node of that tape.

    TensorFlow answers only for this thread's active tapes, so each inactive tape is activated while no op runs.
    """
    graph = view.graph
    handles = view.find_nodes([id(getattr(tape, "_tape", None)) for tape in graph.iterate_objects(tapes)])
    handles = handles[np.isin(view.forest.parent[handles], tapes)]
    is_active = graph.count_external_references(handles) > 0  # a thread's set of active tapes refers to it
    active_addresses = set(map(id, _select_recorded_tensors(tensors)))
    for owner in view.forest.parent[handles[is_active]][:1].tolist():
        yield from ((address, owner) for address in active_addresses)
    tensors = [tensor for tensor in tensors if id(tensor) not in active_addresses]
    for handle in handles[~is_active].tolist():
        try:
            pywrap_tfe.TFE_Py_TapeSetAdd(graph.objects[handle])
            recorded_tensors = _select_recorded_tensors(tensors)
        finally:
            pywrap_tfe.TFE_Py_TapeSetRemove(graph.objects[handle])
        yield from ((id(tensor), int(view.forest.parent[handle])) for tensor in recorded_tensors)


def _select_recorded_tensors(tensors: list[Any]) -> list[Any]:
    """Return the `tensors` that an active tape has recorded. Bisects, since a query tells only whether any was."""
    if not tensors or not pywrap_tfe.TFE_Py_TapeSetShouldRecordBackprop(tensors):
        return []
    if len(tensors) == 1:
        return tensors
    middle = len(tensors) // 2
    return _select_recorded_tensors(tensors[:middle]) + _select_recorded_tensors(tensors[middle:])


def _is_backward_function(obj: object) -> bool:
    return type(obj) is FunctionType and obj.__code__.co_name in _BACKWARD_FUNCTION_NAMES
