"""A snapshot reports garbage without collecting it, and leaves the heap and the collector unchanged."""

import gc
import weakref

import pytest
from support.heaps import Heap, allocate_array, approximate_bytes

from fitprobe.tracefile.edges import Edge, EdgeKind
from fitprobe.tracefile.schema import RootKind
from fitprobe.units import MB


class Scene:
    def __init__(self):
        self.regions = [Region(self)]


class Region:
    def __init__(self, scene):
        self.scene, self.pixels = scene, allocate_array(5)


@pytest.fixture(autouse=True)
def disabled_collector():
    thresholds = gc.get_threshold()
    gc.disable()
    yield
    gc.set_threshold(*thresholds)
    gc.enable()


def find_garbage_scenes(retainers):
    roots = (retainer for retainer in retainers.values() if retainer.parent < 0 and retainer.origin is RootKind.GARBAGE)
    return [retainer for retainer in roots if retainer.type in ("Scene", "Region")]


def test_snapshot_reports_unreachable_cycles_without_collecting_them():
    gc.collect()
    weak_references = [weakref.ref(Scene()) for _ in range(4)]
    retainers = Heap(alive=Scene()).take()
    [garbage] = find_garbage_scenes(retainers)
    assert (garbage.bytes, retainers["alive"].bytes) == (approximate_bytes(20 * MB), approximate_bytes(5 * MB))
    assert "regions[*] -> Region" in str(garbage.cycle) and ".scene -> Scene" in str(garbage.cycle)
    assert all(scene() for scene in weak_references)


def test_snapshot_allocations_do_not_trigger_repeated_collections():
    heap, initial_count = Heap(), sum(generation["collections"] for generation in gc.get_stats())
    gc.enable()
    heap.take()
    # A collection that was already due may still run, just before or after the traversal.
    assert sum(generation["collections"] for generation in gc.get_stats()) - initial_count <= 3


@pytest.mark.parametrize("threshold", [700, 1234])
def test_snapshot_restores_collector_threshold(threshold):
    gc.set_threshold(threshold)
    expected = gc.get_threshold()
    Heap().take()
    assert gc.get_threshold() == expected


@pytest.mark.parametrize("snapshot_count", [1, 2])
def test_objects_released_after_snapshot_are_freed_immediately(snapshot_count):
    heap, local = Heap(items=[Region(None)]), Region(None)
    weak_references = [weakref.ref(obj) for obj in (local, local.pixels, heap.roots["items"][0])]
    for _ in range(snapshot_count):
        heap.take()
    del local, heap.roots["items"]
    assert [reference() for reference in weak_references] == [None] * 3


def test_snapshot_does_not_keep_classes_alive():
    heap = Heap(items=type("Temporary", (Region,), {})(None))
    class_reference = weakref.ref(type(heap.roots["items"]))
    heap.take()
    heap.roots.clear()
    gc.collect()
    assert class_reference() is None


def test_snapshot_does_not_call_user_defined_special_methods():
    calls = []
    names = ("__getattribute__", "__getattr__", "__repr__", "__len__", "__eq__", "__sizeof__", "__iter__", "__bool__")
    methods = {name: lambda *_, name=name: calls.append(name) for name in names}
    heap = Heap(items=[type("UserDefined", (base,), methods)([(1, allocate_array())]) for base in (list, dict, tuple)])
    assert heap.take()["items"].bytes == approximate_bytes(6 * MB)
    assert calls == []


def test_library_class_that_only_user_objects_reference_is_not_garbage():
    heap = Heap(classes=[type("Generated", (), {"__module__": "numpy", "table": allocate_array(30)})])
    roots = [retainer for retainer in heap.take().values() if retainer.parent < 0 and retainer.bytes >= 30 * MB]
    assert [(root.edge, root.origin) for root in roots] == [(Edge(EdgeKind.LIBRARY_OBJECT, "type"), RootKind.LIBRARY)]
