"""Retainer paths are formatted in Python syntax."""

import functools
import json
import sys
import threading
from collections import OrderedDict, deque
from types import SimpleNamespace

import pytest
from support.heaps import Heap, allocate_array, approximate_bytes, find_retainers

from fitprobe.tracefile.schema import RootKind
from fitprobe.units import MB

module_items = []


class Plain:
    shared = None

    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)

    def run(self):
        pass


class Slotted:
    __slots__ = ("never_set", "values")

    def __init__(self, values):
        self.values = values


def allocate_blocks():
    return [allocate_array(1) for _ in range(3)]


def create_closure(captured):
    return lambda: captured


def create_filled_cache():
    load = functools.lru_cache(None)(lambda key: allocate_array(1))
    for key in range(3):
        load(key)
    return load


def create_generator(pending):
    yield


def capture_exception():
    def raise_error(batch):
        raise KeyError

    try:
        raise_error(allocate_blocks())
    except KeyError as error:
        return error.with_traceback(error.__traceback__.tb_next)


FACTORY_BY_PATH = {
    "items[*]": allocate_blocks,
    "queue[*]": lambda: deque(allocate_blocks(), maxlen=50),
    "nested[*][*]": lambda: [[item] for item in allocate_blocks()],
    "owner.inner.values[*]": lambda: Plain(inner=SimpleNamespace(values=allocate_blocks())),
    "owners[*].values": lambda: [Plain(values=item) for item in allocate_blocks()],
    "slotted.values[*]": lambda: Slotted(allocate_blocks()),
    "hook.<closure>.captured[*]": lambda: create_closure(allocate_blocks()),
    "bound.__self__.values[*]": lambda: Plain(values=allocate_blocks()).run,
    "partial.args[*]": lambda: functools.partial(print, *allocate_blocks()),
    "generator.<locals>.pending[*]": lambda: create_generator(allocate_blocks()),
    "logs['val_loss'][*]": lambda: {"loss": [], "val_loss": allocate_blocks()},
    "by_number[*]": lambda: dict(enumerate(allocate_blocks())),
    "by_path[*]": lambda: OrderedDict(zip(["/data/a", "sk-Secret1", "me@example.org"], allocate_blocks(), strict=True)),
    "load.<cache>[*]": create_filled_cache,
}


@pytest.fixture(scope="module")
def retainers_by_path():
    module_items.extend(allocate_blocks())
    Plain.shared = allocate_blocks()
    roots = {path.split(".")[0].split("[")[0]: factory for path, factory in FACTORY_BY_PATH.items()}
    yield find_retainers(**{name: factory() for name, factory in roots.items()})
    module_items.clear()
    Plain.shared = None


@pytest.mark.parametrize("path", [*FACTORY_BY_PATH, f"{__name__}.module_items[*]", f"{__name__}.Plain.shared[*]"])
def test_path_is_python_syntax_with_collapsed_indexes(retainers_by_path, path):
    assert path in retainers_by_path, [candidate for candidate in retainers_by_path if candidate.startswith(path[:5])]
    assert (retainers_by_path[path].bytes, retainers_by_path[path].count, retainers_by_path[path].origin) == (
        approximate_bytes(3 * MB),
        3,
        RootKind.USER,
    )


def test_deque_capacity_is_its_maxlen(retainers_by_path):
    assert retainers_by_path["queue"].capacity == 50


def test_keys_that_may_be_private_are_redacted(retainers_by_path):
    assert "Secret" not in repr(retainers_by_path)


def test_locals_of_active_frames_are_roots_in_every_thread():
    ready, done = threading.Event(), threading.Event()

    def load_batches():
        batches = allocate_blocks()
        ready.set()
        done.wait()
        return batches

    def train_model():
        losses = allocate_blocks()
        return find_retainers(), losses

    thread = threading.Thread(target=load_batches)
    thread.start()
    try:
        ready.wait()
        retainers, _ = train_model()
    finally:
        done.set()
        thread.join()
    assert (
        retainers["train_model() local losses[*]"].bytes
        == retainers["load_batches() local batches[*]"].bytes
        == approximate_bytes(3 * MB)
    )


