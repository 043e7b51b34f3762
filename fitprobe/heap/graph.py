"""The heap as arrays: a node for each object, an edge for each reference."""

import gc
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import compress
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fitprobe.heap import array_contents, atomic, introspection
from fitprobe.heap.addresses import (
    HEADER_BYTES,
    AddressIndex,
    BoolArray,
    IntArray,
    get_addresses,
    get_type_addresses,
    is_member,
    read_fields,
    take_chunked,
)
from fitprobe.heap.memory_budget import UNLIMITED_BYTES, MemoryBudget
from fitprobe.heap.sampling import SAMPLED_TYPES, HeapSampler, is_container_type, is_module_namespace

MAX_NODES_PER_READ = 16_384  # objects whose references are read in one call, during which other threads wait
MAX_DICTIONARIES_PER_READ = 2048  # small dictionaries whose keys are read in one call
MIN_KEYED_DICT_LENGTH = 256  # the collector omits a dictionary's string keys, which matter from this length on
MIN_LONG_KEY_LENGTH = 64  # characters; a shorter key of a small dictionary is usually a field name that many share

_PLAIN_CONTAINER_ADDRESSES = get_addresses(list(SAMPLED_TYPES))
_TRAIT_BASES = (dict, np.ndarray, type, introspection.DICTIONARY_TYPES[1:])
_TRANSPARENT_TYPES = (np.ndarray, type, CellType, FunctionType, MethodType, partial, type(cache(int)))

SkipPredicate = Callable[[IntArray, IntArray], BoolArray]
"""Takes object addresses and their type addresses; returns the mask of objects whose references are not followed."""


@dataclass(frozen=True)
class TraversalFilter:
    """The dictionaries and classes whose references are not followed."""

    dictionary_addresses: IntArray
    has_class: Callable[[type], bool]


@dataclass(frozen=True, slots=True)
class ArrayMetadata:
    nbytes: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    buffer_address: int
    base_type: type | None
    string_bytes: int  # of `StringDType` text outside the buffer


@dataclass(frozen=True)
class Graph:
    objects: list[Any]  # None for a plain array
    addresses: IntArray
    types: list[type]
    type_indexes: IntArray  # index in `types`
    is_skipped: BoolArray
    offsets: IntArray  # the edges of node n are targets[offsets[n]:offsets[n + 1]]
    targets: IntArray
    arrays: dict[int, ArrayMetadata]
    is_truncated: bool
    multiplicities: NDArray[np.float64] | None = None  # in a sampled graph, how many objects each node represents

    @property
    def size(self) -> int:
        return len(self.objects)

    def count_objects(self, nodes: IntArray) -> float:
        return len(nodes) if self.multiplicities is None else float(self.multiplicities[nodes].sum())

    def find_node(self, address: int) -> int:
        return int(next(iter(np.flatnonzero(self.addresses == address)), -1))

    def get_edge_sources(self, edges: IntArray) -> IntArray:
        return np.searchsorted(self.offsets, edges, side="right") - 1

    @cached_property
    def is_collectable(self) -> BoolArray:
        return np.array([introspection.is_collectable(cls) for cls in self.types], bool)[self.type_indexes]

    def select_nodes_by_type(self, is_type_selected: list[bool]) -> IntArray:
        return np.flatnonzero(np.array(is_type_selected, bool)[self.type_indexes])

    def count_external_references(self, nodes: IntArray) -> IntArray:
        """Return each node's number of references that are not edges: from frames, native code and skipped objects."""
        counts = np.fromiter(map(sys.getrefcount, self.iterate_objects(nodes)), np.int64)
        profiler_reference_count = 2  # `self.objects` and the argument of `getrefcount`
        is_selected = np.zeros(self.size, bool)
        is_selected[nodes] = True
        return (
            counts
            - profiler_reference_count
            - np.bincount(self.targets[take_chunked(is_selected, self.targets)], minlength=self.size)[nodes]
        )

    def get_objects(self, nodes: IntArray) -> list[Any]:
        return list(self.iterate_objects(nodes))

    def iterate_objects(self, nodes: IntArray) -> Iterator[Any]:
        return _iterate_items(self.objects, nodes)


