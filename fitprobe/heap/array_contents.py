"""The memory that a NumPy array's elements refer to: objects in structured fields, and `StringDType` text."""

import sys
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from fitprobe.heap.addresses import CHUNK_LENGTH, WORD_BYTES, map_words

# A packed string is two words (NumPy's static_string.c). One is its size, with flags in the most significant byte.
_SIZE_WORD_INDEX = 1 if sys.byteorder == "little" else 0
_SIZE_BITS = 8 * (WORD_BYTES - 1)
_FLAG_MASK, _INLINE_STRING_FLAGS = 0xF0, 0x60


def iterate_referenced_objects(array: NDArray[Any]) -> Iterator[Any]:
    """Yield the objects in all object fields of `array`, nested fields included."""
    if array.dtype.kind == "O":
        yield from array.flat
    for name in array.dtype.names or ():
        yield from iterate_referenced_objects(array[name])


def measure_string_bytes(array: NDArray[Any]) -> int:
    """Return the bytes of text outside the buffer of `array`, which must own that buffer. No string is decoded."""
    if array.dtype.kind != "T" or not array.size:
        return 0
    size_words = map_words(array.ctypes.data, 2 * array.size)[_SIZE_WORD_INDEX::2]
    chunks = (size_words[start : start + CHUNK_LENGTH] for start in range(0, array.size, CHUNK_LENGTH))
    return sum(
        int((chunk & (1 << _SIZE_BITS) - 1)[(chunk >> _SIZE_BITS) & _FLAG_MASK != _INLINE_STRING_FLAGS].sum())
        for chunk in chunks
    )
