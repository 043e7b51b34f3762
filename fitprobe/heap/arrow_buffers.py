"""Size functions for pyarrow's containers, which also back pandas' string columns. Does not import pyarrow."""

from collections.abc import Iterator
from typing import Any

from fitprobe.heap.introspection import get_loaded_global, is_instance
from fitprobe.heap.type_registry import Payload, SizeFunction
from fitprobe.tracefile.labels import ContentKind, ContentLabel
from fitprobe.tracefile.schema import MemoryKind


def build_size_functions() -> dict[type, SizeFunction]:
    size_functions: dict[str, SizeFunction] = {
        "Buffer": lambda buffer: _measure_buffer(buffer, "Arrow buffer"),
        "Array": lambda array: list(_measure_array(array, "Arrow array")),
        "ChunkedArray": lambda column: list(_measure_column(column, "Arrow array")),
        "Table": lambda table: [
            payload for column in table.columns for payload in _measure_column(column, "Arrow table")
        ],
        "RecordBatch": lambda batch: [
            payload for array in batch.columns for payload in _measure_array(array, "Arrow record batch")
        ],
    }
    return {cls: function for name, function in size_functions.items() if (cls := _get_class(name)) is not None}


def _get_class(name: str) -> Any:
    return get_loaded_global("pyarrow.lib", name)


def _measure_buffer(buffer: Any, label: str) -> list[Payload]:
    while (parent := buffer.parent) is not None:  # a slice keeps its whole parent alive
        buffer = parent
    return (
        [Payload(MemoryKind.ARRAY, buffer.size, ContentLabel(ContentKind.OBJECT, label), buffer.address)]
        if buffer.is_cpu
        else []
    )


def _measure_array(array: Any, label: str) -> Iterator[Payload]:
    for buffer in _get_class("Array").buffers(array):  # a subclass for an extension type may override `buffers`
        yield from () if buffer is None else _measure_buffer(buffer, label)
    if is_instance(array, _get_class("DictionaryArray")):
        yield from _measure_array(array.dictionary, label)


def _measure_column(column: Any, label: str) -> Iterator[Payload]:
    for chunk in column.chunks:
        yield from _measure_array(chunk, label)
