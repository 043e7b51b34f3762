"""The result of one heap traversal: the graph, the sizes, the spanning forest and the paths through it.

A view refers to the objects that it describes, so it must be released before the traced program resumes.
"""

import importlib
from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from fitprobe.heap import atomic, introspection
from fitprobe.heap.addresses import BoolArray, IntArray, is_member
from fitprobe.heap.bounded_containers import iterate_cache_entries
from fitprobe.heap.edges import HIDDEN_EDGE, EdgeLabels, LabelCache
from fitprobe.heap.graph import Graph, GraphBuilder, SkipPredicate
from fitprobe.heap.memory_budget import UNLIMITED_BYTES
from fitprobe.heap.roots import Roots, add_roots
from fitprobe.heap.sampling import HeapSampler
from fitprobe.heap.sizes import MEMORY_KINDS, OBJECT_ROLES, measure_sizes
from fitprobe.heap.spanning_forest import ROOT, ROOT_KINDS, UNREACHED, SpanningForest, SpanningForestBuilder
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.edges import Edge, EdgeKind, format_path
from fitprobe.tracefile.schema import MemoryKind, ObjectRole, RootKind

MAX_PATH_EDGES = 24
MAX_PARTIAL_TRAVERSAL_DEPTH = 400


def _has_type(target_type_addresses: list[int], addresses: IntArray, type_addresses: IntArray) -> BoolArray:
    return is_member(type_addresses, np.array(target_type_addresses, np.intp))


