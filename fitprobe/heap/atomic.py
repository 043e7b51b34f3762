"""Heap reads that no other thread can observe.

Two kinds of object fail when a second reference to them exists: a tuple that `tuple(generator)` is still building, and
an array that its owner is about to `resize`. The interpreter switches threads only between bytecodes, so each read here
is a chain of C callables run by one C call, which releases such objects before it returns. A chain must not contain a
Python function, lambda or generator.
"""

import ctypes
import dis
import gc
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress, count, repeat, starmap
from operator import add, and_, attrgetter, call, is_, is_not, le, not_
from types import CellType, CodeType, FrameType
from typing import Any

import numpy as np

from fitprobe.heap.addresses import (
    HEADER_BYTES,
    BoolArray,
    IntArray,
    get_type_addresses,
    read_fields,
    select_objects,
)

Operation = Callable[[], object]

_get_frame_locals = attrgetter("f_locals")
_write_locals_back = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(("PyFrame_LocalsToFast", ctypes.pythonapi))
_untrack_object = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyObject_GC_UnTrack", ctypes.pythonapi))
_INTERNED_STRING = sys.intern("only in the table of interned strings")
_OBJECT_DTYPE = np.dtype(object)
_BUILTINS_THAT_READ_LOCALS = frozenset({"locals", "vars", "exec", "eval"})


def _get_array_getter(name: str) -> Callable[[Any], Any]:
    """Return the getter of `ndarray` itself, which a subclass cannot override."""
    return vars(np.ndarray)[name].__get__  # type: ignore[no-any-return]


def run_atomically(*operations: Operation) -> None:
    deque(map(call, operations), 0)


def iterate_lazily(function: Callable[..., Iterable[Any]], *arguments: Any) -> Iterator[Any]:
    """Return an iterator over `function(*arguments)` that makes the call when its first item is requested."""
    return chain.from_iterable(starmap(function, [arguments]))


def list_tracked_objects(should_exclude: Callable[[IntArray, IntArray], BoolArray] | None = None) -> list[Any]:
    """Return the GC-tracked objects, except tuples, cells and those that `should_exclude` selects.

    Tuples and cells are reached through their referrers. A cell may belong to the variable that receives this list,
    which would make the whole heap part of a reference cycle. The interpreter's table of interned strings is omitted
    too: it keeps none of them alive, and is often the largest container.
    """
    all_objects: list[list[Any]] = []  # has the one list, since a copy would miss the CPU cache at every object
    results: list[list[Any]] = []  # the result contains the operations, so they must not refer to it either
    is_no_tuple = map(is_not, map(type, chain.from_iterable(all_objects)), repeat(tuple))
    run_atomically(
        partial(all_objects.extend, starmap(gc.get_objects, [()])),
        partial(results.extend, map(list, [compress(chain.from_iterable(all_objects), is_no_tuple)])),
        partial(deque, map(list.clear, all_objects), 0),
    )
    return select_objects(results.pop(), partial(_is_start_object, should_exclude))


def _is_start_object(
    should_exclude: Callable[[IntArray, IntArray], BoolArray] | None, addresses: IntArray
) -> BoolArray:
    type_addresses = get_type_addresses(addresses)
    is_excluded: BoolArray = type_addresses == id(CellType)
    if should_exclude:
        is_excluded |= should_exclude(addresses, type_addresses)
    if sys.version_info >= (3, 14):  # earlier versions track no dictionary of strings
        dictionaries = np.flatnonzero(type_addresses == id(dict))
        is_long = read_fields(addresses[dictionaries], HEADER_BYTES) >= sys.getunicodeinternedsize() // 2
        for index in dictionaries[is_long].tolist():
            dictionary = ctypes.cast(int(addresses[index]), ctypes.py_object).value
            is_excluded[index] |= dictionary.get(_INTERNED_STRING) is _INTERNED_STRING
    return ~is_excluded


