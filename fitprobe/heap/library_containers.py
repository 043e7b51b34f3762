"""Finds the containers on retainer paths that a library defines, and reads their length between snapshots."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from types import MemberDescriptorType
from typing import Any

from fitprobe.heap import atomic, introspection
from fitprobe.heap.edges import get_instance_dictionary
from fitprobe.heap.heap_view import HeapView
from fitprobe.runtime.libraries import describe_library_file
from fitprobe.runtime.source_names import is_name_in_file
from fitprobe.tracefile.fields import LibraryFile

MAX_NESTED_CONTAINERS = 16


class ContainerProbe:
    """Reads one attribute of an object, class or module, which it does not keep alive."""

    def __init__(self, get_owner: Callable[[], Any], name: str) -> None:
        self._get_owner, self._name = get_owner, name

    def count_entries(self) -> int:
        """Return the length of the value and of its first containers. Any other value counts as its address."""
        owner = self._get_owner()
        if owner is None:
            return 0
        if introspection.is_instance(owner, type):
            owner = introspection.get_namespace(owner).copy()  # type: ignore[attr-defined]
        elif type(owner) is not dict:
            owner = get_instance_dictionary(id(owner), None)
        batch = atomic.Batch.read_iterable(map(dict.get, [owner], [self._name]))
        if batch.array_indexes:
            return batch.arrays.nbytes[0]
        [value] = batch.objects
        if not introspection.is_instance(value, dict):
            return _get_length(value) if issubclass(type(value), introspection.CONTAINER_TYPES) else id(value)
        items = atomic.Batch.read_iterable(islice(atomic.iterate_lazily(dict.values, value), MAX_NESTED_CONTAINERS))
        return dict.__len__(value) + sum(map(_get_length, items.objects))


def find_defining_library(view: HeapView, owner_node: int, name: str) -> LibraryFile | None:
    """Return the first library file that defines the module or a base class of the owner, and has `name` in it."""
    owner = view.graph.objects[owner_node]
    if view.is_namespace(owner_node):
        filenames = [filename for filename in [dict.get(owner, "__file__")] if type(filename) is str]
    else:
        bases = introspection.get_mro(owner if introspection.is_instance(owner, type) else view.get_type(owner_node))
        defining_class = next((base for base in bases if name in introspection.get_namespace(base)), None)
        bases = bases if defining_class is None else (defining_class,)  # such as a cached method of the user's
        filenames = [filename for base in bases for filename in introspection.list_source_files(base)]
    libraries = (describe_library_file(filename) for filename in filenames if is_name_in_file(name, filename))
    library = next(filter(None, libraries), None)
    # One part of a library can add an attribute to the objects of another.
    return library or (describe_library_file(filenames[0]) if filenames else None)


def create_probe(view: HeapView, owner_node: int, name: str) -> ContainerProbe | None:
    owner = view.graph.objects[owner_node]
    if view.is_namespace(owner_node):
        return ContainerProbe(lambda: owner, name)
    slot = introspection.get_namespace(type(owner)).get(name)
    if type(slot) is MemberDescriptorType and view.is_namespace(parent := int(view.forest.parent[owner_node])):
        global_name = view.get_edge_label(view.get_edge_labels(parent), owner_node).name
        return ContainerProbe(partial(_read_global_slot, view.graph.objects[parent], global_name, slot), name)
    if not introspection.has_instance_dictionary(type(owner)):
        return None
    try:
        return ContainerProbe(weakref.ref(owner), name)
    except TypeError:
        return None


def _read_global_slot(namespace: dict[str, Any], global_name: str, slot: MemberDescriptorType) -> dict[str, Any] | None:
    """Return the slot as an instance dictionary. Its owner is found by name, as it may allow no weak reference."""
    with suppress(AttributeError, TypeError):
        return {slot.__name__: slot.__get__(namespace.get(global_name), object)}
    return None


def _get_length(value: Any) -> int:
    base = next((base for base in introspection.CONTAINER_TYPES if introspection.is_instance(value, base)), None)
    return int(base.__len__(value)) if base else 0
