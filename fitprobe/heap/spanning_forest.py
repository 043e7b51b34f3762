"""Assigns each object one owner: its predecessor on the preferred path from a root."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType

import numpy as np

from fitprobe.heap import introspection
from fitprobe.heap.addresses import BoolArray, IntArray, take_chunked
from fitprobe.heap.graph import Graph
from fitprobe.heap.roots import Root, Roots
from fitprobe.heap.search import find_strong_components, search_breadth_first
from fitprobe.heap.sizes import OBJECT_ROLES
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.runtime.source_names import redact_code_name
from fitprobe.tracefile.edges import Edge, EdgeKind
from fitprobe.tracefile.schema import ObjectRole, RootKind

ROOT_KINDS = list(RootKind)
ROOT, UNREACHED = -1, -2
_ROOT_EDGE_KINDS = {
    RootKind.GARBAGE: EdgeKind.GARBAGE,
    RootKind.NATIVE: EdgeKind.NATIVE_OBJECT,
    RootKind.LIBRARY: EdgeKind.LIBRARY_OBJECT,
}


@dataclass(frozen=True)
class SpanningForest:
    parent: IntArray  # a node, ROOT or UNREACHED
    origin: IntArray  # index in ROOT_KINDS; -1 when unreached
    roots: list[Root]  # the roots to which their node is attributed

    def get_path(self, node: int, max_edges: int = 2**31) -> list[int]:
        """Return the nodes from the root, or from the ancestor `max_edges` above, down to `node`."""
        path = [node]
        while (parent := int(self.parent[path[-1]])) >= 0 and len(path) <= max_edges:
            path.append(parent)
        return path[::-1]


def sum_subtrees(parent: IntArray, values: IntArray) -> IntArray:
    """Return the subtree sums of `values`. Pointer doubling takes 20 passes for a depth of one million."""
    sums = values.astype(np.int64)
    for nodes, ancestors in _iterate_doubling_steps(parent):
        np.add.at(sums, ancestors, take_chunked(sums, nodes))
    return sums


def propagate_marks(parent: IntArray, marks: IntArray) -> IntArray:
    """Return, for each node, the mark of its nearest marked ancestor, itself included; -1 is no mark."""
    marks = marks.copy()
    for nodes, ancestors in _iterate_doubling_steps(np.where(marks >= 0, ROOT, parent)):
        marks[nodes] = np.maximum(marks[nodes], marks[ancestors])
    return marks


def _iterate_doubling_steps(parent: IntArray) -> Iterator[tuple[IntArray, IntArray]]:
    ancestor_by_node = parent.copy()
    nodes: IntArray = np.flatnonzero(ancestor_by_node >= 0).astype(np.int32)
    while nodes.size:
        ancestors = ancestor_by_node[nodes]
        yield nodes, ancestors
        ancestor_by_node[nodes] = next_ancestors = ancestor_by_node[ancestors]
        nodes = nodes[next_ancestors >= 0]


class SpanningForestBuilder:
    """Builds spanning forests of one graph."""

    def __init__(self, graph: Graph, roots: Roots, registry: TypeRegistry) -> None:
        self._graph, self._roots = graph, roots
        self.is_user_type = np.array(
            [introspection.get_module_name(cls) in roots.user_modules for cls in graph.types], bool
        )
        self._is_global_state = self._mark_global_state(registry)
        names = ((node, dict.get(graph.objects[node], "__name__")) for node in roots.namespaces)
        self.profiler_namespaces = [node for node, name in names if introspection.is_profiler_module(name)]

    def build_from_roots(self, excluded_node: int | None = None) -> SpanningForest:
        """Return the forest rooted at frames and modules. User paths never pass through global library state."""
        size = self._graph.size
        forest = SpanningForest(np.full(size, UNREACHED, np.int32), np.full(size, -1, np.int8), [])
        is_excluded = np.zeros(size, bool)
        if excluded_node is not None:
            is_excluded[excluded_node] = True
        is_excluded[self.profiler_namespaces] = True
        for origin in (RootKind.USER, RootKind.LIBRARY_CALL, RootKind.LIBRARY):
            roots = [root for root in self._roots.named if root.origin is origin]
            self._extend_forest(
                forest, roots, is_excluded if origin is RootKind.LIBRARY else is_excluded | self._is_global_state
            )
        # Last, so that the profiler's modules own only the objects that no other root reaches.
        is_excluded[self.profiler_namespaces] = False
        namespaces = set(self.profiler_namespaces)
        self._extend_forest(forest, [root for root in roots if root.node in namespaces], is_excluded)
        return forest

    def add_unrooted_nodes(self, forest: SpanningForest, roles: IntArray) -> None:
        """Add the unreached nodes, which reference counts classify as held by native code or as garbage."""
        graph = self._graph
        # Paths from user roots stop at library state, such as a class that a library has created, even if only they
        # lead to it. It is not garbage.
        edges = np.flatnonzero(take_chunked(self._is_global_state & (forest.parent == UNREACHED), graph.targets))
        library_state = np.unique(graph.targets[edges[forest.parent[graph.get_edge_sources(edges)] != UNREACHED]])
        self._extend_forest(
            forest, self._create_roots_by_type(library_state, RootKind.LIBRARY), np.zeros(graph.size, bool)
        )
        unrooted = np.flatnonzero((forest.parent == UNREACHED) & graph.is_collectable)
        natively_held = unrooted[graph.count_external_references(unrooted) > 0]
        self._extend_forest(
            forest, self._create_roots_by_type(natively_held, RootKind.NATIVE), np.zeros(graph.size, bool)
        )
        self._extend_forest(
            forest,
            self._create_roots_by_type(self._find_cycle_heads(forest, roles), RootKind.GARBAGE),
            np.zeros(graph.size, bool),
        )

    def _extend_forest(self, forest: SpanningForest, roots: list[Root], is_blocked: BoolArray) -> None:
        graph = self._graph
        is_blocked = is_blocked | (forest.parent != UNREACHED)
        root_by_node = {root.node: root for root in reversed(roots)}
        starts = np.array([root.node for root in roots], np.int32)
        starts = starts[~is_blocked[starts]]
        if not starts.size:
            return
        reached = search_breadth_first(graph.offsets, graph.targets, starts, is_blocked, forest.parent)
        forest.parent[starts] = ROOT
        forest.origin[reached] = ROOT_KINDS.index(roots[0].origin)
        forest.roots.extend(root_by_node[node] for node in dict.fromkeys(starts.tolist()))

    def _mark_global_state(self, registry: TypeRegistry) -> BoolArray:
        graph, bases = self._graph, (ModuleType, *registry.global_state_types)
        is_global_state = np.zeros(graph.size, bool)
        is_global_state[self._roots.namespaces] = True
        has_global_base = [any(type.__subclasscheck__(base, cls) for base in bases) for cls in graph.types]
        is_global_state[graph.select_nodes_by_type(has_global_base)] = True
        class_nodes = graph.select_nodes_by_type([issubclass(cls, type) for cls in graph.types])
        is_global_state[class_nodes] = True
        class_nodes = class_nodes[~graph.is_skipped[class_nodes]]
        modules = map(introspection.get_module_name, graph.get_objects(class_nodes))
        is_global_state[class_nodes] = [module not in self._roots.user_modules for module in modules]
        return is_global_state

    def _find_cycle_heads(self, forest: SpanningForest, roles: IntArray) -> IntArray:
        """Return the most recognizable member of each unreached cycle that no other object refers to."""
        graph = self._graph
        nodes = np.flatnonzero(forest.parent == UNREACHED)
        if not nodes.size:
            return nodes
        edges = np.flatnonzero(take_chunked(forest.parent == UNREACHED, graph.targets))
        sources, targets = (
            np.searchsorted(nodes, graph.get_edge_sources(edges)),
            np.searchsorted(nodes, graph.targets[edges]),
        )
        offsets = np.searchsorted(sources, np.arange(len(nodes) + 1))
        components = find_strong_components(offsets, targets)
        has_incoming_edge = np.zeros(len(nodes), bool)
        has_incoming_edge[components[targets[components[sources] != components[targets]]]] = True
        is_builtin = np.array([introspection.get_module_name(cls) == "builtins" for cls in graph.types], bool)
        type_indexes = graph.type_indexes[nodes]
        priority = (
            4 * (roles[nodes] == OBJECT_ROLES.index(ObjectRole.MODEL))
            + 2 * (self.is_user_type[type_indexes] | (roles[nodes] >= 0) | self._is_user_function(nodes))
            + ~is_builtin[type_indexes]
        )
        # Ties are broken by type name, so that a cycle has the same head in every snapshot.
        distinct_indexes, inverse = np.unique(type_indexes, return_inverse=True)
        type_names = [introspection.get_type_name(graph.types[index]) for index in distinct_indexes.tolist()]
        type_name_rank = np.argsort(np.argsort(type_names))[inverse]
        ranked = np.lexsort((type_name_rank, -np.bincount(targets, minlength=len(nodes)), -priority))
        # An unowned node outside any cycle was released by another thread during the traversal.
        is_cycle = np.zeros(len(nodes), bool)
        is_cycle[components[targets[components[sources] == components[targets]]]] = True
        ranked = ranked[(is_cycle & ~has_incoming_edge)[components[ranked]]]
        return np.asarray(nodes[ranked[np.unique(components[ranked], return_index=True)[1]]])

    def _is_user_function(self, nodes: IntArray) -> BoolArray:
        is_selected = np.array([cls is FunctionType for cls in self._graph.types], bool)[
            self._graph.type_indexes[nodes]
        ]
        modules = [function.__module__ for function in self._graph.get_objects(nodes[is_selected])]
        is_selected[is_selected] = [type(name) is str and name in self._roots.user_modules for name in modules]
        return is_selected

    def _create_roots_by_type(self, nodes: IntArray, origin: RootKind) -> list[Root]:
        edge_kind = _ROOT_EDGE_KINDS[origin]
        type_indexes = self._graph.type_indexes[nodes].tolist()
        edges = {
            index: Edge(edge_kind, introspection.get_type_name(self._graph.types[index])) for index in set(type_indexes)
        }
        roots = [
            Root(edges[type_index], node, origin) for node, type_index in zip(nodes.tolist(), type_indexes, strict=True)
        ]
        for index in np.flatnonzero(self._is_user_function(nodes)).tolist():
            code = self._graph.objects[roots[index].node].__code__
            roots[index] = Root(Edge(edge_kind, redact_code_name(code.co_name, code)), roots[index].node, origin)
        return roots
