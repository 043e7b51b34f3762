"""Collapses the spanning forest into a small tree of retainer paths with their sizes."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from fitprobe.heap import introspection
from fitprobe.heap.addresses import CHUNK_LENGTH, AddressIndex, IntArray
from fitprobe.heap.bounded_containers import get_capacity
from fitprobe.heap.edges import HIDDEN_EDGE, EdgeLabels
from fitprobe.heap.heap_view import HeapView
from fitprobe.heap.sizes import MEMORY_KINDS, OBJECT_ROLES
from fitprobe.heap.spanning_forest import ROOT, propagate_marks
from fitprobe.runtime.libraries import describe_module
from fitprobe.tracefile.edges import ANY_ITEM, Edge, EdgeKind
from fitprobe.tracefile.labels import ContentKind, ContentLabel
from fitprobe.tracefile.schema import Content, MemoryKind, ObjectRole, Retainer, RootKind
from fitprobe.units import KB, MB

MAX_RETAINERS = 250
MAX_DEPTH = 14
MAX_CONTENT_BUCKETS = 1_000
MIN_RETAINER_BYTES = 16 * KB
MIN_HANDLE_BYTES = KB
MIN_DESCRIBED_BYTES = MB
MAX_EXPANDED_MEMBERS = 100  # only this many members of a larger group are expanded, and the result is scaled

_OPAQUE_ROLES = (ObjectRole.GRAPH, ObjectRole.FUNCTION, ObjectRole.TAPE, ObjectRole.ITERATOR)


@dataclass
class Group:
    """The objects that share one retainer path."""

    parent: int
    edge: Edge
    origin: RootKind
    members: IntArray
    bytes: int
    scale: float = 1.0
    depth: int = 0
    entry_count: int = 2**50  # limits the count, so that a dictionary's key and value count as one entry
    capacity: int = 0


class RetainerTreeBuilder:
    def __init__(self, view: HeapView, node_bytes: IntArray, subtree_bytes: IntArray) -> None:
        """`node_bytes` are the bytes counted for each node, and `subtree_bytes` their sums over each subtree."""
        self._view, self._node_bytes, self._subtree_bytes = view, node_bytes, subtree_bytes
        parent = view.forest.parent
        self._counted_nodes = np.flatnonzero(subtree_bytes > 0).astype(np.int32)
        children = self._counted_nodes[parent[self._counted_nodes] >= 0]
        self._children = children[np.argsort(parent[children], kind="stable")]
        self._child_offsets = np.zeros(len(parent) + 1, np.int32)
        np.cumsum(np.bincount(parent[children], minlength=len(parent)), out=self._child_offsets[1:])

    def build_groups(self) -> list[Group]:
        """Return the largest groups, each after its parent."""
        tiebreaker = itertools.count()
        pending = [(-group.bytes, next(tiebreaker), group) for group in self._iterate_root_groups()]
        heapq.heapify(pending)
        groups: list[Group] = []
        while pending and len(groups) < MAX_RETAINERS:
            groups.append(group := heapq.heappop(pending)[2])
            objects = self._view.graph.objects
            owner = objects[self.get_largest_member(groups[group.parent])] if group.parent >= 0 else None
            group.capacity = get_capacity(objects[self.get_largest_member(group)], owner, group.edge)
            for child in self._iterate_child_groups(group, len(groups) - 1):
                heapq.heappush(pending, (-child.bytes, next(tiebreaker), child))
        return groups

    def build_retainers(self, groups: list[Group], ids: list[int]) -> tuple[list[Retainer], IntArray]:
        """Return a `Retainer` for each group, and the nodes that the groups cover."""
        sizes, nodes = self._view.sizes, self._counted_nodes
        payload_labels, label_indexes = self._index_labels()
        marks = np.full(self._view.graph.size, -1, np.int32)
        for index, group in enumerate(groups):
            marks[group.members] = index
        group_indexes = propagate_marks(np.where(self._subtree_bytes > 0, self._view.forest.parent, ROOT), marks)[nodes]
        covered, group_indexes = nodes[group_indexes >= 0], group_indexes[group_indexes >= 0]
        # From here on, one node represents all nodes with the same group, label, kind and role.
        representatives, counts, bucket_bytes = self._aggregate_nodes(covered, group_indexes, label_indexes)
        nodes, group_indexes = covered[representatives], group_indexes[representatives]

        def sum_by_group(column: IntArray, column_count: int, values: IntArray) -> IntArray:
            """Return the sums of `values` by group, descendants included, and by the value of `column`."""
            flat_indexes = group_indexes * column_count + column
            sums = np.bincount(flat_indexes, values, len(groups) * column_count).reshape(-1, column_count)
            for index in reversed(range(len(groups))):
                if groups[index].parent >= 0:
                    sums[groups[index].parent] += sums[index]
            return np.asarray(sums * np.array([group.scale for group in groups])[:, None], np.int64)

        kinds = sum_by_group(sizes.kind[nodes], len(MEMORY_KINDS), bucket_bytes).tolist()
        roles = sum_by_group(sizes.role[nodes] + 1, len(OBJECT_ROLES) + 1, counts)[:, 1:].tolist()
        device_bytes = sum_by_group(sizes.on_device[nodes].astype(np.int8), 2, bucket_bytes)[:, 1].tolist()
        largest = np.argsort(-bucket_bytes, kind="stable")[:MAX_CONTENT_BUCKETS]
        bucket_labels = (
            payload_labels.get(int(label_indexes[node]))
            or ContentLabel(ContentKind.OBJECT, self._view.get_type_name(node))
            for node in nodes[largest].tolist()
        )
        contents = _summarize_contents(
            groups,
            zip(group_indexes[largest].tolist(), bucket_labels, counts[largest], bucket_bytes[largest], strict=True),
        )
        retainers = [
            self._build_retainer(group, ids[index], kinds[index], roles[index], device_bytes[index], contents[index])
            for index, group in enumerate(groups)
        ]
        return retainers, covered

    def _build_retainer(
        self,
        group: Group,
        retainer_id: int,
        bytes_by_kind: list[int],
        count_by_role: list[int],
        device_bytes: int,
        contents: tuple[Content, ...],
    ) -> Retainer:
        view, representative = self._view, self.get_largest_member(group)
        library = describe_module(introspection.get_module_name(view.get_type(representative)).partition(".")[0])
        return Retainer(
            id=retainer_id,
            parent=group.parent,
            edge=group.edge,
            origin=group.origin,
            type=view.get_type_name(representative),
            count=round(min(view.graph.count_objects(group.members), group.entry_count) * group.scale),
            bytes=group.bytes,
            is_user_type=bool(view.forest_builder.is_user_type[view.graph.type_indexes[representative]]),
            role=self._get_role(representative),
            kinds={kind: size for kind, size in zip(MEMORY_KINDS, bytes_by_kind, strict=True) if size},
            roles={role: count for role, count in zip(OBJECT_ROLES, count_by_role, strict=True) if count},
            device_bytes=device_bytes,
            contents=contents,
            capacity=group.capacity,
            type_package=library.name if library else "",
        )

    def get_largest_member(self, group: Group) -> int:
        return int(group.members[self._subtree_bytes[group.members].argmax()])

    def _get_min_bytes(self, origin: RootKind) -> int:
        """The full heap is read when growth has no known owner, which may be a few small handles of the user's."""
        return MIN_HANDLE_BYTES if self._view.is_full_heap and origin is RootKind.USER else MIN_RETAINER_BYTES

    def _get_role(self, node: int) -> ObjectRole | None:
        role = self._view.sizes.role[node]
        return OBJECT_ROLES[role] if role >= 0 else None

    def _iterate_root_groups(self) -> Iterator[Group]:
        roots = self._view.forest.roots
        nodes = np.array([root.node for root in roots], np.intp)
        nodes_by_root = defaultdict(list)
        for index in np.flatnonzero(self._subtree_bytes[nodes] > 0).tolist():
            root = roots[index]
            nodes_by_root[root.edge, root.origin].append(root.node)
        for (edge, origin), members in nodes_by_root.items():
            if (size_bytes := int(self._subtree_bytes[members].sum())) >= self._get_min_bytes(origin):
                yield Group(-1, edge, origin, np.array(members), size_bytes)

    def _iterate_child_groups(self, group: Group, group_index: int) -> Iterator[Group]:
        representative = self.get_largest_member(group)
        is_payload = (
            self._view.sizes.kind[representative] != MEMORY_KINDS.index(MemoryKind.OBJECT)
            and representative not in self._view.graph.arrays
        )
        if (
            group.depth >= MAX_DEPTH
            or group.edge.is_chain
            or is_payload
            or self._get_role(representative) in _OPAQUE_ROLES
        ):
            return
        descendant_bytes = self._subtree_bytes[group.members] - self._node_bytes[group.members]
        if descendant_bytes.sum() * group.scale < self._get_min_bytes(group.origin):
            return
        sampled = np.flatnonzero(descendant_bytes)
        # Sample by bytes, so that one large member among many small ones is not missed.
        if len(sampled) > MAX_EXPANDED_MEMBERS:
            quantiles = (np.arange(MAX_EXPANDED_MEMBERS) + 0.5) * descendant_bytes.sum() / MAX_EXPANDED_MEMBERS
            sampled = np.flatnonzero(np.bincount(np.searchsorted(np.cumsum(descendant_bytes), quantiles)))
        scale = group.scale * descendant_bytes.sum() / descendant_bytes[sampled].sum()
        nodes_by_edge: dict[Edge, list[IntArray]] = defaultdict(list)
        for member in group.members[sampled].tolist():
            self._group_children(member, self._view.get_edge_labels(member), nodes_by_edge)
        for edge, node_arrays in nodes_by_edge.items():
            members = np.concatenate(node_arrays)
            if (size_bytes := int(self._subtree_bytes[members].sum() * scale)) >= self._get_min_bytes(group.origin):
                child = Group(group_index, edge, group.origin, members, size_bytes, scale, group.depth + 1)
                get_type = self._view.get_type
                if edge == group.edge and get_type(self.get_largest_member(child)) is get_type(representative):
                    child.edge = replace(edge, is_chain=edge.kind not in (EdgeKind.ITEM, EdgeKind.KEY))
                referrers = self._view.graph.get_objects(group.members[sampled])
                for base in introspection.DICTIONARY_TYPES if edge == ANY_ITEM else ():
                    if all(introspection.is_instance(referrer, base) for referrer in referrers):
                        multiplicity = self._view.graph.count_objects(group.members[sampled]) / len(referrers)
                        child.entry_count = round(sum(map(base.__len__, referrers)) * multiplicity)
                yield child

    def _group_children(self, node: int, labels: EdgeLabels, nodes_by_edge: dict[Edge, list[IntArray]]) -> None:
        children = self._children[self._child_offsets[node] : self._child_offsets[node + 1]]
        if not children.size:
            return
        has_label = labels.has_labels(self._view.graph.addresses[children])
        if len(unlabeled := children[~has_label]) > MAX_EXPANDED_MEMBERS or (unlabeled.size and labels.is_container):
            nodes_by_edge[self._view.get_edge_label(labels, int(unlabeled[0]))].append(unlabeled)
            children = children[has_label]
        for index, child in enumerate(children.tolist()):
            if (edge := self._view.get_edge_label(labels, child)) == HIDDEN_EDGE:
                self._group_children(child, labels, nodes_by_edge)
            else:
                nodes_by_edge[edge].append(children[index : index + 1])

    def _index_labels(self) -> tuple[dict[int, ContentLabel], IntArray]:
        """Return the payloads' labels by index, and each node's label index. Any other node has its type's index."""
        graph, labels = self._view.graph, self._view.sizes.labels
        label_indexes, labels_by_index = (
            graph.type_indexes.copy(),
            dict(enumerate(dict.fromkeys(labels.values()), len(graph.types))),
        )
        index_by_label = {label: index for index, label in labels_by_index.items()}
        label_indexes[list(labels)] = [index_by_label[label] for label in labels.values()]
        return labels_by_index, label_indexes

    def _aggregate_nodes(
        self, nodes: IntArray, group_indexes: IntArray, label_indexes: IntArray
    ) -> tuple[IntArray, IntArray, IntArray]:
        """Bucket `nodes` by group, label, kind and role.

        Return, for each bucket, the index in `nodes` of one member, the object count and the bytes.
        """
        sizes, multiplicities, bucket_table = self._view.sizes, self._view.graph.multiplicities, AddressIndex()
        representatives: list[IntArray] = [np.empty(0, np.intp)]
        counts, bucket_bytes = np.zeros(0, np.int64), np.zeros(0, np.int64)
        for start in range(0, len(nodes), CHUNK_LENGTH):
            chunk = nodes[start : start + CHUNK_LENGTH]
            keys = group_indexes[start : start + CHUNK_LENGTH].astype(np.int64) << 32 | label_indexes[chunk]
            bucket_indexes, new_offsets = bucket_table.add_keys(
                (keys * 16 + sizes.kind[chunk]) * 16 + sizes.role[chunk]
            )
            representatives.append(start + new_offsets)
            chunk_counts = np.bincount(
                bucket_indexes, None if multiplicities is None else multiplicities[chunk], bucket_table.size
            )
            counts = np.pad(counts, (0, len(new_offsets))) + chunk_counts.round().astype(int)
            chunk_bytes = np.bincount(bucket_indexes, self._node_bytes[chunk], bucket_table.size)
            bucket_bytes = np.pad(bucket_bytes, (0, len(new_offsets))) + chunk_bytes.astype(int)
        return np.concatenate(representatives), counts, bucket_bytes


def _summarize_contents(
    groups: list[Group], buckets: Iterable[tuple[int, ContentLabel, int, int]]
) -> list[tuple[Content, ...]]:
    """Return the three largest content labels under each group."""
    sizes: list[Counter[ContentLabel]] = [Counter() for _ in groups]
    counts: list[Counter[ContentLabel]] = [Counter() for _ in groups]
    for group_index, label, count, size_bytes in buckets:
        while group_index >= 0:
            sizes[group_index][label] += int(size_bytes)
            counts[group_index][label] += int(count)
            group_index = groups[group_index].parent
    return [
        tuple(
            Content(label, round(counts[index][label] * group.scale), round(size_bytes * group.scale))
            for label, size_bytes in sizes[index].most_common(3 if group.bytes >= MIN_DESCRIBED_BYTES else 0)
            if size_bytes * group.scale > group.bytes / 50
        )
        for index, group in enumerate(groups)
    ]
