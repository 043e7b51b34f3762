"""Limits the memory that a heap traversal allocates."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fitprobe.heap.addresses import BoolArray, IntArray
from fitprobe.heap.introspection import CONTAINER_TYPES

UNLIMITED_BYTES = 2**50
SMALL_NODE_BYTES = 200  # cost of one node until the end of the snapshot
LARGE_NODE_BYTES = 800  # cost of an array, or of an object that may be a tensor

_SMALL_TYPE_IDS = frozenset(map(id, (*CONTAINER_TYPES, str, bytes, int, float)))


class MemoryBudget:
    def __init__(self, max_bytes: int) -> None:
        self.remaining_bytes = max_bytes
        self.has_skipped_nodes = False
        self._bytes_by_type, self._base_by_type = np.empty(0, np.int64), np.empty(0, np.int8)

    def register_types(self, types: list[type]) -> None:
        """Record the cost of the new entries of `types`, which lists all types so far by type index."""
        new_types = types[len(self._bytes_by_type) :]
        base_indexes = [
            next((index for index, base in enumerate(CONTAINER_TYPES) if issubclass(cls, base)), -1)
            for cls in new_types
        ]
        self._bytes_by_type = np.append(
            self._bytes_by_type,
            [SMALL_NODE_BYTES if id(cls) in _SMALL_TYPE_IDS else LARGE_NODE_BYTES for cls in new_types],
        )
        self._base_by_type = np.append(self._base_by_type, base_indexes)

    def account_nodes(self, type_indexes: IntArray) -> None:
        self.remaining_bytes -= int(self._bytes_by_type[type_indexes].sum())

    def select_within_budget(
        self, type_indexes: IntArray, iterate_objects: Callable[[IntArray], Iterator[Any]]
    ) -> BoolArray:
        """Return the mask of nodes whose references may be read.

        A container is read in full, so it must fit even if each of its entries costs `LARGE_NODE_BYTES`.
        """
        lengths, base_indexes = np.zeros(len(type_indexes), np.int64), self._base_by_type[type_indexes]
        for base_index, base in enumerate(CONTAINER_TYPES):
            if (selected := np.flatnonzero(base_indexes == base_index)).size:
                lengths[selected] = np.fromiter(map(base.__len__, iterate_objects(selected)), np.int64, len(selected))
        max_entries = max(self.remaining_bytes, 0) // LARGE_NODE_BYTES
        is_within_budget = lengths <= max_entries
        is_within_budget &= (np.cumsum(lengths * is_within_budget) <= max_entries) | (lengths == 0)
        self.has_skipped_nodes |= not is_within_budget.all()
        return np.asarray(is_within_budget)
