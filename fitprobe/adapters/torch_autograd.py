"""Reads the tensors that an autograd graph has saved for the backward pass."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch

from fitprobe.heap.introspection import is_instance

NodeOwners = dict[int, tuple[Any, int]]
"""Per autograd node id: the node, and the address of the first tensor that reached it in this snapshot.

Losses that are summed share most of their graphs, and a snapshot may measure one tensor twice.
"""


def list_graph_nodes(tensor: Any, node_owners: NodeOwners) -> list[Any]:
    """Return the nodes of the graph of `tensor` that no other tensor has reached first."""
    nodes, owner, visited = [], id(tensor), set()
    pending = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and id(node) not in visited and node_owners.setdefault(id(node), (node, owner))[1] == owner:
            visited.add(id(node))
            nodes.append(node)
            pending += [next_node for next_node, _ in node.next_functions]
    return nodes


def iterate_saved_tensors(nodes: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each node with each tensor that it has saved."""
    for node in nodes:
        node_type: type = type(node)
        for name in _list_saved_attributes(node_type):
            try:
                slots = getattr(node, name)
            except RuntimeError:  # a backward pass has freed it
                continue
            # Read the packed value: unpacking would run the user's hooks, or recompute a checkpoint.
            packed_values = (getattr(slot, "data", None) for slot in (slots if type(slots) is tuple else [slots]))
            yield from ((node, value) for value in packed_values if is_instance(value, torch.Tensor))


@lru_cache(maxsize=1024)
def _list_saved_attributes(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]