def test_stored_exception_retains_the_locals_of_its_frames():
    assert any(
        path.startswith("error.__traceback__") and path.endswith("batch[*]")
        for path in find_retainers(error=capture_exception())
    )


def test_user_path_is_preferred_to_shorter_library_path(monkeypatch):
    heap = Heap(job=Plain(state=Plain(values=allocate_blocks())))
    monkeypatch.setattr(functools, "injected", heap.roots["job"].state.values, raising=False)
    assert heap.take()["job.state.values[*]"].bytes == approximate_bytes(3 * MB)


def test_full_scan_finds_growth_under_baseline_objects(monkeypatch):
    monkeypatch.setattr(functools, "injected", [], raising=False)
    heap = Heap()
    heap.take()
    functools.injected += [allocate_array(10) for _ in range(3)]
    injected = heap.take(full_scan=True)["functools.injected[*]"]
    assert (injected.bytes, injected.origin) == (approximate_bytes(30 * MB), RootKind.LIBRARY)


@pytest.mark.parametrize("initial_length", [0, 50_000])
def test_baseline_container_is_traversed_again_once_its_length_changes(monkeypatch, initial_length):
    monkeypatch.setattr(functools, "injected", list(map(float, range(initial_length))), raising=False)
    heap = Heap()
    assert "functools.injected" not in heap.take()
    functools.injected += [allocate_array(10) for _ in range(3)]
    assert heap.take()["functools.injected[*]"].bytes == approximate_bytes(30 * MB)


def test_table_of_interned_strings_is_no_retainer():
    retainers = find_retainers(names=[sys.intern(f"name {index}") for index in range(300_000)])
    assert not [
        path
        for path, retainer in retainers.items()
        if retainer.origin is RootKind.NATIVE and retainer.type == "dict" and retainer.bytes > 4 * MB
    ]
    assert retainers["names[*]"].count == 300_000


def test_linked_list_collapses_to_one_path():
    heap = Heap(head=None)
    for _ in range(20_000):
        heap.roots["head"] = Plain(previous=heap.roots["head"], data=bytes(500))
    paths = {path: retainer for path, retainer in heap.take().items() if path.startswith("head")}
    assert len(paths) < 10 and paths["head.previous.previous..."].bytes >= 10 * MB


def test_growing_retainer_keeps_its_id_and_is_listed_as_grown():
    heap = Heap(values=allocate_blocks(), constant=allocate_blocks())
    before = heap.take()
    heap.roots["values"].extend(allocate_blocks())
    after = heap.take()
    grown_ids = {heap.heap_summary.retainers[index].id for index in heap.heap_summary.grown}
    assert after["values[*]"].id == before["values[*]"].id in grown_ids
    assert after["constant[*]"].id not in grown_ids and after["values[*]"].also_held_by == ()


def test_also_held_by_lists_second_container_of_shared_items():
    heap = Heap(values=[], index=Plain(by_epoch={}))
    for epochs in (range(2), range(2, 6)):
        for epoch in epochs:
            heap.roots["values"].append(heap.roots["index"].by_epoch.setdefault(epoch, allocate_array()))
        retainers = heap.take()
    assert retainers["values[*]"].also_held_by == ("index.by_epoch[*]",)


def test_user_container_at_a_baseline_address_is_measured(monkeypatch):
    monkeypatch.setattr(json, "table", [[None]], raising=False)
    heap = Heap(items=[])
    heap.take()
    heap.roots["items"].append(json.table.pop())  # as a new list at the address of a freed one, with the same length
    heap.roots["items"][0][0] = allocate_array()
    assert heap.take()["items"].bytes == approximate_bytes(2 * MB)
