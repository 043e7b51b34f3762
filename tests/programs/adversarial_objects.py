"""Takes snapshots of proxies, mocks, memory maps, and objects whose special methods raise, block or count calls."""

import collections
import threading
import types
import weakref
from unittest import mock

import numpy as np
import wrapt
from heap_traversal import traverse_heap
from process_state import print_results

import fitprobe

METHOD_NAMES = [
    *("__getattr__", "__getattribute__", "__repr__", "__str__", "__len__", "__eq__", "__hash__", "__bool__"),
    *("__iter__", "__sizeof__", "__dir__", "__getitem__", "__call__", "__index__", "__array__"),
]
PROPERTY_NAMES = ("__class__", "nbytes", "shape", "base")
CONSTRUCTOR_ARGUMENTS = {
    **dict.fromkeys([object, list, dict, set, tuple, str, bytes, int, Exception, collections.deque], ()),
    np.ndarray: (100,),
    types.ModuleType: ("adversarial",),
}
SIDE_EFFECTS = {"raise": lambda: 1 / 0, "block": threading.Event().wait, "return": lambda: 0}

called_methods, is_recording_calls = [], False


def create_method(name, base, side_effect):
    def record_call(self, *arguments, **keywords):
        if not is_recording_calls:
            return getattr(base, name)(self, *arguments, **keywords)
        called_methods.append(name)
        return side_effect()

    return record_call


def create_namespace(base, side_effect, property_names):
    methods = {name: create_method(name, base, side_effect) for name in METHOD_NAMES}
    return methods | {name: property(create_method(name, base, side_effect)) for name in property_names}


def create_object(base, side_effect):
    metaclass = type("Metaclass", (type,), create_namespace(type, side_effect, ["__name__"]))
    cls = metaclass("Adversarial", (base,), create_namespace(base, side_effect, PROPERTY_NAMES))
    obj = cls(*CONSTRUCTOR_ARGUMENTS[base])
    object.__setattr__(obj, "payload", bytearray(300_000))
    return obj


objects = [create_object(base, side_effect) for side_effect in SIDE_EFFECTS.values() for base in CONSTRUCTOR_ARGUMENTS]
instance = create_object(object, SIDE_EFFECTS["raise"])
keyed = {objects[0]: bytearray(300_000)}
proxy = wrapt.ObjectProxy(create_object(object, SIDE_EFFECTS["return"]))
live_proxy, dead_proxy = weakref.proxy(instance), weakref.proxy(set())
magic_mock, array_mock = mock.MagicMock(payload=bytearray(300_000)), mock.Mock(spec=np.ndarray)
array_index = list(CONSTRUCTOR_ARGUMENTS).index(np.ndarray)

np.lib.format.open_memmap("data.npy", "w+", "uint8", (200_000_000,))
mapped_arrays = [np.load("data.npy", mmap_mode="r")]
mapped_arrays += [mapped_arrays[0][10:], np.asarray(mapped_arrays[0])]

with fitprobe.trace(instance, snapshot_every=1) as session:
    is_recording_calls = True
    for _ in range(3):
        mapped_arrays[0][::4096].sum()
        traverse_heap()
    for obj in (instance, proxy, dead_proxy, objects[array_index]):
        fitprobe.why(obj)
is_recording_calls = False
print_results(
    called_methods=sorted(set(called_methods)),
    mock_call_count=len(magic_mock.mock_calls + array_mock.mock_calls),
    growth_bytes=session.report["growth_bytes"],
)
