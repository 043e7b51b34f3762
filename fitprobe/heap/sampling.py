"""Traversals that read only a sample of each long container.

Reading a reference increments a reference count, so a forked process copies the page of every object that it visits.
"""

import gc
import math
import mmap
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitprobe.heap import atomic
from fitprobe.heap.addresses import BoolArray, IntArray

DICTIONARY_SAMPLE_SIZE = 64  # a dictionary up to this length may be a record, and is read in full
SAMPLE_SIZE = 32  # items of a sequence or set; those of a sequence are each on a different page
MIN_SAMPLE_SIZE = 8  # items of a sequence or set that is itself part of a sample
MIN_SAMPLED_LENGTH = 16_000  # outside workers
LARGE_SAMPLE_SIZE = 4_000  # the error of a size is then 1.6% of the items' relative standard deviation
REFERENCES_PER_INSTANCE = 16  # an estimate, for the size of a batch

SAMPLED_TYPES: tuple[Any, ...] = (dict, defaultdict, list, tuple, set, deque)
_CONTAINER_TYPES: tuple[Any, ...] = (dict, list, tuple, set, frozenset, deque)


class HeapSampler:
    """Reads a sample of each very long container, and estimates how many objects each node represents."""

    limits_pages = False
    is_exhausted = False
    modules: dict[str, Any] | None = None
    _max_batch_references = 65_536

    def __init__(self) -> None:
        self._multiplicities = np.ones(0)  # by node; it is 1 for the nodes past the end

    def select_nodes(self, nodes: IntArray, container_indexes: IntArray, objects: list[Any]) -> BoolArray:
        """Return the mask of `nodes` to read with `read_references`: those at `container_indexes` that are long."""
        is_selected = np.zeros(len(nodes), bool)
        containers = list(map(objects.__getitem__, nodes[container_indexes].tolist()))
        lengths = np.fromiter(map(len, containers), np.intp, len(containers))
        for index in np.flatnonzero(lengths >= MIN_SAMPLED_LENGTH).tolist():
            is_selected[container_indexes[index]] = self.is_sampled(containers[index])
        return is_selected

    def is_sampled(self, container: Any) -> bool:
        return any(type(container) is cls for cls in SAMPLED_TYPES) and len(container) >= MIN_SAMPLED_LENGTH

    def exclude_sampled_items(self, objects: list[Any], payload_types: Collection[type]) -> list[Any]:
        """Return the tracked `objects` at which a full-heap traversal starts: not those that a sample represents."""
        return objects

    def _get_sample_size(self, base: type, length: int, multiplicity: float) -> int:
        return length if length < MIN_SAMPLED_LENGTH else LARGE_SAMPLE_SIZE

    def get_multiplicities(self, node_count: int) -> NDArray[np.float64] | None:
        return self.get_node_multiplicities(np.arange(node_count)) if self._multiplicities.size else None

    def get_node_multiplicities(self, nodes: IntArray) -> NDArray[np.float64]:
        multiplicities, is_stored = np.ones(len(nodes)), nodes < len(self._multiplicities)
        multiplicities[is_stored] = self._multiplicities[nodes[is_stored]]
        return multiplicities

    def read_references(
        self, nodes: IntArray, objects: list[Any], unreported_references: dict[int, list[Any]], separator: object
    ) -> tuple[atomic.Batch, list[float], list[int]]:
        """Read the references of as many leading `nodes` as fit one batch, with `separator` after each node's.

        Return the batch, the multiplicity of the references of each node read, and each item's reference count.
        """
        sources: list[Any] = []
        multiplicities: list[float] = []
        reference_count = 0
        nodes = nodes[: self._max_batch_references]
        for node, multiplicity in zip(nodes.tolist(), self.get_node_multiplicities(nodes).tolist(), strict=True):
            if objects[node] is None:  # an array
                referrer = unreported_references.pop(node)
            else:
                referrer = objects[node]
                sources.append(unreported_references.pop(node, ()))
            source, count, scale = self._sample_references(referrer, multiplicity)
            sources += [source, [separator]]
            multiplicities.append(multiplicity * scale)
            if (reference_count := reference_count + count) >= self._max_batch_references:
                break
        batch, reference_counts = atomic.read_with_reference_counts(chain.from_iterable(sources))
        return batch, multiplicities, reference_counts

    def add_references(
        self,
        targets: IntArray,
        addresses: IntArray,
        multiplicities: NDArray[np.float64],
        reference_counts: IntArray,
        first_new_node: int,
    ) -> None:
        """Record the references of one batch. Nodes from `first_new_node` on are new."""
        self._record_pages(addresses)
        _, inverse, occurrences = np.unique(targets, return_inverse=True, return_counts=True)
        # Each count included the batch's own references and the argument of `getrefcount`.
        referrer_counts = np.maximum(reference_counts - occurrences[inverse] - 1, 1)
        # An object that many items share is in nearly every sample, so it represents only itself.
        estimates = np.bincount(inverse, multiplicities)[inverse] / referrer_counts
        is_selected = (targets >= first_new_node) & (estimates > 1)
        if is_selected.any():
            missing_count = max(0, int(targets.max()) + 1 - len(self._multiplicities))
            self._multiplicities = np.append(self._multiplicities, np.ones(missing_count))
            self._multiplicities[targets[is_selected]] = estimates[is_selected]

    def _record_pages(self, addresses: IntArray) -> None:
        pass

    def _sample_references(self, referrer: Any, multiplicity: float) -> tuple[Iterator[Any], int, float]:
        """Return a lazy iterator over the references to follow, their approximate number and the scale."""
        base = next((base for base in _CONTAINER_TYPES if issubclass(type(referrer), base)), None)
        length = base.__len__(referrer) if base else REFERENCES_PER_INSTANCE
        if base is None or length <= (sample_size := self._get_sample_size(base, length, multiplicity)):
            return atomic.iterate_lazily(gc.get_referents, referrer), length, 1.0
        if base in (list, tuple):  # a slice touches only its own items
            step = math.ceil(length / sample_size)
            while step > 2 and math.gcd(step, 6) > 1:  # items may alternate, as inputs and labels do
                step += 1
            sample_size = math.ceil(length / step)
            return (
                atomic.iterate_lazily(base.__getitem__, referrer, slice(0, length, step)),
                sample_size,
                length / sample_size,
            )
        readers: list[Any] = [dict.keys, dict.values] if base is dict else [base.__iter__]
        sample = chain.from_iterable(
            [islice(atomic.iterate_lazily(reader, referrer), sample_size) for reader in readers]
        )
        return sample, sample_size * len(readers), length / sample_size


