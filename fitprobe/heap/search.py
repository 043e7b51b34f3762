"""Searches of a graph in which the edges of node n are `targets[offsets[n]:offsets[n + 1]]`."""

import numpy as np

from fitprobe.heap.addresses import CHUNK_LENGTH, BoolArray, IntArray

# A vectorized step has a fixed cost of about this many edges in a Python loop; a linked list would pay it per node.
MIN_VECTORIZED_EDGES = 64


def search_breadth_first(
    offsets: IntArray, targets: IntArray, starts: IntArray, is_blocked: BoolArray, parent: IntArray
) -> IntArray:
    """Return the nodes that `starts` reach without entering a blocked node, and store their predecessors in `parent`.

    Among paths of equal length, the earlier start and then the earlier edge is preferred.
    """
    visited, queue = is_blocked.copy(), np.empty(len(is_blocked), np.int32)
    starts = starts[_find_first_occurrences(starts)]
    head, tail = 0, len(starts)
    queue[:tail], visited[starts] = starts, True
    # Indexing a memoryview is several times faster than indexing an array.
    offset_view, target_view, parent_view = offsets.data, targets.data, parent.data
    queue_view, visited_view = queue.data, visited.data
    while head < tail:
        node = queue_view[head]
        first_edge, end_edge = offset_view[node], offset_view[node + 1]
        if tail - head + end_edge - first_edge < MIN_VECTORIZED_EDGES:
            head += 1
            for target in target_view[first_edge:end_edge]:
                if not visited_view[target]:
                    visited_view[target], parent_view[target], queue_view[tail] = True, node, target
                    tail += 1
            continue
        sources = queue[head : min(tail, head + CHUNK_LENGTH)]
        head += len(sources)
        end_edges = offsets[sources + 1]
        cumulative_degrees = np.cumsum(end_edges - offsets[sources])
        edge_count = int(cumulative_degrees[-1])
        for first_rank in range(0, edge_count, CHUNK_LENGTH):
            ranks = np.arange(first_rank, min(first_rank + CHUNK_LENGTH, edge_count))
            row_ends = np.clip(cumulative_degrees, first_rank, first_rank + len(ranks))
            rows = np.repeat(np.arange(len(sources)), np.diff(row_ends, prepend=first_rank))
            neighbors = targets[end_edges[rows] - cumulative_degrees[rows] + ranks]
            new_indexes = np.flatnonzero(~visited[neighbors])
            # Of several writes to one element the last remains, so this finds each node's first edge without sorting.
            parent[neighbors[new_indexes[::-1]]] = new_indexes[::-1]
            new_indexes = new_indexes[parent[neighbors[new_indexes]] == new_indexes]
            neighbors = neighbors[new_indexes]
            visited[neighbors], parent[neighbors], queue[tail : tail + len(neighbors)] = (
                True,
                sources[rows[new_indexes]],
                neighbors,
            )
            tail += len(neighbors)
    return queue[:tail]


def find_strong_components(offsets: IntArray, targets: IntArray) -> IntArray:
    """Return the label of each node's strongly connected component."""
    # Only a full-heap snapshot gets here, and importing scipy takes over 20 MB.
    from scipy.sparse import csr_matrix
    from scipy.sparse.csgraph import connected_components

    node_count = len(offsets) - 1
    matrix = csr_matrix((np.ones(len(targets)), targets, offsets), (node_count, node_count), copy=True)
    matrix.sum_duplicates()  # `connected_components` can loop on a repeated edge
    return np.asarray(connected_components(matrix, connection="strong")[1])


def _find_first_occurrences(values: IntArray) -> IntArray:
    return np.sort(np.unique(values, return_index=True)[1])
