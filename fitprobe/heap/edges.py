"""Describes the reference from one object to another as an `Edge`."""

import ctypes
import functools
from contextlib import suppress
from types import CellType, FrameType, FunctionType, GeneratorType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

import numpy as np

from fitprobe.heap import atomic, introspection
from fitprobe.heap.addresses import BoolArray, IntArray, get_addresses
from fitprobe.runtime.log_keys import is_allowed_key
from fitprobe.runtime.source_names import is_source_name, redact_code_name
from fitprobe.tracefile.edges import ANY_ITEM, Edge, EdgeKind

CACHE_EDGE = Edge(EdgeKind.CACHE)
# Leads to an object that Python syntax omits: an instance dictionary or a closure cell.
HIDDEN_EDGE = Edge(EdgeKind.INTERNAL)
MAX_NAMED_KEYS = 32

LabelCache = dict[tuple[str, int], Any]
"""The cache of one `HeapView`. Keys: ("fields", class id), ("files", class id), ("owner files", object address)."""

LRU_CACHE_TYPE = type(functools.lru_cache(print))
_get_cell_contents = vars(CellType)["cell_contents"].__get__
# Bypasses the class's `__dict__` getter, which a proxy written in C forwards to the wrapped object.
get_instance_dictionary = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)
_HIDDEN_FIELDS = ("__traceback__", "__context__", "__cause__", "args", "tb_next", "__defaults__", "__kwdefaults__")


