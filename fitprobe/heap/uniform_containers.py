"""Lets a full-heap traversal sample a very long container, once a cheap pass has shown that no item is large.

The pass builds no graph, so it takes a tenth of a traversal's time and little of its memory.
"""

import gc
from collections.abc import Collection
from enum import IntEnum
from types import NoneType
from typing import Any

import numpy as np

from fitprobe.heap import introspection
from fitprobe.heap.addresses import (
    HEADER_BYTES,
    BoolArray,
    IntArray,
    get_addresses,
    get_type_addresses,
    is_member,
    read_fields,
    select_objects,
)
from fitprobe.heap.sampling import SAMPLED_TYPES, HeapSampler

MIN_CHECKED_LENGTH = 100_000  # a shorter container is read in full
MAX_ITEM_LENGTH, MAX_TEXT_LENGTH, MAX_ITEM_DEPTH = 1_000, 64_000, 8
ITEMS_PER_READ = 4_096


class _ItemKind(IntEnum):
    LEAF = 0
    TEXT = 1
    CONTAINER = 2
    INSTANCE = 3
    OTHER = 4  # it may own memory of any size


# In text and containers, the first field after the header is the length.
_KINDS_BY_BASE: dict[type, _ItemKind] = {
    **dict.fromkeys((type, NoneType, int, float), _ItemKind.LEAF),
    **dict.fromkeys((str, bytes), _ItemKind.TEXT),
    **dict.fromkeys(introspection.CONTAINER_TYPES, _ItemKind.CONTAINER),
}
_MAX_LENGTHS = {_ItemKind.TEXT: MAX_TEXT_LENGTH, _ItemKind.CONTAINER: MAX_ITEM_LENGTH}


class FullHeapSampler(HeapSampler):
    def __init__(self, *, shares_pages: bool = False) -> None:
        """With `shares_pages`, a container of untracked objects is sampled unchecked: a pass would copy their pages."""
        super().__init__()
        self._shares_pages = shares_pages
        self._uniform_addresses: set[int] = set()

    def is_sampled(self, container: Any) -> bool:
        return id(container) in self._uniform_addresses or (
            self._shares_pages
            and super().is_sampled(container)
            and not any(map(gc.is_tracked, self._sample_references(container, 1.0)[0]))
        )

    def exclude_sampled_items(self, objects: list[Any], payload_types: Collection[type]) -> list[Any]:
        chunks, checker = list[IntArray](), _ItemChecker(payload_types)
        for container in select_objects(objects, _is_long_container):
            if not self.is_sampled(container) and (item_chunks := checker.list_small_items(container)) is not None:
                self._uniform_addresses.add(id(container))
                chunks += item_chunks
        if not chunks:
            return objects
        (item_addresses := np.concatenate(chunks)).sort()
        return select_objects(objects, lambda addresses: ~is_member(addresses, item_addresses, is_sorted=True))


def _is_long_container(addresses: IntArray) -> BoolArray:
    is_long = np.isin(get_type_addresses(addresses), get_addresses(list(SAMPLED_TYPES)))
    is_long[is_long] = read_fields(addresses[is_long], HEADER_BYTES) >= MIN_CHECKED_LENGTH
    return is_long


class _ItemChecker:
    def __init__(self, payload_types: Collection[type]) -> None:
        self._payload_types = payload_types
        self._kinds_by_address: dict[int, _ItemKind] = {}

    def list_small_items(self, container: Any) -> list[IntArray] | None:
        """Return the addresses of the containers and instances under `container`, or None if any may be large."""
        items, chunks = gc.get_referents(container), list[IntArray]()
        for start in range(0, len(items), ITEMS_PER_READ):
            objects = items[start : start + ITEMS_PER_READ]
            for _ in range(MAX_ITEM_DEPTH):
                kinds = self._classify_objects(objects, addresses := get_addresses(objects))
                if (kinds == _ItemKind.OTHER).any():
                    return None
                # An object that many items share is read once.
                indexes = np.flatnonzero(kinds >= _ItemKind.CONTAINER)
                referrer_addresses, offsets = np.unique(addresses[indexes], return_index=True)
                if not offsets.size:
                    break
                chunks.append(referrer_addresses)
                objects = gc.get_referents(*map(objects.__getitem__, indexes[offsets].data))
            else:
                return None
        return chunks

    def _classify_objects(self, objects: list[Any], addresses: IntArray) -> IntArray:
        type_addresses, kinds = get_type_addresses(addresses), np.empty(len(objects), np.int8)
        for type_address in np.unique(type_addresses).tolist():
            indexes = np.flatnonzero(type_addresses == type_address)
            if type_address not in self._kinds_by_address:
                self._kinds_by_address[type_address] = self._classify_type(type(objects[indexes[0]]))
            kind = self._kinds_by_address[type_address]
            is_long = kind in _MAX_LENGTHS and read_fields(addresses[indexes], HEADER_BYTES).max() > _MAX_LENGTHS[kind]
            kinds[indexes] = _ItemKind.OTHER if is_long else kind
        return kinds

    def _classify_type(self, cls: type) -> _ItemKind:
        if any(type.__subclasscheck__(base, cls) for base in self._payload_types):
            return _ItemKind.OTHER
        is_python_class = not any(map(introspection.is_native, introspection.get_mro(cls)[:-1]))
        kinds = (kind for base, kind in _KINDS_BY_BASE.items() if issubclass(cls, base))
        return next(kinds, _ItemKind.INSTANCE if is_python_class else _ItemKind.OTHER)
