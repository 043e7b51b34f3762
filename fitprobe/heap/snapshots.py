"""Takes heap snapshots whose retainer ids are stable, so that successive snapshots can be compared."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
from msgspec.structs import replace

from fitprobe.heap import introspection
from fitprobe.heap.addresses import IntArray
from fitprobe.heap.baseline import BaselineIndex
from fitprobe.heap.heap_view import HeapView
from fitprobe.heap.library_containers import ContainerProbe, create_probe, find_defining_library
from fitprobe.heap.memory_budget import UNLIMITED_BYTES
from fitprobe.heap.resize_guard import delay_array_resize
from fitprobe.heap.retainers import Group, RetainerTreeBuilder
from fitprobe.heap.sampling import HeapSampler
from fitprobe.heap.spanning_forest import ROOT_KINDS, UNREACHED, sum_subtrees
from fitprobe.heap.type_registry import TypeRegistry
from fitprobe.runtime.gc_control import pause_collector
from fitprobe.runtime.libraries import describe_module
from fitprobe.runtime.source_names import redact_code_name
from fitprobe.runtime.user_code import UserCodeClassifier
from fitprobe.tracefile.edges import ANY_ITEM, Cycle, CycleLink, Edge, EdgeKind, format_path
from fitprobe.tracefile.schema import Retainer, RootKind
from fitprobe.units import KB, MB

MIN_TYPE_BYTES = 10 * KB
MAX_OTHER_PATHS = 3
MAX_PROBES = 4
MAX_HIDDEN_EDGES = 2  # between an object and its attribute: its dictionary, or a closure cell
MAX_INCREMENTAL_ATTEMPTS = 3
MIN_SIGNIFICANT_BYTES = MB


@dataclass(frozen=True)
class HeapSummary:
    objects: int
    types: tuple[tuple[str, int, int], ...]
    retainers: list[Retainer]
    grown: list[int]  # indexes of the retainers that have grown since the previous snapshot
    is_truncated: bool
    is_full_heap: bool
    probes: dict[int, ContainerProbe]  # by retainer id, for the library containers that have grown


class Snapshotter:
    def __init__(self, classifier: UserCodeClassifier, extra_roots: Callable[[], Mapping[str, object]] = dict) -> None:
        self._classifier, self._get_extra_roots = classifier, extra_roots
        self._baseline = BaselineIndex()
        self._new_ids = itertools.count()
        self._id_by_path: dict[tuple[int, Edge], int] = {}
        self._id_by_object: dict[tuple[int, int], int] = {}
        self._previous: dict[int, Retainer] | None = None
        self._unrooted_bytes = 0
        self._needs_full_scan = False
        self._library_fields_by_id: dict[int, dict[str, Any]] = {}
        self._other_paths_by_id: dict[int, tuple[str, ...]] = {}

    def take_snapshot(
        self,
        registry: TypeRegistry,
        *,
        full_scan: bool = False,
        max_nodes: int | None = None,
        max_bytes: int = UNLIMITED_BYTES,
        create_sampler: Callable[[], HeapSampler | None] = lambda: None,
    ) -> HeapSummary:
        """Summarize the full heap or, with `max_nodes`, the objects reachable from user globals and active frames.

        A full-heap snapshot skips the baseline unless `full_scan` is set. With a sampler,
        the bytes and counts under long containers are then estimates.
        """
        with pause_collector(), delay_array_resize():
            for _ in range(MAX_INCREMENTAL_ATTEMPTS if self._baseline and not full_scan and not max_nodes else 0):
                if heap_summary := self._try_snapshot(
                    registry, None, UNLIMITED_BYTES, create_sampler(), is_incremental=True
                ):
                    return heap_summary
                if self._needs_full_scan:
                    break
            heap_summary = self._try_snapshot(registry, max_nodes, max_bytes, create_sampler(), is_incremental=False)
            assert heap_summary is not None
            return heap_summary

    def _try_snapshot(
        self,
        registry: TypeRegistry,
        max_nodes: int | None,
        max_bytes: int,
        sampler: HeapSampler | None,
        *,
        is_incremental: bool,
    ) -> HeapSummary | None:
        """Return None if the snapshot is incremental and the baseline proves to be out of date."""
        view = HeapView.traverse_heap(
            self._classifier,
            registry,
            self._get_extra_roots(),
            should_skip=self._baseline if is_incremental else None,
            max_nodes=max_nodes,
            max_bytes=max_bytes,
            sampler=sampler,
        )
        parent = view.forest.parent
        _detach_profiler_objects(view)

        self._needs_full_scan = False
        if is_incremental and self._baseline.evict_reused_addresses(view, registry):
            return None
        is_excluded = view.graph.is_skipped if is_incremental or max_nodes else self._baseline.update_baseline(view)
        node_bytes = np.where(is_excluded | (parent == UNREACHED), 0, view.sizes.bytes)
        subtree_bytes = sum_subtrees(parent, node_bytes)

        unrooted_bytes = int(node_bytes[view.forest.origin == ROOT_KINDS.index(RootKind.NATIVE)].sum())
        if not is_incremental and not max_nodes:
            self._unrooted_bytes = unrooted_bytes
        elif unrooted_bytes > 2 * self._unrooted_bytes + 4 * MB:
            self._needs_full_scan = True  # a baseline object has new referents, and only a full scan finds which
            return None

        tree_builder = RetainerTreeBuilder(view, node_bytes, subtree_bytes)
        groups = tree_builder.build_groups()
        retainers, covered = tree_builder.build_retainers(groups, self._assign_ids(view, groups))
        grown_indexes = [index for index, retainer in enumerate(retainers) if self._has_grown(retainer)]
        for index, retainer in enumerate(retainers):
            if retainer.parent < 0 and retainer.origin is RootKind.GARBAGE and retainer.bytes >= MIN_SIGNIFICANT_BYTES:
                retainers[index] = replace(
                    retainer, cycle=describe_cycle(view, tree_builder.get_largest_member(groups[index]))
                )
        self._add_other_paths(view, subtree_bytes, groups, retainers, grown_indexes)
        # A worker would copy the pages of the libraries' classes.
        is_worker = sampler is not None and sampler.limits_pages
        probes = {} if is_worker else self._add_libraries(view, tree_builder, groups, retainers, grown_indexes)
        self._previous = {retainer.id: retainer for retainer in retainers}
        types = _summarize_types(view, covered, node_bytes)
        return HeapSummary(
            view.graph.size, types, retainers, grown_indexes, view.graph.is_truncated, not max_nodes, probes
        )

    def _assign_ids(self, view: HeapView, groups: list[Group]) -> list[int]:
        """Return the retainer id of each group.

        A path keeps its id. So does an object that is reached by a new path, for example from a loader thread.
        """
        ids: list[int] = []
        id_by_object = {}
        for group in groups:
            path = (ids[group.parent] if group.parent >= 0 else -1, group.edge)
            single_node = int(group.members[0]) if len(group.members) == 1 and not _is_ambiguous(group.edge) else None
            object_key = (
                None
                if single_node is None
                else (int(view.graph.addresses[single_node]), id(view.get_type(single_node)))
            )
            previous_ids = (self._id_by_path.get(path), self._id_by_object.get(object_key) if object_key else None)
            unused_ids = [
                retainer_id for retainer_id in previous_ids if retainer_id is not None and retainer_id not in ids
            ]
            ids.append(unused_ids[0] if unused_ids else next(self._new_ids))
            self._id_by_path[path] = ids[-1]
            if object_key:
                id_by_object[object_key] = ids[-1]
        self._id_by_object = id_by_object
        return ids

    def _has_grown(self, retainer: Retainer) -> bool:
        if self._previous is None:
            return False
        previous = self._previous.get(retainer.id)
        if (
            previous
            and retainer.origin is RootKind.USER
            and retainer.edge == ANY_ITEM
            and retainer.count > previous.count
        ):
            return True  # regardless of size: a few retained blocks can pin a whole malloc heap
        return retainer.bytes - (previous.bytes if previous else 0) >= max(
            MIN_SIGNIFICANT_BYTES / 8, retainer.bytes / 50
        )

    def _add_libraries(
        self,
        view: HeapView,
        tree_builder: RetainerTreeBuilder,
        groups: list[Group],
        retainers: list[Retainer],
        grown_indexes: list[int],
    ) -> dict[int, ContainerProbe]:
        """Set `defined_in` on the retainers that have grown. Return probes for the largest that gain entries."""
        probes: dict[int, ContainerProbe] = {}
        container_indexes = {
            groups[index].parent
            for index in grown_indexes
            if groups[index].edge == ANY_ITEM and retainers[index].count > self._get_previous_count(retainers[index])
        }
        for index in grown_indexes:
            group, retainer_id = groups[index], retainers[index].id
            node = tree_builder.get_largest_member(group)
            if group.parent < 0 and group.origin is RootKind.LIBRARY_CALL:
                root = next(root for root in view.forest.roots if root.node == node)
                location = self._classifier.build_location(*root.caller) if root.caller else None
                self._library_fields_by_id[retainer_id] = {"defined_in": root.library, "stored_at": location}
            elif group.parent < 0 and group.edge.kind not in (EdgeKind.GLOBAL, EdgeKind.LOCAL):
                is_module = group.edge.kind is EdgeKind.MODULE
                package = group.edge.name.partition(".")[0] if is_module else retainers[index].type_package
                library = describe_module(package)
                self._library_fields_by_id[retainer_id] = {"defined_in": library and replace(library, file="")}
            elif group.parent >= 0 and group.edge.kind is EdgeKind.ATTRIBUTE:
                ancestors = np.array(view.forest.get_path(node, MAX_HIDDEN_EDGES + 1)[:-1])
                owner = int(next(iter(ancestors[np.isin(ancestors, groups[group.parent].members)][::-1]), -1))
                if owner >= 0 and (library := find_defining_library(view, owner, group.edge.name)):
                    self._library_fields_by_id[retainer_id] = {"defined_in": library}
                    has_descendants = any(other.parent == index for other in groups)
                    is_probed = (index in container_indexes or not has_descendants) and len(probes) < MAX_PROBES
                    is_single = retainers[index].count <= self._get_previous_count(retainers[index])
                    if is_probed and is_single and (probe := create_probe(view, owner, group.edge.name)):
                        probes[retainer_id] = probe
            elif group.edge.kind is EdgeKind.INTERNAL and (
                library := describe_module(retainers[group.parent].type_package)
            ):
                self._library_fields_by_id[retainer_id] = {"defined_in": replace(library, file="")}
        for index, retainer in enumerate(retainers):
            retainers[index] = replace(retainer, **self._library_fields_by_id.get(retainer.id, {}))
        return probes

    def _get_previous_count(self, retainer: Retainer) -> int:
        previous = (self._previous or {}).get(retainer.id)
        return previous.count if previous else 0

    def _add_other_paths(
        self,
        view: HeapView,
        subtree_bytes: IntArray,
        groups: list[Group],
        retainers: list[Retainer],
        grown_indexes: list[int],
    ) -> None:
        """Set `also_held_by` where items would outlive their container.

        Only the largest growing container is checked, and each container only once.
        """
        for index in grown_indexes:
            group, retainer_id = groups[index], retainers[index].id
            is_container = group.edge == ANY_ITEM and len(group.members) > 2 and len(groups[group.parent].members) == 1
            if is_container and group.origin is not RootKind.GARBAGE and group.bytes >= 4 * MIN_SIGNIFICANT_BYTES:
                if retainer_id not in self._other_paths_by_id:
                    self._other_paths_by_id[retainer_id] = _find_other_paths(
                        view, subtree_bytes, group, int(groups[group.parent].members[0])
                    )
                break
        for index, retainer in enumerate(retainers):
            if other_paths := self._other_paths_by_id.get(retainer.id):
                retainers[index] = replace(retainer, also_held_by=other_paths)


def _detach_profiler_objects(view: HeapView) -> None:
    """Remove from the forest the profiler's instances and module globals, so that no retainer covers what they own."""
    module_names = map(introspection.get_module_name, view.graph.types)
    instances = view.graph.select_nodes_by_type(list(map(introspection.is_profiler_module, module_names)))
    view.forest.parent[instances] = view.forest.parent[view.forest_builder.profiler_namespaces] = UNREACHED
    view.forest.roots[:] = [root for root in view.forest.roots if view.forest.parent[root.node] != UNREACHED]


