"""The structural node properties of Bazhenov et al. 2023, as in PyG's `NodePropertySplit`.

PyG computes them with networkx, which is slow on large graphs. It also stops PageRank at an error
of `1e-6 * num_nodes`, where the values of distant nodes still reflect the initial vector.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from torch_geometric.data import Data

from tar_ext.datasets.edges import symmetrize_edges

DAMPING = 0.85
NUM_POWER_ITERATIONS = 128  # the L1 error is at most 2 * DAMPING**128 = 2e-9
BLOCK_ROWS = 4096  # bounds the memory of the sparse products that count triangles


def build_adjacency(data: Data) -> sparse.csr_array:
    """Returns the binary float64 adjacency matrix of the undirected graph, without self loops."""
    num_nodes = data.num_nodes
    source, target = symmetrize_edges(data.edge_index, num_nodes).numpy()
    return sparse.csr_array((np.ones(len(source)), (source, target)), shape=(num_nodes, num_nodes))


def compute_popularity(adjacency: sparse.csr_array) -> np.ndarray:
    """Returns the PageRank [num_nodes]."""
    return _compute_pagerank(adjacency, np.ones(adjacency.shape[0]))


def compute_locality(adjacency: sparse.csr_array) -> np.ndarray:
    """Returns the PageRank [num_nodes] personalized to the node of the highest PageRank.

    Where it underflows to 0, the result is the negative distance to that node instead, so that
    remote nodes remain ordered. In other connected components it is -inf.
    """
    center = compute_popularity(adjacency).argmax()
    personalization = np.zeros(adjacency.shape[0])
    personalization[center] = 1
    pagerank = _compute_pagerank(adjacency, personalization)
    return np.where(pagerank > 0, pagerank, -dijkstra(adjacency, indices=center))


def compute_density(adjacency: sparse.csr_array) -> np.ndarray:
    """Returns the local clustering coefficient [num_nodes], which is 0 below degree 2."""
    degree = adjacency.sum(axis=1)
    # Directing each edge to its endpoint of higher degree keeps the products small around hubs.
    order = np.argsort(degree, kind="stable")
    upper = sparse.triu(adjacency[order][:, order], format="csr")
    lower = upper.T.tocsr()
    triangle_count = np.zeros(len(degree))
    for start in range(0, len(degree), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        # A triangle i < j < k counts at entry (i, k) of the first and (j, k) of the second.
        outer_edge_counts = (upper[block] @ upper) * upper[block]
        inner_edge_counts = (lower[block] @ upper) * upper[block]
        triangle_count[order[block]] += (outer_edge_counts + inner_edge_counts).sum(axis=1)
        triangle_count[order] += outer_edge_counts.sum(axis=0)
    return 2 * triangle_count / np.maximum(degree * (degree - 1), 1)


def _compute_pagerank(adjacency: sparse.csr_array, personalization: np.ndarray) -> np.ndarray:
    """Returns float32, so that nodes whose values differ only by rounding errors are tied."""
    step_scale = DAMPING / np.maximum(adjacency.sum(axis=1), 1)
    pagerank = personalization
    for _ in range(NUM_POWER_ITERATIONS):
        pagerank = adjacency @ (step_scale * pagerank) + (1 - DAMPING) * personalization
    # Normalizing is equivalent to restarting the walks that reach an isolated node.
    return (pagerank / pagerank.sum()).astype(np.float32)


NODE_PROPERTIES: dict[str, Callable[[sparse.csr_array], np.ndarray]] = {
    "locality": compute_locality,
    "popularity": compute_popularity,
    "density": compute_density,
}
