"""Estimates from a sampled traversal, with an unsampled one as the oracle."""

import json
import sys
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from support.heaps import Heap

from fitprobe.heap.sampling import WorkerHeapSampler
from fitprobe.heap.uniform_containers import FullHeapSampler
from fitprobe.tracefile.schema import RootKind
from fitprobe.units import MB


def take_sampled_snapshot(heap):
    return heap.take(
        max_nodes=10**6, create_sampler=lambda: WorkerHeapSampler(20 * MB, {"__main__": sys.modules["__main__"]})
    )


@pytest.mark.parametrize(
    "create_items",
    [
        lambda: [[number + 0.5] for number in range(50_000)],
        lambda: [bytes(1000 if number % 2 else 100) for number in range(6_400)],
        lambda: [[number + 0.5 for number in range(300)] for _ in range(300)],
        lambda: {str(number): np.ones(100) for number in range(20_000)},
        lambda: OrderedDict((number + 0.5, bytes(1000)) for number in range(20_000)),
        lambda: deque(bytes(1000) for _ in range(20_000)),
        lambda: {str(number).zfill(200) for number in range(20_000)},
    ],
)
def test_sampled_container_has_the_size_and_count_of_a_full_traversal(create_items):
    heap = Heap(items=create_items())
    expected = heap.take(max_nodes=10**7)["items[*]"]
    estimate = take_sampled_snapshot(heap)["items[*]"]
    assert estimate.bytes == pytest.approx(expected.bytes, rel=0.05)
    assert estimate.count == pytest.approx(expected.count, rel=0.05)


def test_object_that_sampled_items_share_is_counted_once():
    heap = Heap(items=[(table, number + 0.5) for table in [np.zeros(10 * MB, "uint8")] for number in range(10_000)])
    assert take_sampled_snapshot(heap)["items"].bytes == pytest.approx(11 * MB, rel=0.05)


Record = namedtuple("Record", "name values")


@dataclass
class Sample:
    name: str
    labels: list


def take_full_snapshot(heap, **options):
    return heap.take(create_sampler=FullHeapSampler, **options)


@pytest.mark.parametrize(
    "create_items",
    [
        lambda: [{"name": str(number), "values": [number + 0.5]} for number in range(100_000)],
        lambda: {number: Sample(str(number), [number + 0.5]) for number in range(100_000)},
        lambda: deque(Record(str(number), shared) for shared in [[1.5] * 100] for number in range(100_000)),
    ],
)
def test_full_heap_snapshot_samples_a_container_of_small_items(create_items):
    heap = Heap(items=create_items())
    expected, object_count = heap.take(full_scan=True)["items[*]"], heap.heap_summary.objects
    estimate = take_full_snapshot(heap, full_scan=True)["items[*]"]
    assert (estimate.bytes, estimate.count) == pytest.approx((expected.bytes, expected.count), rel=0.1)
    assert sum(count for _, count, _ in heap.heap_summary.types) > 150_000
    assert heap.heap_summary.objects < object_count - 150_000
    unrooted = [root for root in heap.heap_summary.retainers if root.parent < 0 and root.origin is RootKind.NATIVE]
    assert sum(root.bytes for root in unrooted) < expected.bytes / 4


@pytest.mark.parametrize(
    "create_item",
    [lambda: np.zeros(30 * MB, "uint8"), lambda: "a" * 30 * MB, lambda: bytearray(30 * MB), lambda: [0] * 3_750_000],
)
def test_full_heap_snapshot_finds_one_large_item_outside_the_sample(create_item):
    heap = Heap(items=[{"value": None} for _ in range(100_000)])
    small_bytes = take_full_snapshot(heap)["items"].bytes
    heap.roots["items"][1]["value"] = [create_item()]
    assert take_full_snapshot(heap)["items"].bytes - small_bytes == pytest.approx(30 * MB, rel=0.05)


def test_items_of_a_sampled_library_container_are_not_growth(monkeypatch):
    monkeypatch.setattr(json, "table", [[number + 0.5] for number in range(100_000)], raising=False)
    heap = Heap()
    initial_bytes = take_full_snapshot(heap)["json.table"].bytes
    json.table.extend([number + 0.5] for number in range(50_000))
    assert take_full_snapshot(heap)["json.table"].bytes == pytest.approx(1.5 * initial_bytes, rel=0.05)
