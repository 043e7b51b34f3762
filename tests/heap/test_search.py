"""The breadth-first search, with scipy's as the oracle."""

import numpy as np
import pytest
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import breadth_first_order

from fitprobe.heap.search import search_breadth_first


@pytest.mark.parametrize(("node_count", "max_degree"), [(50, 4), (3_000, 4), (3_000, 200), (200_000, 6)])
def test_search_matches_scipy_on_a_random_graph(node_count, max_degree):
    generator = np.random.default_rng(0)
    offsets = np.cumsum([0, 3, *generator.integers(0, max_degree, node_count - 1)], dtype=np.int32)
    targets = generator.integers(0, node_count, offsets[-1], dtype=np.int32)
    matrix = csr_matrix((np.ones(len(targets)), targets, offsets), (node_count, node_count))
    expected_order, expected_parent = breadth_first_order(matrix, 0)
    parent = np.full(node_count, expected_parent[0], np.int32)
    order = search_breadth_first(offsets, targets, np.array([0, 0]), np.zeros(node_count, bool), parent)
    assert order.tolist() == expected_order.tolist()
    assert parent.tolist() == expected_parent.tolist()


def test_search_follows_a_long_chain_up_to_a_blocked_node():
    nodes = np.arange(300_001, dtype=np.int32)
    parent = np.full(300_000, -1, np.int32)
    order = search_breadth_first(nodes, nodes[1:], nodes[:1], nodes[:-1] == 299_000, parent)
    assert len(order) == 299_000
    assert parent[298_999:299_001].tolist() == [298_998, -1]
