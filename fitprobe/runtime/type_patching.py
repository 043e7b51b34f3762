"""Replaces a method of an extension type, whose attributes `setattr` cannot change."""

import ctypes
import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_invalidate_type_cache = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))

_patch_counts: Counter[tuple[type, str]] = Counter()
_originals: dict[tuple[type, str], object] = {}


@contextmanager
def patch_extension_type(cls: type, name: str, replacement: object) -> Iterator[None]:
    """Set the attribute `name` of `cls` until the last of the overlapping blocks that patch it has ended."""
    (namespace,) = gc.get_referents(vars(cls))  # the dictionary behind the read-only proxy
    _originals.setdefault((cls, name), namespace[name])
    _patch_counts[cls, name] += 1
    namespace[name] = replacement
    _invalidate_type_cache(cls)
    try:
        yield
    finally:
        _patch_counts[cls, name] -= 1
        if not _patch_counts[cls, name]:
            namespace[name] = _originals[cls, name]
            _invalidate_type_cache(cls)
