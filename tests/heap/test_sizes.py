"""A snapshot counts payloads, and each shared buffer once."""

import array
import builtins
import ctypes
import io
import mmap
import sys
import tracemalloc
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.heaps import Heap, allocate_array, approximate_bytes, find_retainers
from support.jobs import needs_linux

from fitprobe.adapters import images
from fitprobe.heap.type_registry import Payload, TypeRegistry
from fitprobe.tracefile.labels import ContentKind, ContentLabel
from fitprobe.tracefile.schema import Content, MemoryKind
from fitprobe.units import KB, MB


def create_object_array():
    elements = np.empty(2, object)
    elements[:] = [bytes(MB), bytes(MB)]
    return elements


def create_structured_array():
    records = np.zeros(2, [("step", "i4"), ("value", "O"), ("nested", [("values", "O", (2,))])])
    records["value"][0], records["nested"]["values"][1, 1] = allocate_array(1), bytes(MB)
    return records


def create_appended_stream():
    stream = io.StringIO()
    stream.write("x" * (2 * MB))
    return stream


def create_ctypes_views():
    buffer = ctypes.create_string_buffer(2 * MB)
    return [buffer, (ctypes.c_char * MB).from_buffer(buffer), np.ctypeslib.as_array(buffer)]


TWO_MEGABYTE_FACTORIES = {
    "a structured array": create_structured_array,
    "an appended text stream": create_appended_stream,
    "a seekable text stream": lambda: io.StringIO("x" * (MB // 2)),  # 4 bytes per character
    "a buffered writer": lambda: io.BufferedWriter(io.BytesIO(), 2 * MB),
    "a ctypes buffer": lambda: ctypes.create_string_buffer(2 * MB),
    "views of a ctypes buffer": create_ctypes_views,
    "long keys of small dictionaries": lambda: [{"step": 1}, {"a" * MB: 1, "step": 1}, {}, {"b" * MB: 1}],
    "an array": allocate_array,
    "bytes": lambda: bytes(2 * MB),
    "a string": lambda: "x" * (2 * MB),
    "a bytearray": lambda: bytearray(2 * MB),
    "an array of the standard library": lambda: array.array("B", [0]) * (2 * MB),
    "a file in memory": lambda: io.BytesIO(bytearray(2 * MB)),
    "views of one array": lambda: [(base := allocate_array())[:10], base[10:], base.reshape(1000, -1).T],
    "a small view that keeps a large array": lambda: allocate_array()[:1],
    "one array many times": lambda: [allocate_array()] * 50,
    "a broadcast": lambda: np.broadcast_to(allocate_array(), (1000, 2 * MB)),
    "a sliding window": lambda: np.lib.stride_tricks.sliding_window_view(allocate_array(), 1000),
    "an array over bytes": lambda: np.frombuffer(bytes(2 * MB), "uint8"),
    "a memoryview": lambda: memoryview(bytearray(2 * MB)),
    "a masked array": lambda: np.ma.masked_array(allocate_array(1), np.zeros(MB, bool)),
    "an array of objects": create_object_array,
    "containers that the collector does not track": lambda: {1: (allocate_array(1), {2: allocate_array(1)})},
}


@pytest.fixture(scope="module")
def bytes_by_name():
    retainers = find_retainers(
        **{name.replace(" ", "_"): factory() for name, factory in TWO_MEGABYTE_FACTORIES.items()}
    )
    return {path.replace("_", " "): retainer.bytes for path, retainer in retainers.items()}


@pytest.mark.parametrize("name", TWO_MEGABYTE_FACTORIES)
def test_payload_is_counted_once_at_its_allocated_size(bytes_by_name, name):
    assert bytes_by_name.get(name) == approximate_bytes(2 * MB)


def test_memory_mapped_file_is_not_counted(tmp_path):
    mapped = np.memmap(tmp_path / "data", "uint8", "w+", shape=50 * MB)
    heap = Heap(data=[mapped, mapped[MB:], np.asarray(mapped), allocate_array()])
    del mapped
    assert heap.take()["data"].bytes == approximate_bytes(2 * MB)


@needs_linux
@pytest.mark.parametrize("flags", [mmap.MAP_SHARED, mmap.MAP_PRIVATE])
def test_anonymous_mapping_is_counted_once_until_it_is_closed(flags):
    closed = mmap.mmap(-1, 8 * MB, flags)
    closed.close()
    heap = Heap(data=[mapping := mmap.mmap(-1, 2 * MB, flags), np.frombuffer(mapping, "uint8"), closed])
    del mapping
    assert heap.take()["data"].bytes == approximate_bytes(2 * MB)


@needs_linux
def test_shared_memory_is_counted():
    heap = Heap(block=SharedMemory(create=True, size=2 * MB))
    heap.roots["block"].unlink()
    assert heap.take()["block"].bytes == approximate_bytes(2 * MB)


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="requires NumPy 2")
def test_variable_width_strings_are_counted():
    strings = np.array(["", "inline", None, "x" * 100, "é" * (MB // 2)], np.dtypes.StringDType(na_object=None))
    strings[3] = "x" * MB  # moves it out of the arena
    heap = Heap(data=[strings, strings[3:]])
    del strings
    assert heap.take()["data"].bytes == approximate_bytes(2 * MB)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="requires frozendict")
def test_frozendict_is_counted_with_its_keys():
    heap = Heap(table=builtins.frozendict({"a" * MB: allocate_array(1)}), index=builtins.frozendict.fromkeys([0] * 9))
    heap.roots["index"] |= dict.fromkeys(range(10**6, 10**6 + 50_000))
    retainers = heap.take()
    assert (retainers["table[*]"].bytes, retainers["table[*]"].count) == (approximate_bytes(2 * MB), 1)
    assert retainers["index"].bytes == approximate_bytes(sys.getsizeof(heap.roots["index"]) + 32 * 50_000)


@pytest.mark.requires("pyarrow", "pandas")
def test_arrow_buffer_is_counted_once_unless_it_maps_a_file(tmp_path):
    import pandas as pd
    import pyarrow as pa

    def create_array():
        return pa.concat_arrays([pa.array(allocate_array(2))])

    def create_views(array):
        return [array, array[5:], pa.table({"a": array, "b": array}), array.buffers()[1], array.to_numpy()]

    with pa.ipc.new_file(path := str(tmp_path / "data.arrow"), pa.schema({"a": pa.uint8()})) as writer:
        writer.write_table(pa.table({"a": create_array()}))
    heap = Heap(
        array=create_array()[:1],
        buffer=pa.allocate_buffer(2 * MB).slice(0, 1),
        table=pa.table({"a": create_array()}),
        batch=pa.record_batch({"a": create_array()}),
        categories=pa.DictionaryArray.from_arrays([0], create_array()),
        views=create_views(create_array()),
        frame=pd.DataFrame({"text": pd.array(["x" * MB] * 2, "string[pyarrow]")}),
        mapped=[pa.ipc.open_file(pa.memory_map(path)).read_all(), allocate_array(2)],
    )
    retainers = heap.take()
    assert {name: retainers[name].bytes for name in heap.roots} == dict.fromkeys(heap.roots, approximate_bytes(2 * MB))


class OneSlot:
    __slots__ = ("value",)

    def __init__(self):
        self.value = None


class ThreeAttributes:
    def __init__(self):
        self.first = self.second = self.third = None


def test_instance_with_one_slot_takes_48_bytes():
    assert find_retainers(items=[OneSlot() for _ in range(1000)])["items[*]"].bytes == pytest.approx(48_000, abs=100)


def test_instance_with_attributes_has_its_allocated_size():
    tracemalloc.start()
    heap = Heap(items=[ThreeAttributes() for _ in range(10_000)])
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert heap.take()["items"].bytes == pytest.approx(allocated_bytes, rel=0.2)


def test_small_object_sizes_match_getsizeof():
    heap = Heap(rows=[(number + 0.5, str(number)) for number in range(10_000, 30_000)])
    row_bytes = sum(map(sys.getsizeof, [(0, 0), 0.5, "10000"])) + 8
    assert heap.take()["rows"].bytes == pytest.approx(20_000 * row_bytes, rel=0.2)


def test_array_with_two_names_is_counted_once():
    retainers = find_retainers(**dict.fromkeys(["one", "other"], allocate_array(8)))
    assert sum(retainers[name].bytes for name in ("one", "other") if name in retainers) == approximate_bytes(8 * MB)


def test_contents_are_grouped_by_shape_and_weight_copies_are_classified():
    heap = Heap(TypeRegistry(weight_shapes={(500, 1000)}), items=[np.zeros((500, 1000), "float32") for _ in range(3)])
    heap.roots["items"].append(allocate_array(1))
    items = heap.take()["items[*]"]
    assert items.contents[0] == Content(
        ContentLabel(ContentKind.ARRAY, dtype="float32", shape=(500, 1000)), 3, approximate_bytes(6 * MB)
    )
    assert (items.count, items.kinds[MemoryKind.WEIGHT_COPY], items.kinds[MemoryKind.ARRAY]) == (
        4,
        approximate_bytes(6 * MB),
        approximate_bytes(MB),
    )
    assert next(size for name, _, size in heap.heap_summary.types if name == "numpy.ndarray") >= 7 * MB


def test_registered_size_function_is_used_and_shared_buffer_is_counted_once():
    class Tensor:
        def __init__(self, buffer_address):
            self.buffer_address = buffer_address

    def measure_tensor(tensor):
        return [
            Payload(MemoryKind.TENSOR, 5 * MB, ContentLabel(ContentKind.TENSOR), tensor.buffer_address, on_device=True)
        ]

    items = Heap(TypeRegistry({Tensor: measure_tensor}), items=[Tensor(2**60), Tensor(2**60), Tensor(2**61)]).take()[
        "items"
    ]
    assert (items.kinds[MemoryKind.TENSOR], items.device_bytes) == (
        approximate_bytes(10 * MB),
        approximate_bytes(10 * MB),
    )


@pytest.fixture(scope="module")
def shared_heap():
    return Heap()


@settings(max_examples=15, derandomize=True, database=None, deadline=None)
@given(edges=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=14))
def test_root_size_equals_reachable_bytes_in_any_graph(shared_heap, edges):
    def build_graph():
        nodes = [[allocate_array(2**number)] for number in range(6)]
        for source, target in edges:
            nodes[source].append(nodes[target])
        return nodes[0]

    reached = {0}
    for _ in range(6):
        reached |= {target for source, target in edges if source in reached}
    shared_heap.roots["graph"] = build_graph()
    retainers = shared_heap.take()
    assert retainers["graph"].bytes == pytest.approx(sum(2**number for number in reached) * MB, abs=20_000)
    all_retainers = shared_heap.heap_summary.retainers
    for index, retainer in enumerate(all_retainers):
        assert sum(child.bytes for child in all_retainers if child.parent == index) <= retainer.bytes * 1.01


def test_type_rows_include_every_type_of_at_least_10_kb():
    # Each class has its own module name, and so its own row.
    module_names = sorted(name for name in sys.stdlib_module_names if name != "builtins")[:81]
    classes = [type("Blob", (bytearray,), {"__module__": name}) for name in module_names]
    heap = Heap(items=[cls(12 * KB) for cls in classes[1:]] + [classes[0](8 * KB)])
    heap.take(max_nodes=10**6)
    rows = {name: (count, size_bytes) for name, count, size_bytes in heap.heap_summary.types if "Blob" in name}
    assert rows == {f"{name}.Blob": (1, pytest.approx(12 * KB, rel=0.02)) for name in module_names[1:]}


def test_type_row_sums_small_classes_of_the_same_name():
    heap = Heap(items=[type("Blob", (bytearray,), {"__module__": "json"})(5 * KB) for _ in range(60)])
    heap.take(max_nodes=10**6)
    assert ("json.Blob", 60, approximate_bytes(300 * KB)) in heap.heap_summary.types


def test_matplotlib_renderer_has_the_size_of_its_pixels():
    from matplotlib.backends.backend_agg import RendererAgg

    images.register_types(registry := TypeRegistry())
    retainers = Heap(registry, renderer=RendererAgg(1000, 500, 100)).take(max_nodes=10**6)
    assert retainers["renderer"].bytes == pytest.approx(2 * MB, rel=0.1)
