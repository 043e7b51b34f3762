"""Measures the bytes of each node, including its payload and counting each shared buffer once."""

import array
import io
import mmap
import sys
from collections import OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from fitprobe.heap import arrow_buffers, buffers, introspection
from fitprobe.heap.addresses import BoolArray, IntArray
from fitprobe.heap.file_mappings import FileMappings, read_file_mappings
from fitprobe.heap.graph import ArrayMetadata, Graph
from fitprobe.heap.type_registry import Payload, SizeFunction, TypeRegistry
from fitprobe.tracefile.labels import ContentKind, ContentLabel
from fitprobe.tracefile.schema import MemoryKind, ObjectRole

MEMORY_KINDS = list(MemoryKind)
OBJECT_ROLES = list(ObjectRole)

_SELF_SIZED_TYPES = (
    *(str, bytes, bytearray, int, array.array),
    *(list, set, frozenset, deque, OrderedDict, *introspection.DICTIONARY_TYPES),
    *(io.BytesIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom),
)
_BUFFER_OWNER_TYPES = (np.ndarray, bytes, bytearray, array.array, memoryview, mmap.mmap)
_BYTES_PER_ATTRIBUTE = 8
ALIGNMENT_BYTES = 16  # of every allocation: a float takes 32 bytes, not 24


@dataclass(frozen=True)
class Sizes:
    bytes: IntArray
    kind: IntArray  # index in MEMORY_KINDS
    role: IntArray  # index in OBJECT_ROLES, or -1
    on_device: BoolArray
    labels: dict[int, ContentLabel]  # of the nodes that have a payload


def measure_sizes(graph: Graph, registry: TypeRegistry) -> Sizes:
    sizes = np.array([introspection.get_fixed_size(cls) for cls in graph.types], np.int64)[graph.type_indexes]
    fixed_reference_counts = np.array([introspection.count_fixed_references(cls) for cls in graph.types], np.int32)
    reference_counts = np.diff(graph.offsets)
    reference_counts[list(graph.arrays)] = 0  # they are part of the payload
    sizes += _BYTES_PER_ATTRIBUTE * np.maximum(reference_counts - fixed_reference_counts[graph.type_indexes], 0)
    base_ids_by_type = [[id(base) for base in introspection.get_mro(cls)] for cls in graph.types]

    def find_nearest_base(table: Mapping[type, Any]) -> IntArray:
        """Return, for each node, the index in `table` of its nearest base class there, or -1."""
        indexes = {id(cls): index for index, cls in enumerate(table)}
        table_indexes = [next((indexes[base] for base in bases if base in indexes), -1) for bases in base_ids_by_type]
        return np.where(graph.is_skipped, -1, np.array(table_indexes, np.int8)[graph.type_indexes])

    self_sized_base = find_nearest_base(dict.fromkeys(_SELF_SIZED_TYPES))
    for index, cls in enumerate(_SELF_SIZED_TYPES):
        nodes = np.flatnonzero(self_sized_base == index)
        objects = graph.iterate_objects(nodes)
        sizes[nodes] = np.fromiter(map(vars(cls).get("__sizeof__", bytes.__len__), objects), np.int64, len(nodes))
        sizes[nodes] += sys.getsizeof(b"") if cls is bytes else 16 * introspection.is_collectable(cls)

    sizes += -sizes % ALIGNMENT_BYTES
    payloads = [(node, _build_array_payload(metadata, registry)) for node, metadata in graph.arrays.items()]
    payloads += [
        (node, payload._replace(bytes=metadata.string_bytes, buffer_address=0))
        for (node, payload), metadata in zip(payloads, graph.arrays.values(), strict=True)
        if metadata.string_bytes
    ]
    file_mappings = read_file_mappings()
    functions_by_type = (
        buffers.build_size_functions(include_mmap=file_mappings is not None)
        | arrow_buffers.build_size_functions()
        | registry.size_functions
    )
    size_functions, size_function_indexes = list(functions_by_type.values()), find_nearest_base(functions_by_type)
    for node in np.flatnonzero(size_function_indexes >= 0).tolist():
        payloads += [
            (node, payload)
            for payload in _measure_payloads(graph.objects[node], size_functions[size_function_indexes[node]])
        ]

    roles = np.array([*(OBJECT_ROLES.index(role) if role else -1 for role in registry.roles.values()), -1], np.int8)
    result = Sizes(
        sizes, np.zeros(graph.size, np.int8), roles[find_nearest_base(registry.roles)], np.zeros(graph.size, bool), {}
    )
    _add_payloads(result, [(node, payload) for node, payload in payloads if payload.bytes], file_mappings)
    if graph.multiplicities is not None:
        sizes[:] = sizes * graph.multiplicities
    return result


def _measure_payloads(obj: object, size_function: SizeFunction) -> list[Payload]:
    try:
        return size_function(obj)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return []  # another thread is still constructing it, or it has been closed


@lru_cache(maxsize=1024)
def _build_array_label(dtype: np.dtype[Any], shape: tuple[int, ...]) -> ContentLabel:
    return ContentLabel(ContentKind.ARRAY, dtype=dtype.name, shape=shape)


def _build_array_payload(metadata: ArrayMetadata, registry: TypeRegistry) -> Payload:
    if metadata.base_type is not None and issubclass(metadata.base_type, _BUFFER_OWNER_TYPES):
        return Payload(MemoryKind.ARRAY, 0)
    if metadata.base_type is not None and introspection.get_type_name(metadata.base_type) == "DummyArray":
        return Payload(MemoryKind.ARRAY, 0)  # stride tricks: a view of another array, whose `nbytes` is meaningless
    is_weight_copy = metadata.dtype.kind in "fV" and registry.is_weight_shaped(metadata.shape)
    kind = MemoryKind.WEIGHT_COPY if is_weight_copy else MemoryKind.ARRAY
    return Payload(kind, metadata.nbytes, _build_array_label(metadata.dtype, metadata.shape), metadata.buffer_address)


def _add_payloads(sizes: Sizes, payloads: list[tuple[int, Payload]], file_mappings: FileMappings | None) -> None:
    if not payloads:
        return
    nodes = np.array([node for node, _ in payloads])
    kinds, lengths, labels, buffer_addresses, on_device = zip(*(payload for _, payload in payloads), strict=True)
    index_by_kind = {kind: index for index, kind in enumerate(MEMORY_KINDS)}
    starts = np.array(buffer_addresses, np.int64)
    unshared_bytes = _compute_unshared_bytes(starts, np.array(lengths, np.int64), nodes)
    if file_mappings:
        unshared_bytes[file_mappings.contains_addresses(starts) & ~np.array(on_device)] = 0
    np.add.at(sizes.bytes, nodes, unshared_bytes)
    sizes.kind[nodes] = [index_by_kind[kind] for kind in kinds]
    sizes.on_device[nodes] = on_device
    sizes.labels.update(zip(nodes.tolist(), labels, strict=True))


def _compute_unshared_bytes(starts: IntArray, lengths: IntArray, nodes: IntArray) -> IntArray:
    """Return each buffer's bytes that no earlier buffer covers. A slice overlaps its base at an offset."""
    order = np.lexsort((nodes, -lengths, starts))
    order = order[starts[order] != 0]
    ends = starts[order] + lengths[order]
    covered_ends = np.concatenate([[0], np.maximum.accumulate(ends)[:-1]]) if order.size else ends
    unshared_bytes = lengths.copy()
    unshared_bytes[order] = np.maximum(ends - np.maximum(starts[order], covered_ends), 0)
    return unshared_bytes