@dataclass
class ArrayColumns:
    """Metadata of arrays, one column per attribute, which is stored instead of references to the arrays."""

    addresses: list[int] = field(default_factory=list)
    nbytes: list[int] = field(default_factory=list)
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    dtypes: list[np.dtype[Any]] = field(default_factory=list)
    bases: list[Any] = field(default_factory=list)  # a base has views, so it cannot be resized anyway
    buffer_addresses: list[int] = field(default_factory=list)
    owns_objects: list[bool] = field(default_factory=list)
    elements: list[list[Any]] = field(default_factory=list)  # one list per array that owns Python objects
    # The other arrays whose elements own memory. No chain can read them, so they depend on `delay_array_resize`.
    indirect_arrays: list[Any] = field(default_factory=list)

    def build_operations(self, arrays: list[Any]) -> list[Operation]:
        data_fields = map(ctypes.c_size_t.from_address, map(add, self.addresses, repeat(HEADER_BYTES)))
        ownership_flags = map(and_, map(is_, self.dtypes, repeat(_OBJECT_DTYPE)), map(is_, self.bases, repeat(None)))
        has_references = map(and_, map(attrgetter("hasobject"), self.dtypes), map(is_, self.bases, repeat(None)))
        indirect_flags = map(and_, has_references, map(not_, self.owns_objects))
        return [
            partial(self.addresses.extend, map(id, arrays)),
            partial(self.nbytes.extend, map(_get_array_getter("nbytes"), arrays)),
            partial(self.shapes.extend, map(_get_array_getter("shape"), arrays)),
            partial(self.dtypes.extend, map(_get_array_getter("dtype"), arrays)),
            partial(self.bases.extend, map(_get_array_getter("base"), arrays)),
            partial(self.buffer_addresses.extend, map(attrgetter("value"), data_fields)),
            partial(self.owns_objects.extend, ownership_flags),
            partial(
                self.elements.extend, map(list, map(_get_array_getter("flat"), compress(arrays, self.owns_objects)))
            ),
            partial(self.indirect_arrays.extend, compress(arrays, indirect_flags)),
        ]


@dataclass
class Batch:
    """Objects that are safe to reference. Each array is replaced by None, and its metadata is in `arrays`."""

    objects: list[Any] = field(default_factory=list)
    array_indexes: list[int] = field(default_factory=list)
    arrays: ArrayColumns = field(default_factory=ArrayColumns)

    @classmethod
    def read_iterable(
        cls, source: Iterable[Any], before: Iterable[Operation] = (), after: Iterable[Operation] = ()
    ) -> "Batch":
        batch, arrays = cls(), list[Any]()
        objects, indexes = batch.objects, batch.array_indexes
        run_atomically(
            *before,
            partial(objects.extend, source),
            partial(indexes.extend, compress(count(), map(is_, map(type, objects), repeat(np.ndarray)))),
            partial(arrays.extend, map(objects.__getitem__, indexes)),
            *batch.arrays.build_operations(arrays),
            partial(deque, map(objects.__setitem__, indexes, repeat(None)), 0),
            arrays.clear,
            *after,
        )
        return batch


def read_referents(referrers: list[Any]) -> Batch:
    return Batch.read_iterable(iterate_lazily(gc.get_referents, *referrers))


def read_with_reference_counts(source: Iterable[Any]) -> tuple[Batch, list[int]]:
    """Each count includes one reference for each occurrence in `source`, and the argument of `getrefcount`."""
    items: list[Any] = []
    reference_counts: list[int] = []
    before = [partial(items.extend, source), partial(reference_counts.extend, map(sys.getrefcount, items))]
    return Batch.read_iterable(items, before, [items.clear]), reference_counts