class WorkerHeapSampler(HeapSampler):
    """Samples much shorter containers, and stops after a number of pages."""

    limits_pages = True
    _max_batch_references = 256

    def __init__(self, max_page_bytes: int, modules: dict[str, Any]) -> None:
        """`modules` replaces `sys.modules`, whose entries span over 15 MB of pages once a framework is loaded."""
        super().__init__()
        self.modules = modules
        self._max_page_count = max_page_bytes // mmap.PAGESIZE
        self._pages: set[int] = set()

    def select_nodes(self, nodes: IntArray, container_indexes: IntArray, objects: list[Any]) -> BoolArray:
        return np.ones(len(nodes), bool)

    def _get_sample_size(self, base: type, length: int, multiplicity: float) -> int:
        return DICTIONARY_SAMPLE_SIZE if base is dict else max(round(SAMPLE_SIZE / multiplicity), MIN_SAMPLE_SIZE)

    def _record_pages(self, addresses: IntArray) -> None:
        self._pages.update((addresses // mmap.PAGESIZE).tolist())
        self.is_exhausted = len(self._pages) >= self._max_page_count


def is_container_type(cls: type) -> bool:
    return issubclass(cls, _CONTAINER_TYPES)


def is_module_namespace(dictionary: dict[Any, Any]) -> bool:
    return type(dictionary) is dict and "__spec__" in dictionary
