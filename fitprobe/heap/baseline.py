"""The baseline: library objects that later snapshots need not traverse again.

Most of a heap is small objects that libraries created on import. The first snapshot adds them to the baseline. From
then on their bytes are not counted, and only a full scan follows their references. A container stays in the baseline
only while its length is unchanged.
"""

from collections import OrderedDict, defaultdict, deque

import numpy as np

from fitprobe.heap.addresses import HEADER_BYTES, AddressIndex, BoolArray, IntArray, get_addresses, read_fields
from fitprobe.heap.atomic import Batch
from fitprobe.heap.graph import GraphBuilder
from fitprobe.heap.heap_view import HeapView
from fitprobe.heap.memory_budget import LARGE_NODE_BYTES
from fitprobe.heap.retainers import MIN_RETAINER_BYTES
from fitprobe.heap.sizes import measure_sizes
from fitprobe.heap.spanning_forest import ROOT, ROOT_KINDS, sum_subtrees
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.tracefile.schema import RootKind
from fitprobe.units import KB

MIN_LARGE_SUBTREE_BYTES = 256 * KB  # a subtree of this size, and the path to it, stay out of the baseline
MIN_LONG_CONTAINER_EDGES = 4_000  # such a container enters the baseline at any size, if all that it owns does
MAX_SMALL_NODES = 1_000

# In each of these, the first field after the header counts the entries.
_CONTAINER_TYPE_ADDRESSES = get_addresses([dict, defaultdict, OrderedDict, list, set, deque])
_LIBRARY_ORIGINS = [ROOT_KINDS.index(RootKind.LIBRARY), ROOT_KINDS.index(RootKind.NATIVE)]


def _compute_keys(addresses: IntArray, type_addresses: IntArray) -> IntArray:
    """Combine address, type and length. The caller must keep the containers alive."""
    keys = addresses.astype(np.int64, copy=False) ^ (type_addresses.astype(np.int64, copy=False) << 20)
    containers = np.flatnonzero(np.isin(type_addresses, _CONTAINER_TYPE_ADDRESSES))
    keys[containers] += read_fields(addresses[containers], HEADER_BYTES).astype(np.int64) << 40
    return keys


def _find_long_containers(view: HeapView, is_in_baseline: BoolArray) -> IntArray:
    """Return the long containers of libraries that own only baseline objects."""
    graph, parent = view.graph, view.forest.parent
    nodes = np.flatnonzero(np.diff(graph.offsets) >= MIN_LONG_CONTAINER_EDGES)
    is_container = np.isin(get_addresses(graph.types)[graph.type_indexes[nodes]], _CONTAINER_TYPE_ADDRESSES)
    is_library_object = np.isin(view.forest.origin[nodes], _LIBRARY_ORIGINS)
    return nodes[is_container & is_library_object & ~np.isin(nodes, parent[~is_in_baseline])]


class BaselineIndex:
    def __init__(self) -> None:
        self._index: AddressIndex | None = None
        self._is_in_baseline: BoolArray = np.zeros(1, bool)  # per entry of `_index`; the last is for absent keys

    def __bool__(self) -> bool:
        return self._index is not None

    def __call__(self, addresses: IntArray, type_addresses: IntArray) -> BoolArray:
        return self._is_in_baseline[self._find_indexes(_compute_keys(addresses, type_addresses))]

    def update_baseline(self, view: HeapView) -> BoolArray:
        """Return the mask of baseline nodes after a full scan.

        The first call adds the small library objects to the baseline. Later calls evict those that no longer qualify.
        """
        keys = self._compute_node_keys(view, slice(None))
        was_in_baseline = self._is_in_baseline[self._find_indexes(keys)]
        is_relevant = (
            view.forest_builder.is_user_type[view.graph.type_indexes] | (view.sizes.role >= 0)
        ) & ~was_in_baseline
        node_bytes = np.where(was_in_baseline, 0, view.sizes.bytes)
        node_bytes[is_relevant] = MIN_LARGE_SUBTREE_BYTES
        is_in_baseline = (sum_subtrees(view.forest.parent, node_bytes) < MIN_LARGE_SUBTREE_BYTES) & np.isin(
            view.forest.origin, _LIBRARY_ORIGINS
        )
        # A new array at a reused address is indistinguishable from the old one.
        is_in_baseline[list(view.graph.arrays)] = False
        if view.graph.multiplicities is not None:  # the next sample may have other items
            is_in_baseline &= view.graph.multiplicities == 1
        if self:
            self._evict_nodes(view, np.flatnonzero(was_in_baseline & ~is_in_baseline))
            return is_in_baseline & was_in_baseline
        is_in_baseline[_find_long_containers(view, is_in_baseline)] = True
        self._index = AddressIndex(int(is_in_baseline.sum()))
        self._index.add_keys(keys[is_in_baseline])
        self._is_in_baseline = np.arange(self._index.size + 1) < self._index.size
        return is_in_baseline

    def evict_reused_addresses(self, view: HeapView, registry: TypeRegistry) -> bool:
        """Evict new objects that reuse a baseline address, and return whether `view` lacks a retainer's bytes for that.

        A new list often gets the address of a freed one. It is detected by having no referrer in a library.
        A container that the user reaches is evicted regardless, since its referrers may be skipped new objects too.
        """
        graph = view.graph
        nodes = np.flatnonzero(graph.is_skipped & graph.is_collectable & ~np.isin(view.forest.origin, _LIBRARY_ORIGINS))
        root_reference_counts = np.bincount(
            [root.node for root in view.roots.named if root.origin.is_user_reachable], minlength=graph.size
        )
        is_container = np.array([cls is list or cls is dict or cls is set for cls in graph.types])[
            graph.type_indexes[nodes]
        ]
        is_user_container = is_container & (view.forest.origin[nodes] == ROOT_KINDS.index(RootKind.USER))
        reused_nodes = nodes[
            is_user_container | (graph.count_external_references(nodes) <= root_reference_counts[nodes])
        ]
        self._evict_nodes(view, reused_nodes)
        # A path that starts at no root leads to the profiler's own objects, which no retainer covers.
        job_nodes = [
            node for node in reused_nodes.tolist() if view.forest.parent[view.forest.get_path(node)[0]] == ROOT
        ]
        return bool(job_nodes) and self._may_be_large([graph.objects[node] for node in job_nodes], registry)

    def _may_be_large(self, objects: list[object], registry: TypeRegistry) -> bool:
        builder = GraphBuilder(self, max_bytes=MAX_SMALL_NODES * LARGE_NODE_BYTES)
        builder.add_batch(Batch(objects))
        graph = builder.build_graph()
        size_bytes = int(measure_sizes(graph, registry).bytes[~graph.is_skipped].sum())
        return graph.is_truncated or size_bytes >= MIN_RETAINER_BYTES

    def _evict_nodes(self, view: HeapView, nodes: IntArray) -> None:
        self._is_in_baseline[self._find_indexes(self._compute_node_keys(view, nodes))] = False

    def _find_indexes(self, keys: IntArray) -> IntArray:
        return np.full(len(keys), -1, np.int8) if self._index is None else self._index.find_keys(keys)

    @staticmethod
    def _compute_node_keys(view: HeapView, nodes: IntArray | slice) -> IntArray:
        graph = view.graph
        return _compute_keys(graph.addresses[nodes], get_addresses(graph.types)[graph.type_indexes[nodes]])