def _find_other_paths(view: HeapView, subtree_bytes: IntArray, group: Group, container: int) -> tuple[str, ...]:
    forest = view.forest_builder.build_from_roots(excluded_node=container)
    surviving_node_bytes = np.where(forest.parent != UNREACHED, view.sizes.bytes * (subtree_bytes > 0), 0)
    surviving_subtree_bytes = sum_subtrees(view.forest.parent, surviving_node_bytes)
    if surviving_subtree_bytes[group.members].sum() * group.scale < 0.6 * group.bytes:
        return ()
    node = int(group.members[surviving_subtree_bytes[group.members].argmax()])
    while forest.parent[node] == UNREACHED:
        children = np.flatnonzero(view.forest.parent == node)
        node = int(children[surviving_subtree_bytes[children].argmax()])
    referrer_paths = view.find_referrer_paths(node, forest, MAX_OTHER_PATHS + 1)
    paths = [[edge for edge, _ in path] for _, path in referrer_paths]
    item_paths = [path for path in paths if any(map(_is_ambiguous, path))]
    return tuple(map(format_path, (item_paths or paths)[:MAX_OTHER_PATHS]))


def _is_ambiguous(edge: Edge) -> bool:
    """Return whether `edge` stands for any of several references."""
    return edge in (ANY_ITEM, Edge(EdgeKind.GLOBAL, module=edge.module))