def _iterate_items(objects: list[Any], indexes: IntArray) -> Iterator[Any]:
    """Iterate over `objects` at `indexes`. A memoryview creates one integer at a time; `tolist` would create all."""
    return map(objects.__getitem__, np.ascontiguousarray(indexes).data)


class GraphBuilder:
    """Builds a `Graph` by following references breadth first from the objects passed to `add_batch`."""

    def __init__(
        self,
        should_skip: SkipPredicate | None = None,
        expected_node_count: int = 0,
        max_nodes: int = 2**31,
        max_depth: int = 5_000,
        max_bytes: int = UNLIMITED_BYTES,
        sampler: HeapSampler | None = None,
    ) -> None:
        """`max_depth` limits the length of a chain, because each level costs as much as a thousand objects."""
        self._should_skip, self._max_nodes, self._max_depth = should_skip, max_nodes, max_depth
        self._budget = MemoryBudget(max_bytes) if max_bytes < UNLIMITED_BYTES else None
        self._sampler, self._limits_pages = sampler, sampler is not None and sampler.limits_pages
        self._deferred: list[IntArray] = []  # like `_pending`; followed only when that is empty
        self._separator = object()  # created here, so that nothing in the heap refers to it
        self._filter: TraversalFilter | None = None
        self._objects: list[Any] = []
        self._index = AddressIndex(expected_node_count)
        self._type_address_index = AddressIndex(4096)
        self._types: list[type] = []
        self._traits: list[tuple[bool, ...]] = []  # collectable, dictionary, array, class, frozen dictionary
        self._trait_table = np.empty((0, 1 + len(_TRAIT_BASES)), bool)
        self._type_index_chunks: list[IntArray] = []
        self._skipped_chunks: list[BoolArray] = []
        self._pending: list[IntArray] = []  # two rows each: nodes and their type indexes
        self._arrays: dict[int, ArrayMetadata] = {}
        self._unreported_references: dict[int, list[Any]] = {}  # references that the collector does not report

    def add_batch(self, batch: atomic.Batch) -> IntArray:
        """Add the objects of `batch` and return the node of each."""
        return self._add_nodes(batch, *self._get_batch_addresses(batch))

    def get_modules(self) -> dict[str, Any]:
        """Return the modules that the traversal may touch, by name."""
        return sys.modules.copy() if self._sampler is None or self._sampler.modules is None else self._sampler.modules

    def set_filter(self, traversal_filter: TraversalFilter) -> None:
        self._filter = traversal_filter

    def build_graph(self) -> Graph:
        sources: list[IntArray] = []
        degrees: list[IntArray] = []
        targets: list[IntArray] = [np.empty(0, np.int32)]
        is_truncated = has_sampled_nodes = False
        for _ in range(self._max_depth):
            if not self._pending:
                self._pending, self._deferred = self._deferred, []
            if not self._pending or self._is_exhausted:
                break
            (level, type_indexes), self._pending = np.concatenate(self._pending, axis=1), []
            if self._limits_pages:
                level, type_indexes = self._defer_library_instances(level, type_indexes)
            is_sampled = self._select_sampled_nodes(level, type_indexes)
            sampled_nodes, level, type_indexes = level[is_sampled], level[~is_sampled], type_indexes[~is_sampled]
            has_sampled_nodes |= bool(sampled_nodes.size)
            while (sampled_nodes.size or level.size) and not self._is_exhausted:
                if self._sampler and sampled_nodes.size:
                    chunk_degrees, chunk_targets = self._traverse_sample(self._sampler, sampled_nodes)
                    sources.append(sampled_nodes[: len(chunk_degrees)])
                    sampled_nodes = sampled_nodes[len(chunk_degrees) :]
                else:
                    sources.append(
                        self._select_within_budget(level[:MAX_NODES_PER_READ], type_indexes[:MAX_NODES_PER_READ])
                    )
                    chunk_degrees, chunk_targets = self._traverse_references(sources[-1])
                    level, type_indexes = level[MAX_NODES_PER_READ:], type_indexes[MAX_NODES_PER_READ:]
                degrees.append(chunk_degrees)
                targets.append(chunk_targets)
            is_truncated |= bool(sampled_nodes.size or level.size)
        offsets = np.zeros(len(self._objects) + 1, np.int32)
        all_targets = np.concatenate(targets)
        if sources:
            offsets[np.concatenate(sources) + 1] = np.concatenate(degrees)
            if has_sampled_nodes:  # those and deferred nodes were followed out of order
                edge_sources = np.repeat(np.concatenate(sources), np.concatenate(degrees))
                all_targets = all_targets[np.argsort(edge_sources, kind="stable")]
        self._unreported_references.clear()
        return Graph(
            self._objects,
            self._index.keys,
            self._types,
            np.concatenate([np.empty(0, np.int32), *self._type_index_chunks]),
            np.concatenate([np.empty(0, bool), *self._skipped_chunks]),
            np.cumsum(offsets, dtype=np.int32),
            all_targets,
            self._arrays,
            is_truncated
            or bool(self._pending or self._deferred)
            or bool(self._budget and self._budget.has_skipped_nodes),
            self._sampler.get_multiplicities(len(self._objects)) if self._sampler else None,
        )

    @property
    def _is_exhausted(self) -> bool:
        return (
            len(self._objects) > self._max_nodes
            or bool(self._budget and self._budget.remaining_bytes <= 0)
            or bool(self._sampler and self._sampler.is_exhausted)
        )

    def _defer_library_instances(self, nodes: IntArray, type_indexes: IntArray) -> tuple[IntArray, IntArray]:
        """Defer library instances, and return the other nodes with their type indexes.

        A model inherited from the parent process must not exhaust the page budget before the user's data is read.
        """
        is_library_type = self._filter.has_class if self._filter else lambda cls: False
        is_deferred = np.array(
            [
                is_library_type(cls) and not is_container_type(cls) and not issubclass(cls, _TRANSPARENT_TYPES)
                for cls in self._types
            ]
        )[type_indexes]
        if is_deferred.all():
            return nodes, type_indexes
        if is_deferred.any():
            self._deferred.append(np.stack([nodes[is_deferred], type_indexes[is_deferred]]))
        return nodes[~is_deferred], type_indexes[~is_deferred]

    def _select_sampled_nodes(self, nodes: IntArray, type_indexes: IntArray) -> BoolArray:
        if self._sampler is None:
            return np.zeros(len(nodes), bool)
        is_plain_container = np.isin(type_indexes, self._type_address_index.find_keys(_PLAIN_CONTAINER_ADDRESSES))
        return self._sampler.select_nodes(nodes, np.flatnonzero(is_plain_container), self._objects)

    def _select_within_budget(self, nodes: IntArray, type_indexes: IntArray) -> IntArray:
        if self._budget is None:
            return nodes
        return nodes[
            self._budget.select_within_budget(
                type_indexes, lambda indexes: _iterate_items(self._objects, nodes[indexes])
            )
        ]

    def _traverse_references(self, nodes: IntArray) -> tuple[IntArray, IntArray]:
        # One call reads all references; a separator marks the end of those of each referrer.
        referrers: list[Any] = [(self._separator,)] * (2 * len(nodes))
        referrers[::2] = _iterate_items(self._objects, nodes)
        if self._unreported_references:
            for index in np.flatnonzero(np.isin(nodes, np.fromiter(self._unreported_references, np.intp))).tolist():
                # A tuple reports its items last to first.
                referrers[2 * index + 1] = (self._separator, *self._unreported_references.pop(int(nodes[index])))
        if self._sampler and ((multiplicities := self._sampler.get_node_multiplicities(nodes)) > 1).any():
            batch, counts = atomic.read_with_reference_counts(atomic.iterate_lazily(gc.get_referents, *referrers))
            return self._add_sampled_references(self._sampler, batch, multiplicities, counts)
        return self._add_references(atomic.read_referents(referrers))[:2]

    def _traverse_sample(self, sampler: HeapSampler, nodes: IntArray) -> tuple[IntArray, IntArray]:
        """Like `_traverse_references`, for as many leading `nodes` as fit one batch."""
        return self._add_sampled_references(
            sampler, *sampler.read_references(nodes, self._objects, self._unreported_references, self._separator)
        )

    def _add_sampled_references(
        self, sampler: HeapSampler, batch: atomic.Batch, multiplicities: ArrayLike, reference_counts: list[int]
    ) -> tuple[IntArray, IntArray]:
        first_new_node = len(self._objects)
        degrees, targets, indexes = self._add_references(batch)
        addresses, counts = self._index.keys[targets], np.array(reference_counts)[indexes]
        sampler.add_references(targets, addresses, np.repeat(multiplicities, degrees), counts, first_new_node)
        return degrees, targets

    def _add_references(self, batch: atomic.Batch) -> tuple[IntArray, IntArray, IntArray]:
        """Return each referrer's number of references, the target nodes, and their indexes in `batch`."""
        addresses, indexes = self._get_batch_addresses(batch)
        is_edge = addresses != id(self._separator)
        degrees = np.diff(np.flatnonzero(~is_edge), prepend=-1) - 1
        edge_indexes = np.flatnonzero(is_edge)
        return degrees, self._add_nodes(batch, addresses[edge_indexes], indexes, edge_indexes), edge_indexes

    @staticmethod
    def _get_batch_addresses(batch: atomic.Batch) -> tuple[IntArray, IntArray]:
        addresses, indexes = get_addresses(batch.objects), np.array(batch.array_indexes, np.intp)
        addresses[indexes] = batch.arrays.addresses
        return addresses, indexes

    def _add_nodes(
        self, batch: atomic.Batch, addresses: IntArray, array_indexes: IntArray, edge_indexes: IntArray | None = None
    ) -> IntArray:
        first_new_node = len(self._objects)
        nodes, new_offsets = self._index.add_keys(addresses)
        if not new_offsets.size:
            return nodes
        indexes = new_offsets if edge_indexes is None else edge_indexes[new_offsets]
        objects = list(_iterate_items(batch.objects, indexes))
        self._objects += objects
        type_addresses = get_type_addresses(get_addresses(objects))
        plain_arrays = np.flatnonzero(is_member(indexes, array_indexes)) if array_indexes.size else array_indexes
        type_addresses[plain_arrays] = id(np.ndarray)
        type_indexes = self._register_types(type_addresses, objects)
        is_skipped = (
            self._should_skip(addresses[new_offsets], type_addresses)
            if self._should_skip
            else np.zeros(len(objects), bool)
        )
        if self._filter:
            candidates = np.flatnonzero(self._trait_table[:, 1][type_indexes])
            is_skipped[candidates] |= is_member(addresses[new_offsets[candidates]], self._filter.dictionary_addresses)
            if self._limits_pages:  # the filter contains only the modules that the sampler lists
                is_skipped[candidates] |= np.fromiter(
                    map(is_module_namespace, _iterate_items(objects, candidates)), bool, len(candidates)
                )
            candidates = np.flatnonzero(self._trait_table[:, 3][type_indexes])
            is_skipped[candidates] |= np.fromiter(
                map(self._filter.has_class, _iterate_items(objects, candidates)), bool, len(candidates)
            )
        if self._budget:
            self._budget.account_nodes(type_indexes)
        self._type_index_chunks.append(type_indexes)
        self._skipped_chunks.append(is_skipped)

        traits = self._trait_table[type_indexes] & ~is_skipped[:, None]
        should_follow, is_dictionary, is_array, _, is_frozen_dictionary = traits.T.copy()
        self._record_arrays(
            batch.arrays, np.searchsorted(array_indexes, indexes[plain_arrays]), first_new_node + plain_arrays
        )
        is_array[plain_arrays] = False
        self._record_subclassed_arrays(first_new_node + np.flatnonzero(is_array))
        if not self._limits_pages:
            for base, is_base in zip(
                introspection.DICTIONARY_TYPES, (is_dictionary, is_frozen_dictionary), strict=False
            ):
                self._record_dictionary_keys(first_new_node + np.flatnonzero(is_base), base)
        should_follow[plain_arrays] = [
            node in self._unreported_references for node in (first_new_node + plain_arrays).tolist()
        ]
        if should_follow.any():
            self._pending.append(
                np.stack([first_new_node + np.flatnonzero(should_follow), type_indexes[should_follow]]).astype(np.int32)
            )
        return nodes

    def _register_types(self, type_addresses: IntArray, objects: list[Any]) -> IntArray:
        type_indexes = self._type_address_index.find_keys(type_addresses)
        unknown = np.flatnonzero(type_indexes < 0)
        if unknown.size:
            distinct, examples = np.unique(type_addresses[unknown], return_index=True)
            for index in unknown[examples[self._type_address_index.add_keys(distinct)[1]]].tolist():
                cls = np.ndarray if type_addresses[index] == id(np.ndarray) else type(objects[index])
                self._types.append(cls)
                self._traits.append(
                    (introspection.is_collectable(cls), *(issubclass(cls, base) for base in _TRAIT_BASES))
                )
            self._trait_table = np.array(self._traits, bool)
            if self._budget:
                self._budget.register_types(self._types)
            type_indexes[unknown] = self._type_address_index.find_keys(type_addresses[unknown])
        return type_indexes

    def _record_arrays(self, arrays: atomic.ArrayColumns, rows: IntArray, nodes: IntArray) -> None:
        elements = dict(zip(compress(arrays.addresses, arrays.owns_objects), arrays.elements, strict=True))
        indirect_arrays = {id(array): array for array in arrays.indirect_arrays}
        for row, node in zip(rows.tolist(), nodes.tolist(), strict=True):
            base = arrays.bases[row]
            base_type = None if base is None else type(base)
            string_bytes = 0
            if base is not None:
                self._unreported_references[node] = [base]
            elif arrays.owns_objects[row]:
                self._unreported_references[node] = elements[arrays.addresses[row]]
            elif arrays.addresses[row] in indirect_arrays:
                array = np.asarray(indirect_arrays[arrays.addresses[row]])  # a subclass's methods must not run
                self._unreported_references[node] = list(array_contents.iterate_referenced_objects(array))
                string_bytes = array_contents.measure_string_bytes(array)
            self._arrays[node] = ArrayMetadata(
                arrays.nbytes[row],
                arrays.shapes[row],
                arrays.dtypes[row],
                arrays.buffer_addresses[row],
                base_type,
                string_bytes,
            )

    def _record_subclassed_arrays(self, nodes: IntArray) -> None:
        if nodes.size:
            arrays = atomic.ArrayColumns()
            atomic.run_atomically(*arrays.build_operations([self._objects[node] for node in nodes.tolist()]))
            self._record_arrays(arrays, np.arange(len(nodes)), nodes)

    def _record_dictionary_keys(self, nodes: IntArray, base: Any) -> None:
        lengths = np.fromiter(map(base.__len__, _iterate_items(self._objects, nodes)), np.intp, len(nodes))
        for node in nodes[lengths >= MIN_KEYED_DICT_LENGTH].tolist():
            if self._sampler and self._sampler.is_sampled(self._objects[node]):  # the sample has its keys
                continue
            self._unreported_references[node] = list(atomic.iterate_lazily(base.keys, self._objects[node]))
        small_nodes = nodes[lengths < MIN_KEYED_DICT_LENGTH]
        for start in range(0, len(small_nodes), MAX_DICTIONARIES_PER_READ):
            self._record_long_keys(small_nodes[start : start + MAX_DICTIONARIES_PER_READ], base)

    def _record_long_keys(self, nodes: IntArray, base: Any) -> None:
        keys, lengths = atomic.read_keys(list(_iterate_items(self._objects, nodes)), base)
        addresses = get_addresses(keys)
        indexes = np.flatnonzero(get_type_addresses(addresses) == id(str))
        indexes = indexes[read_fields(addresses[indexes], HEADER_BYTES) >= MIN_LONG_KEY_LENGTH]  # the field `length`
        owners = nodes[np.searchsorted(np.cumsum(lengths), indexes, side="right")]
        for node, index in zip(owners.tolist(), indexes.tolist(), strict=True):
            self._unreported_references.setdefault(node, []).append(keys[index])
