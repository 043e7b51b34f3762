"""Size functions for the standard library's buffers that `__sizeof__` omits."""

import ctypes
import io
import mmap
from typing import Any

from fitprobe.heap.addresses import HEADER_BYTES
from fitprobe.heap.type_registry import Payload, SizeFunction
from fitprobe.tracefile.labels import ContentKind, ContentLabel
from fitprobe.tracefile.schema import MemoryKind

_CTYPES_BASE: Any = ctypes.Array.__base__
_owns_ctypes_buffer = vars(_CTYPES_BASE)["_b_needsfree_"].__get__
_CTYPES_INLINE_BYTES = 16  # a value up to this size is stored in the object
_STRINGIO_ACCUMULATING_STATE = 2
_UCS4_BYTES = 4


class _StringIOFields(ctypes.Structure):
    """The leading fields of `stringio` in CPython's Modules/_io/stringio.c."""

    _fields_ = (
        ("buf", ctypes.c_void_p),
        ("pos", ctypes.c_ssize_t),
        ("string_size", ctypes.c_ssize_t),
        ("buf_size", ctypes.c_size_t),
        ("state", ctypes.c_int),
    )


def build_size_functions(*, include_mmap: bool) -> dict[type, SizeFunction]:
    """`include_mmap` requires that the caller discards the payloads that map files."""
    size_functions: dict[type, SizeFunction] = {io.StringIO: _measure_string_io, _CTYPES_BASE: _measure_ctypes_buffer}
    return size_functions | ({mmap.mmap: _measure_mapping} if include_mmap else {})


def _measure_string_io(stream: io.StringIO) -> list[Payload]:
    """Read the object's fields, because `getvalue` would copy the text."""
    if vars(io.StringIO)["closed"].__get__(stream):
        return []
    fields = _StringIOFields.from_address(id(stream) + HEADER_BYTES)
    # Text that was only appended is stored as `str`, which takes at least one byte per character.
    accumulated_bytes = fields.string_size if fields.state == _STRINGIO_ACCUMULATING_STATE else 0
    return [
        Payload(
            MemoryKind.OBJECT,
            _UCS4_BYTES * fields.buf_size + accumulated_bytes,
            ContentLabel(ContentKind.OBJECT, "StringIO"),
        )
    ]


def _measure_ctypes_buffer(value: Any) -> list[Payload]:
    if not _owns_ctypes_buffer(value) or ctypes.sizeof(value) <= _CTYPES_INLINE_BYTES:
        return []
    return [
        Payload(
            MemoryKind.OBJECT,
            ctypes.sizeof(value),
            ContentLabel(ContentKind.OBJECT, "ctypes buffer"),
            ctypes.addressof(value),
        )
    ]


def _measure_mapping(mapping: mmap.mmap) -> list[Payload]:
    """Read the address from the first field: while a buffer is exported, `close` in another thread would raise."""
    address = ctypes.c_size_t.from_address(id(mapping) + HEADER_BYTES).value
    return [
        Payload(
            MemoryKind.OBJECT, mmap.mmap.__len__(mapping), ContentLabel(ContentKind.OBJECT, "memory mapping"), address
        )
    ]
