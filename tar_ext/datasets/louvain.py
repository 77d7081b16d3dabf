"""The Louvain method (Blondel et al. 2008), vectorized over batches of nodes."""

import numpy as np
from scipy import sparse

# The nodes of one batch move simultaneously, so more batches are closer to the sequential method.
NUM_BATCHES = 16
# Simultaneous moves can cancel each other, so convergence of a level is not guaranteed.
MAX_SWEEPS = 32


def detect_communities(adjacency: sparse.csr_array, seed: int) -> np.ndarray:
    """Partitions a graph into communities of high modularity.

    Args:
        adjacency: A symmetric float64 matrix [num_nodes, num_nodes] of edge weights.
        seed: The seed of the order in which nodes are visited.

    Returns:
        int64 [num_nodes] community indices, consecutive from 0. An isolated node is a community.
    """
    rng = np.random.default_rng(seed)
    community_id = np.arange(adjacency.shape[0])
    while adjacency.nnz > 0:
        level_id = np.unique_inverse(_run_local_moves(adjacency, rng)).inverse_indices
        num_nodes = len(level_id)
        if level_id.max() + 1 == num_nodes:
            break
        community_id = level_id[community_id]
        membership = sparse.csr_array((np.ones(num_nodes), (np.arange(num_nodes), level_id)))
        adjacency = membership.T.tocsr() @ adjacency @ membership
    return community_id


def _run_local_moves(adjacency: sparse.csr_array, rng: np.random.Generator) -> np.ndarray:
    """Starts from singletons, and moves nodes between communities while modularity increases."""
    degree = adjacency.sum(axis=1)
    total_degree = degree.sum()
    neighbors = adjacency - sparse.diags_array(adjacency.diagonal())
    community_id = np.arange(len(degree))
    community_degree = degree.copy()
    pending_mask = np.diff(neighbors.indptr) > 0
    for _ in range(MAX_SWEEPS):
        pending_nodes = rng.permutation(np.flatnonzero(pending_mask))
        if len(pending_nodes) == 0:
            break
        for batch in np.array_split(pending_nodes, min(NUM_BATCHES, len(pending_nodes))):
            rows = neighbors[batch]
            # Entry (i, c) is the weight of the edges between node batch[i] and community c.
            links = sparse.csr_array(
                (rows.data.copy(), community_id[rows.indices], rows.indptr.copy()), rows.shape
            )
            links.sum_duplicates()
            source_id = community_id[batch]
            target_id = _select_communities(
                links, source_id, degree[batch], community_degree, total_degree
            )
            np.subtract.at(community_degree, source_id, degree[batch])
            np.add.at(community_degree, target_id, degree[batch])
            community_id[batch] = target_id
            # Only the neighbors of a node that moved are visited again.
            moved_entry_mask = np.repeat(target_id != source_id, np.diff(rows.indptr))
            pending_mask[batch] = False
            pending_mask[rows.indices[moved_entry_mask]] = True
    return community_id


def _select_communities(
    links: sparse.csr_array,
    source_id: np.ndarray,
    degree: np.ndarray,
    community_degree: np.ndarray,
    total_degree: float,
) -> np.ndarray:
    """Returns the community with the largest modularity gain for each row of `links`.

    A node keeps `source_id` unless another community is strictly better. Gains are relative to the
    node being a singleton, and are scaled so that they are exact for integer weights.
    """
    row_starts = links.indptr[:-1]
    row = np.repeat(np.arange(len(source_id)), np.diff(links.indptr))
    source_entry_mask = links.indices == source_id[row]
    source_weight = np.add.reduceat(links.data * source_entry_mask, row_starts)
    source_gain = source_weight * total_degree - degree * (community_degree[source_id] - degree)
    gain = links.data * total_degree - degree[row] * community_degree[links.indices]
    best_gain = np.maximum.reduceat(gain, row_starts)
    best_id = np.maximum.reduceat(np.where(gain == best_gain[row], links.indices, -1), row_starts)
    return np.where(best_gain > source_gain, best_id, source_id)
