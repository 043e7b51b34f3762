"""The retainer above a bounded container's items has its capacity."""

import asyncio
import functools
import queue
from collections import deque

import pytest
from support.heaps import Heap, allocate_array, approximate_bytes

from fitprobe.units import MB


def create_cache(maxsize):
    load_item = functools.lru_cache(maxsize)(lambda *key: allocate_array())
    for index in range(3):
        load_item(index, "split")
    return load_item


def create_queue(queue_type, maxsize):
    items = queue_type(maxsize)
    for index in range(3):
        items.put_nowait((index, allocate_array()))
    return items


CASES = {
    "deque": (lambda: deque([allocate_array() for _ in range(3)], 5), "items", 5),
    "lru_cache": (lambda: create_cache(5), "items.<cache>", 5),
    "unbounded lru_cache": (lambda: create_cache(None), "items.<cache>", 0),
    "Queue": (lambda: create_queue(queue.Queue, 5), "items.queue", 5),
    "PriorityQueue": (lambda: create_queue(queue.PriorityQueue, 5), "items.queue", 5),
    "unbounded Queue": (lambda: create_queue(queue.Queue, -1), "items.queue", 0),
    "asyncio Queue": (lambda: create_queue(asyncio.Queue, 5), "items._queue", 5),
}


@pytest.mark.parametrize("max_nodes", [None, 10**6])
@pytest.mark.parametrize("name", CASES)
def test_container_has_capacity_and_one_item_per_entry(name, max_nodes):
    create_container, path, capacity = CASES[name]
    retainers = Heap(items=create_container()).take(max_nodes=max_nodes)
    items = retainers[f"{path}[*]"]
    assert (retainers[path].capacity, items.count, items.bytes) == (capacity, 3, approximate_bytes(6 * MB))