class EdgeLabels:
    """The labels of one object's references, by target address."""

    def __init__(
        self, referrer: object, cache: LabelCache, *, is_namespace: bool = False, is_view: bool = False
    ) -> None:
        """`cache` refers to classes, so the caller must not keep it longer than it may keep them alive."""
        self._referrer, self._cache, self._is_view = referrer, cache, is_view
        self._labels: dict[int, Edge] = {}
        self._attributes: dict[int, object] = {}  # not yet checked against source code, which may read a file
        self._files = self._list_source_files(is_namespace)
        # The attributes and keys of a generic container are written in the code of the object that owns it.
        self._searched_files = self._files + cache.get(("owner files", id(referrer)), [])
        if is_namespace:
            self._add_attributes(referrer)
        elif introspection.is_instance(referrer, type):
            proxy = introspection.get_namespace(referrer)  # type: ignore[arg-type]
            self._add_hidden_dictionary(atomic.read_referents([proxy]).objects[0])
        elif referrer is not None:
            self._add_keys()
            self._add_fields()
            self._add_variables()

    @property
    def is_container(self) -> bool:
        return issubclass(type(self._referrer), introspection.CONTAINER_TYPES)

    def has_labels(self, addresses: IntArray) -> BoolArray:
        labeled_addresses = self._labels.keys() | self._attributes.keys()
        if not labeled_addresses:
            return np.zeros(len(addresses), bool)
        return np.fromiter(map(labeled_addresses.__contains__, addresses.tolist()), bool, len(addresses))

    def get_label(self, address: int, target_type: type) -> Edge:
        label = self._labels.get(address)
        if label is None and address in self._attributes:
            attribute = self._attributes[address]
            label = Edge(EdgeKind.ATTRIBUTE, str(attribute)) if self._is_source_identifier(attribute) else ANY_ITEM
        if label is not None:
            self._cache["owner files", address] = self._files or self._searched_files
            return label
        if self._referrer is None:  # an array
            return Edge(EdgeKind.ATTRIBUTE, "base") if self._is_view else ANY_ITEM
        if type(self._referrer) is LRU_CACHE_TYPE:
            return CACHE_EDGE
        if type(self._referrer) is CellType or (target_type is CellType and not self.is_container):
            return HIDDEN_EDGE
        if self.is_container:
            return ANY_ITEM
        if address == id(type(self._referrer)):
            return Edge(EdgeKind.ATTRIBUTE, "__class__")
        return Edge(EdgeKind.INTERNAL, introspection.get_type_name(target_type))

    def _list_source_files(self, is_namespace: bool) -> list[str]:
        referrer: Any = self._referrer
        if is_namespace:
            filename = dict.get(referrer, "__file__")
            return [filename] if type(filename) is str else []
        if type(referrer) is FunctionType:  # `functools.wraps` copies the attributes of the wrapped object
            return [
                referrer.__code__.co_filename,
                *self._list_class_files(type(dict.get(vars(referrer), "__wrapped__"))),
            ]
        return self._list_class_files(referrer if introspection.is_instance(referrer, type) else type(referrer))

    def _list_class_files(self, cls: type) -> list[str]:
        if ("files", id(cls)) not in self._cache:
            files = [
                filename for base in introspection.get_mro(cls) for filename in introspection.list_source_files(base)
            ]
            self._cache["files", id(cls)] = list(dict.fromkeys(files))
        return self._cache["files", id(cls)]  # type: ignore[no-any-return]

    def _is_source_identifier(self, name: object) -> bool:
        return type(name) is str and name.isidentifier() and is_source_name(name, self._searched_files)

    def _is_source_key(self, key: object) -> bool:
        return type(key) is str and is_allowed_key(key, self._is_source_identifier)

    def _add_attributes(self, namespace: Any) -> None:
        self._attributes |= atomic.index_keys_by_value(namespace)

    def _add_hidden_dictionary(self, namespace: object) -> None:
        if introspection.is_instance(namespace, dict):
            self._add_attributes(namespace)
            if namespace is self._referrer:  # the object is its own `__dict__`, so its keys are attributes
                self._labels.clear()
            self._labels[id(namespace)] = HIDDEN_EDGE

    def _add_keys(self) -> None:
        referrer: Any = self._referrer
        if introspection.is_instance(referrer, dict) and dict.__len__(referrer) <= MAX_NAMED_KEYS:
            keys = atomic.index_keys_by_value(referrer)
            # All keys of a record are in source code; a table that gains entries must keep one path for them all.
            if all(map(self._is_source_key, keys.values())):
                self._labels.update({address: Edge(EdgeKind.KEY, str(key)) for address, key in keys.items()})

    def _add_fields(self) -> None:
        if introspection.has_instance_dictionary(type(self._referrer)):
            self._add_hidden_dictionary(get_instance_dictionary(id(self._referrer), None))
        for cls in introspection.get_mro(type(self._referrer))[:-1]:
            if ("fields", id(cls)) not in self._cache:
                self._cache["fields", id(cls)] = _list_field_getters(cls)
            for name, getter in self._cache["fields", id(cls)]:
                with suppress(AttributeError, TypeError, ValueError):
                    address = atomic.read_attribute_address(getter, self._referrer)
                    if introspection.is_native(cls):
                        self._labels[address] = Edge(EdgeKind.ATTRIBUTE, name)
                    else:
                        self._attributes[address] = name

    def _add_variables(self) -> None:
        referrer = self._referrer
        if type(referrer) is FunctionType and referrer.__closure__:
            self._labels[id(referrer.__closure__)] = HIDDEN_EDGE
            for name, cell in zip(referrer.__code__.co_freevars, referrer.__closure__, strict=True):
                self._labels[id(cell)] = HIDDEN_EDGE
                with suppress(ValueError):  # an empty cell
                    edge = Edge(EdgeKind.CLOSURE_VARIABLE, redact_code_name(name, referrer.__code__))
                    self._labels[atomic.read_attribute_address(_get_cell_contents, cell)] = edge
        frame = referrer.gi_frame if type(referrer) is GeneratorType else referrer
        if type(frame) is FrameType and atomic.has_readable_locals(frame.f_code):
            (names,), values = atomic.read_variables([frame], are_frames_in_graph=True)
            addresses = get_addresses(values.objects)
            addresses[values.array_indexes] = values.arrays.addresses
            edges = (Edge(EdgeKind.FRAME_VARIABLE, redact_code_name(name, frame.f_code)) for name in names)
            self._labels.update(zip(addresses.tolist(), edges, strict=True))
            if frame.f_back is not None:
                self._labels[id(frame.f_back)] = Edge(EdgeKind.ATTRIBUTE, "f_back")


def _list_field_getters(cls: type) -> list[tuple[str, Any]]:
    """Return the getters of slots and interpreter-defined fields, which run no code of `cls`."""
    is_builtin = introspection.get_module_name(cls) == "builtins"
    return [
        (name, descriptor.__get__)
        for name, descriptor in introspection.get_namespace(cls).copy().items()  # type: ignore[attr-defined]
        if (type(descriptor) is MemberDescriptorType and name != "__dict__")
        or (type(descriptor) is GetSetDescriptorType and is_builtin and name in _HIDDEN_FIELDS)
    ]