def read_variables(
    scopes: list[FrameType | dict[str, Any]], *, are_frames_in_graph: bool = False
) -> tuple[list[list[Any]], Batch]:
    """Return the variable names of each frame or module dictionary, and all their values in the same order.

    `are_frames_in_graph` means that a heap graph refers to each frame's `f_locals`.
    """
    frames = [scope for scope in scopes if isinstance(scope, FrameType) and sys.version_info < (3, 13)]
    # Up to Python 3.12, reading `f_locals` leaves a copy on the frame that would keep its values alive.
    # The copy is cleared, unless it has another referrer, such as a debugger.
    addresses = list(map(id, frames))
    is_unshared: list[bool] = []
    reference_counts = map(sys.getrefcount, map(_get_frame_locals, frames))
    readers = [partial(getattr, scope, "f_locals") if isinstance(scope, FrameType) else scope.copy for scope in scopes]
    copies: list[dict[str, Any]] = []
    names: list[list[Any]] = []
    stale_copies: list[dict[str, Any]] = []
    batch = Batch.read_iterable(
        chain.from_iterable(map(dict.values, copies)),
        before=[
            partial(copies.extend, map(dict, map(call, readers))),
            partial(names.extend, map(list, copies)),
            # The frame and the argument.
            partial(is_unshared.extend, map(le, reference_counts, repeat(2 + are_frames_in_graph))),
            partial(stale_copies.extend, map(_get_frame_locals, compress(frames, is_unshared))),
            # This changes no value, but stops a trace or profile hook from writing the emptied copy back later.
            partial(deque, map(_write_locals_back, compress(addresses, is_unshared), repeat(0)), 0),
            partial(deque, map(dict.clear, stale_copies), 0),
            # Otherwise the next `list_tracked_objects` would count as another referrer. A dictionary is tracked again
            # when it is filled.
            partial(deque, map(_untrack_object, map(id, stale_copies)), 0),
        ],
        after=[copies.clear],
    )
    return names, batch


def has_readable_locals(code: CodeType) -> bool:
    """Return False for module and class bodies, and if a read would modify a `locals()` result that `code` uses."""
    is_function = code.co_flags & 1  # CO_OPTIMIZED
    if not is_function or sys.version_info >= (3, 13) or _BUILTINS_THAT_READ_LOCALS.isdisjoint(code.co_names):
        return bool(is_function)
    # `co_names` also has attributes, as in `model.eval()`.
    global_names = (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    return _BUILTINS_THAT_READ_LOCALS.isdisjoint(global_names)


def index_keys_by_value(mapping: dict[Any, Any]) -> dict[int, Any]:
    return dict(zip(map(id, iterate_lazily(dict.values, mapping)), iterate_lazily(dict.keys, mapping), strict=True))


def read_keys(dictionaries: list[Any], base: Any) -> tuple[list[Any], list[int]]:
    """Return the concatenated keys of `dictionaries`, which are instances of `base`, and the length of each."""
    keys: list[Any] = []
    lengths: list[int] = []
    run_atomically(
        partial(lengths.extend, map(base.__len__, dictionaries)),
        partial(keys.extend, chain.from_iterable(map(base.__iter__, dictionaries))),
    )
    return keys, lengths


def group_addresses_by_tuple(addresses: set[int]) -> list[list[int]]:
    """Return, for each GC-tracked tuple that contains objects at `addresses`, the addresses of those objects."""
    objects: list[Any] = []
    results: list[list[int]] = []
    tuples = compress(objects, map(is_, map(type, objects), repeat(tuple)))
    # Unlike iteration, `get_referents` skips the empty slots of a tuple that is still being built.
    groups = filter(None, map(addresses.intersection, map(partial(map, id), map(gc.get_referents, tuples))))
    run_atomically(
        partial(objects.extend, iterate_lazily(gc.get_objects)),
        partial(results.extend, map(list, groups)),
        objects.clear,
    )
    return results


def read_attribute_address(getter: Callable[[Any], Any], obj: Any) -> int:
    return next(map(id, map(getter, [obj])))