class HeapView:
    def __init__(self, graph: Graph, roots: Roots, registry: TypeRegistry, *, is_full_heap: bool) -> None:
        self.graph, self.roots, self.is_full_heap = graph, roots, is_full_heap
        for inspect_graph in registry.graph_hooks:
            inspect_graph(graph, roots)
        self.sizes = measure_sizes(graph, registry)
        for classify_nodes in registry.classification_hooks:
            classify_nodes(self)
        self.forest_builder = SpanningForestBuilder(graph, roots, registry)
        self.forest = self.forest_builder.build_from_roots()
        if is_full_heap:
            self.forest_builder.add_unrooted_nodes(self.forest, self.sizes.role)
            for find_owners in registry.ownership_hooks:
                self._set_owners(*find_owners(self))
        for entries, dictionary in iterate_cache_entries(graph, self.forest.parent):
            self.forest.parent[entries] = dictionary
        self._merge_inner_models()
        self._label_cache: LabelCache = {}

    @classmethod
    def traverse_heap(
        cls,
        classifier: UserCodeClassifier,
        registry: TypeRegistry,
        extra_roots: Mapping[str, object],
        *,
        should_skip: SkipPredicate | None = None,
        max_nodes: int | None = None,
        max_bytes: int = UNLIMITED_BYTES,
        sampler: HeapSampler | None = None,
    ) -> "HeapView":
        """Traverse the full heap or, if `max_nodes` is set, the objects reachable from user globals and active frames.

        Those are a small part of the heap, and include no garbage.
        """
        if not max_nodes:  # its objects would otherwise be growth in the next snapshot
            importlib.import_module("scipy.sparse.csgraph")
        tracked_objects = [] if max_nodes else atomic.list_tracked_objects(should_skip)
        if sampler:
            tracked_objects = sampler.exclude_sampled_items(tracked_objects, registry.size_functions)
        if max_nodes:
            is_global_state = partial(_has_type, list(map(id, registry.global_state_types)))
            builder = GraphBuilder(is_global_state, 0, max_nodes, MAX_PARTIAL_TRAVERSAL_DEPTH, max_bytes, sampler)
        else:  # all nodes of a chain are known at the start, unless they are tuples
            builder = GraphBuilder(should_skip, 3 * len(tracked_objects), sampler=sampler)
        roots = add_roots(builder, classifier, extra_roots, registry.library_roots, include_libraries=not max_nodes)
        builder.add_batch(atomic.Batch(tracked_objects))
        del tracked_objects
        graph = builder.build_graph()
        del builder
        return cls(graph, roots, registry, is_full_heap=not max_nodes)

    def get_type(self, node: int) -> type:
        return self.graph.types[int(self.graph.type_indexes[node])]

    def get_type_name(self, node: int) -> str:
        return introspection.get_type_name(self.get_type(node))

    def select_instances(self, base: type) -> IntArray:
        """Return the nodes of the instances of `base`, except those that the traversal skipped."""
        nodes = self.graph.select_nodes_by_type([type.__subclasscheck__(base, cls) for cls in self.graph.types])
        return nodes[~self.graph.is_skipped[nodes]]

    def find_nodes(self, addresses: list[int]) -> IntArray:
        return np.flatnonzero(is_member(self.graph.addresses, np.array(addresses, np.intp)))

    def has_role(self, role: ObjectRole) -> BoolArray:
        return np.asarray(self.sizes.role == OBJECT_ROLES.index(role))

    def has_memory_kind(self, *kinds: MemoryKind) -> BoolArray:
        return np.isin(self.sizes.kind, [MEMORY_KINDS.index(kind) for kind in kinds])

    def set_memory_kind(self, nodes: list[int], kind: MemoryKind) -> None:
        self.sizes.kind[nodes] = MEMORY_KINDS.index(kind)

    def has_origin(self, *origins: RootKind) -> BoolArray:
        """Return the mask of nodes whose root is of one of `origins`. An unreached node has no root."""
        return np.isin(self.forest.origin, [ROOT_KINDS.index(origin) for origin in origins])

    def is_namespace(self, node: int) -> bool:
        return node in self._namespaces

    def get_edge_labels(self, node: int) -> EdgeLabels:
        is_view = node in self.graph.arrays and self.graph.arrays[node].base_type is not None
        return EdgeLabels(
            self.graph.objects[node], self._label_cache, is_namespace=self.is_namespace(node), is_view=is_view
        )

    def get_edge_label(self, labels: EdgeLabels, target: int) -> Edge:
        return labels.get_label(int(self.graph.addresses[target]), self.get_type(target))

    def list_edges(self, path: list[int]) -> list[tuple[Edge, int]]:
        """Return the label and the target node of each visible edge along `path`."""
        edges: list[tuple[Edge, int]] = []
        labels = self.get_edge_labels(path[0])
        for node in path[1:]:
            if len(edges) == MAX_PATH_EDGES:
                return [*edges, (Edge(EdgeKind.OMITTED), path[-1])]
            if (edge := self.get_edge_label(labels, node)) != HIDDEN_EDGE:
                edges.append((edge, node))
                labels = self.get_edge_labels(node)
        return edges

    def _list_rooted_edges(self, path: list[int], forest: SpanningForest) -> list[tuple[Edge, int]]:
        root = next(root for root in forest.roots if root.node == path[0])
        return [(root.edge, path[0]), *self.list_edges(path)]

    def find_referrer_paths(
        self, target: int, forest: SpanningForest, max_paths: int
    ) -> list[tuple[RootKind, list[tuple[Edge, int]]]]:
        """Return distinct paths to `target`, those from user roots first. `forest` must have been built without it."""
        paths_by_text: dict[str, tuple[RootKind, list[tuple[Edge, int]]]] = {
            str(root.edge): (root.origin, [(root.edge, target)])
            for root in self.roots.named
            if root.node == target and root.origin is not RootKind.LIBRARY
        }
        is_root_variable = bool(paths_by_text)
        referrers = np.unique(self.graph.get_edge_sources(np.flatnonzero(self.graph.targets == target)))
        referrers = referrers[forest.parent[referrers] != UNREACHED]
        for referrer in referrers[np.argsort(forest.origin[referrers], kind="stable")][: 8 * max_paths].tolist():
            if is_root_variable and referrer in self._namespaces and forest.parent[referrer] == ROOT:
                continue
            path = self._list_rooted_edges([*forest.get_path(referrer), target], forest)
            paths_by_text.setdefault(format_path(edge for edge, _ in path), (ROOT_KINDS[forest.origin[referrer]], path))
        return sorted(paths_by_text.values(), key=lambda entry: (ROOT_KINDS.index(entry[0]), len(entry[1])))[:max_paths]

    @cached_property
    def _namespaces(self) -> frozenset[int]:
        return frozenset(self.roots.namespaces)

    def _merge_inner_models(self) -> None:
        """Clear the role of a model that a model of another class delegates to, so that the pair counts as one."""
        role, model_role = self.sizes.role, OBJECT_ROLES.index(ObjectRole.MODEL)
        for node in np.flatnonzero(role == model_role).tolist():
            ancestors = self.forest.get_path(node, 2)[:-1]
            if any(
                role[ancestor] == model_role and self.get_type(ancestor) is not self.get_type(node)
                for ancestor in ancestors
            ):
                role[node] = -1

    def _set_owners(self, nodes: IntArray, owners: IntArray) -> None:
        """Make each of `nodes` a child of the corresponding node of `owners` in the spanning forest."""
        if not nodes.size:
            return
        forest = self.forest
        forest.parent[nodes] = owners
        forest.origin[nodes] = forest.origin[owners]
        forest.roots[:] = [root for root in forest.roots if forest.parent[root.node] == ROOT]
