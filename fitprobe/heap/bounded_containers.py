"""The capacity of deques, queues and LRU caches, and the entries of a bounded LRU cache."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from fitprobe.heap import introspection
from fitprobe.heap.addresses import IntArray
from fitprobe.heap.edges import CACHE_EDGE, LRU_CACHE_TYPE, get_instance_dictionary
from fitprobe.heap.graph import Graph
from fitprobe.tracefile.edges import Edge, EdgeKind

MAX_CAPACITY = 2**50  # the largest count in a trace

# The module of a class `Queue`, the attribute with its items and the attribute with its bound.
_QUEUE_ATTRIBUTES = (("queue", "queue", "maxsize"), ("asyncio.queues", "_queue", "_maxsize"))


def get_capacity(container: object, owner: Any, edge: Edge) -> int:
    """Return the maximum length of `container`, or 0 if it has none. `edge` leads to it from `owner`."""
    capacity = container.maxlen if type(container) is deque else None
    if edge == CACHE_EDGE and type(owner) is LRU_CACHE_TYPE:
        capacity = vars(LRU_CACHE_TYPE)["cache_info"](owner).maxsize
    for module, items_attribute, attribute in _QUEUE_ATTRIBUTES:
        queue_type = introspection.get_loaded_global(module, "Queue")
        if (
            edge == Edge(EdgeKind.ATTRIBUTE, items_attribute)
            and queue_type
            and introspection.is_instance(owner, queue_type)
        ):
            capacity = dict.get(get_instance_dictionary(id(owner), None), attribute)
    return min(max(capacity, 0), MAX_CAPACITY) if type(capacity) is int else 0


def iterate_cache_entries(graph: Graph, parent: IntArray) -> Iterator[tuple[IntArray, int]]:
    """Yield the keys and results that each bounded LRU cache owns in the forest `parent`, and its dictionary.

    The dictionary's values are list links that the collector cannot traverse. The wrapper reports the key, the result
    and the type of each link as its own references instead.
    """
    is_link_type = np.array(
        [introspection.is_native(cls) and introspection.get_type_name(cls) == "_lru_list_elem" for cls in graph.types]
    )
    links = graph.select_nodes_by_type(is_link_type.tolist())
    if not links.size:
        return
    link_type_address = id(graph.types[is_link_type.argmax()])
    for dictionary in set(parent[links].tolist()):
        wrapper = parent[dictionary] if dictionary >= 0 else -1
        if wrapper >= 0 and type(graph.objects[wrapper]) is LRU_CACHE_TYPE:
            targets = graph.targets[graph.offsets[wrapper] : graph.offsets[wrapper + 1]]
            # The last reference to the link type is a field of the wrapper.
            link_indexes = np.flatnonzero(graph.addresses[targets] == link_type_address)[:-1]
            entries = targets[np.concatenate([link_indexes - 2, link_indexes - 1])]
            yield entries[parent[entries] == wrapper], dictionary