def describe_cycle(view: HeapView, head: int) -> Cycle | None:
    referrers = view.graph.get_edge_sources(np.flatnonzero(view.graph.targets == head)[:200])
    paths = [path for path in map(view.forest.get_path, referrers.tolist()) if path[0] == head]
    if not paths:
        return None
    obj = view.graph.objects[head]
    code = obj.__code__ if type(obj) is FunctionType else None
    name = redact_code_name(code.co_name, code) if code else view.get_type_name(head)
    links = []
    for edge, node in view.list_edges([*min(paths, key=len), head]):
        is_builtin = introspection.get_module_name(view.get_type(node)) == "builtins"
        links.append(CycleLink(edge, name if node == head else "" if is_builtin else view.get_type_name(node)))
    return Cycle(name, tuple(links))


def _summarize_types(view: HeapView, nodes: IntArray, node_bytes: IntArray) -> tuple[tuple[str, int, int], ...]:
    """Return a (name, count, bytes) row for each type name with at least `MIN_TYPE_BYTES`, largest first.

    The number of rows is unlimited: a type that is missing from an earlier snapshot counts in full as growth.
    """
    type_indexes = view.graph.type_indexes[nodes]
    multiplicities = None if view.graph.multiplicities is None else view.graph.multiplicities[nodes]
    counts, sizes = np.bincount(type_indexes, multiplicities), np.bincount(type_indexes, node_bytes[nodes])
    count_by_name, bytes_by_name = Counter[str](), Counter[str]()
    for index in np.flatnonzero(counts).tolist():
        name = introspection.get_qualified_name(view.graph.types[index])
        count_by_name[name] += round(counts[index])
        bytes_by_name[name] += int(sizes[index])
    rows = ((name, count_by_name[name], size_bytes) for name, size_bytes in bytes_by_name.most_common())
    return tuple(row for row in rows if row[2] >= MIN_TYPE_BYTES)
