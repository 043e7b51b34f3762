"""Vectorized reads of object addresses, and a hash table from address to node index."""

import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.signedinteger[Any]]
BoolArray = NDArray[np.bool_]

WORD_BYTES = ctypes.sizeof(ctypes.c_void_p)
HEADER_BYTES = object.__basicsize__  # ends with the pointer to the type
CHUNK_LENGTH = 65_536  # elements per pass; keeps the temporary arrays small enough for the CPU cache
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def get_addresses(objects: list[Any]) -> IntArray:
    """Return `[id(obj) for obj in objects]`, read from the list's item array, which is about 30 times faster."""
    return _map_items(objects).copy() if objects else np.empty(0, np.intp)


def _map_items(objects: list[Any]) -> IntArray:
    items_address = ctypes.c_size_t.from_address(id(objects) + HEADER_BYTES + WORD_BYTES).value
    return map_words(items_address, len(objects))


def get_type_addresses(addresses: IntArray) -> IntArray:
    """Return `id(type(obj))` for each address. The caller must keep the objects alive."""
    return read_fields(addresses, HEADER_BYTES - WORD_BYTES)


def read_fields(addresses: IntArray, offset_bytes: int) -> IntArray:
    """Return the word at `offset_bytes` in the object at each address. The caller must keep the objects alive."""
    if not addresses.size:
        return addresses.copy()
    min_address = int(addresses.min())
    memory = map_words(min_address + offset_bytes, (int(addresses.max()) - min_address) // WORD_BYTES + 1)
    return memory[(addresses - min_address) // WORD_BYTES]


def select_objects(objects: list[Any], is_selected: Callable[[IntArray], BoolArray]) -> list[Any]:
    """Return the objects whose addresses `is_selected` accepts. It gets one chunk at a time, to limit the memory."""
    selected: list[Any] = []
    for start in range(0, len(objects), CHUNK_LENGTH):
        addresses = _map_items(objects)[start : start + CHUNK_LENGTH]
        selected += map(objects.__getitem__, (start + np.flatnonzero(is_selected(addresses))).data)
    return selected


def take_chunked(table: NDArray[Any], indexes: IntArray) -> NDArray[Any]:
    """Return `table[indexes]`, without the 64-bit copy that numpy makes of all `indexes`."""
    result = np.empty(len(indexes), table.dtype)
    for start in range(0, len(indexes), CHUNK_LENGTH):
        table.take(indexes[start : start + CHUNK_LENGTH], out=result[start : start + CHUNK_LENGTH], mode="wrap")
    return result


def is_member(values: IntArray, members: IntArray, *, is_sorted: bool = False) -> BoolArray:
    """Return `np.isin(values, members)`. That function imports `numpy.ma`, which adds 1 MB to a worker."""
    members = members if is_sorted else np.sort(members)
    return np.asarray(np.searchsorted(members, values, side="right") > np.searchsorted(members, values))


def map_words(start_address: int, word_count: int) -> IntArray:
    interface = {"data": (start_address, True), "shape": (word_count,), "typestr": np.dtype(np.intp).str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class AddressIndex:
    """Assigns consecutive indexes to distinct 64-bit keys. Uses open addressing, with one numpy pass per probe."""

    def __init__(self, expected_size: int = 0) -> None:
        self.size = 0
        self._allocate_table(expected_size)

    @property
    def keys(self) -> IntArray:
        return self._keys[: self.size]

    def find_keys(self, keys: IntArray) -> IntArray:
        """Return the index of each key, or -1 if it is absent."""
        chunks = [
            self._probe_table(keys[start : start + CHUNK_LENGTH], None) for start in range(0, len(keys), CHUNK_LENGTH)
        ]
        return np.concatenate([np.empty(0, np.int32), *chunks])

    def add_keys(self, keys: IntArray) -> tuple[IntArray, IntArray]:
        """Insert `keys`.

        Return the index of each key and, for each new index, the offset of one occurrence in `keys`.
        """
        key_indexes: list[IntArray] = [np.empty(0, np.int32)]
        new_key_offsets: list[IntArray] = [np.empty(0, np.intp)]
        for start in range(0, len(keys), CHUNK_LENGTH):
            chunk, chunk_offsets = keys[start : start + CHUNK_LENGTH], list[IntArray]()
            if self.size + len(chunk) > len(self._keys):
                old_keys = self.keys
                self._allocate_table(self.size + len(chunk))
                for first_index in range(0, len(old_keys), CHUNK_LENGTH):
                    self._insert_existing_keys(old_keys[first_index : first_index + CHUNK_LENGTH], first_index)
            key_indexes.append(self._probe_table(chunk, chunk_offsets))
            new_key_offsets += [start + offsets for offsets in chunk_offsets]
        return np.concatenate(key_indexes), np.concatenate(new_key_offsets)

    def _allocate_table(self, capacity: int) -> None:
        self._hash_bits = max(10, (2 * capacity).bit_length())
        self._table = np.full(1 << self._hash_bits, -1, np.int32)
        self._keys = np.zeros(1 << (self._hash_bits - 1), np.int64)

    def _insert_existing_keys(self, old_keys: IntArray, first_index: int) -> None:
        self._keys[first_index : first_index + len(old_keys)] = old_keys
        key_indexes, slots = (
            np.arange(first_index, first_index + len(old_keys), dtype=np.int32),
            self._compute_slots(old_keys),
        )
        while key_indexes.size:
            is_vacant = self._table[slots] < 0
            self._table[slots[is_vacant]] = key_indexes[is_vacant]
            has_collided = self._table[slots] != key_indexes
            key_indexes, slots = key_indexes[has_collided], (slots[has_collided] + 1) & (len(self._table) - 1)

    def _compute_slots(self, keys: IntArray) -> IntArray:
        hashes = keys.astype(np.int64, copy=False).view(np.uint64) * _GOLDEN_RATIO
        hashes >>= np.uint64(64 - self._hash_bits)
        return hashes.view(np.int64)

    def _probe_table(self, keys: IntArray, new_key_offsets: list[IntArray] | None) -> IntArray:
        key_indexes = np.empty(len(keys), np.int32)
        pending: IntArray = np.arange(len(keys))
        slots = self._compute_slots(keys)
        while pending.size:
            found = self._table.take(slots)
            vacant = np.flatnonzero(found < 0)
            if new_key_offsets is not None and vacant.size:
                vacant_slots = slots[vacant]
                self._table[vacant_slots] = vacant  # if several keys compete for a slot, one write survives
                inserted = vacant[self._table[vacant_slots] == vacant]
                self._table[slots[inserted]] = np.arange(self.size, self.size + len(inserted))
                self._keys[self.size : self.size + len(inserted)] = keys[inserted]
                self.size += len(inserted)
                new_key_offsets.append(pending[inserted])
                found[vacant] = self._table[vacant_slots]
            key_indexes[pending] = found
            collided = np.flatnonzero((self._keys.take(found) != keys) & (found >= 0))
            pending, keys, slots = pending[collided], keys[collided], (slots[collided] + 1) & (len(self._table) - 1)
        return key_indexes
