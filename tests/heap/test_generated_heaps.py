"""Traversals of generated pure-Python heaps, with pympler and objgraph as independent oracles."""

import gc
from contextlib import contextmanager

import objgraph
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from pympler.asizeof import asizeof
from support.heaps import Heap

from fitprobe.heap.heap_view import HeapView
from fitprobe.heap.sizes import ALIGNMENT_BYTES
from fitprobe.heap.spanning_forest import UNREACHED
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.runtime.gc_control import pause_collector
from fitprobe.runtime.user_code import UserCodeClassifier

NODE_COUNT = 6
MAX_NODES = 10**6


class NodeTable(list):
    """Keeps unreachable nodes alive. Both traversals are configured to ignore it."""


class Slotted:
    __slots__ = ("payload",)

    def __init__(self, payload):
        self.payload = payload


NODE_TYPES = [list, dict]  # `asizeof` does not follow the items of a deque or of a list subclass
PAYLOAD_FACTORIES = {
    "bytes": lambda length: bytes(100 * length),
    "string": lambda length: "x" * (100 * length),
    "floats": lambda length: [index + 0.5 for index in range(length)],
    "strings": lambda length: {str(index).zfill(30) for index in range(length)},
    "tuples": lambda length: [(index + 0.5, index + 0.25) for index in range(length)],
    "table": lambda length: {str(index).zfill(30): bytearray(50) for index in range(length)},
    "duplicates": lambda length: [bytes(50 * length)] * length,
}

node_indexes = st.integers(0, NODE_COUNT - 1)
edge_lists = st.lists(st.tuples(node_indexes, node_indexes), min_size=4, max_size=14)
type_lists = st.lists(st.sampled_from(NODE_TYPES), min_size=NODE_COUNT, max_size=NODE_COUNT)
payload_lists = st.lists(
    st.tuples(st.sampled_from(list(PAYLOAD_FACTORIES)), st.integers(1000, 3000)),
    min_size=NODE_COUNT,
    max_size=NODE_COUNT,
)
# Each example takes a snapshot, so shrinking a failure would take minutes.
seeded = settings(
    max_examples=20, derandomize=True, database=None, deadline=None, phases=[Phase.explicit, Phase.generate]
)


def add_reference(node, target):
    if type(node) is dict:
        node[len(node)] = target
    else:
        node.append(target)


def build_nodes(node_types, edges, payloads=()):
    nodes = NodeTable(node_type() for node_type in node_types)
    for source, target in edges:
        add_reference(nodes[source], nodes[target])
    for node, (name, length) in zip(nodes, payloads, strict=False):
        add_reference(node, PAYLOAD_FACTORIES[name](length))
    return nodes


def measure_path_lengths(nodes):
    """Return the number of objects on the spanning forest's path from `nodes[0]` to each node, or None."""
    registry = TypeRegistry(global_state_types=[NodeTable])
    with pause_collector():
        view = HeapView.traverse_heap(UserCodeClassifier(), registry, {"root": nodes[0]}, max_nodes=MAX_NODES)
        return [
            None if index < 0 or view.forest.parent[index] == UNREACHED else len(view.forest.get_path(index))
            for index in map(view.graph.find_node, map(id, nodes))
        ]


def find_chain_length(nodes, target):
    chain = objgraph.find_backref_chain(target, lambda obj: obj is nodes[0], NODE_COUNT, extra_ignore=[id(nodes)])
    return len(chain) if chain[0] is nodes[0] else None


@contextmanager
def freeze_heap():
    """Exclude existing objects from the collection and the referrer scans that each objgraph search runs."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@seeded
@given(node_types=type_lists, edges=edge_lists, payloads=payload_lists)
def test_retainer_size_matches_asizeof(node_types, edges, payloads):
    heap = Heap(root=build_nodes(node_types, edges, payloads)[0])
    size_bytes = heap.take(max_nodes=MAX_NODES)["root"].bytes
    assert size_bytes == pytest.approx(asizeof(heap.roots["root"], align=ALIGNMENT_BYTES), rel=0.02)


def test_slotted_instance_exceeds_asizeof_by_at_most_two_words():
    """A snapshot adds one word per reference, here the slot and the class, which the basic size already includes."""
    instance_count = 2000
    heap = Heap(root=[Slotted(index + 0.5) for index in range(instance_count)])
    size_bytes = heap.take(max_nodes=MAX_NODES)["root"].bytes
    assert 0 <= size_bytes - asizeof(heap.roots["root"], align=ALIGNMENT_BYTES) <= 16 * instance_count


@seeded
@given(node_types=type_lists, edges=edge_lists)
@example(node_types=[list] * NODE_COUNT, edges=[(0, 1), (1, 2), (2, 3), (3, 4), (1, 4), (5, 0)])
def test_reachability_and_path_length_match_objgraph(node_types, edges):
    with freeze_heap():
        nodes = build_nodes(node_types, edges)
        expected = [find_chain_length(nodes, target) for target in nodes]
    assert measure_path_lengths(nodes) == expected
