"""The k-nearest-neighbor graph of the labeled nodes, by hop distance.

A pair of a node and a labeled origin is stored as the key `node * num_nodes + origin`.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from tar_ext.graph.csr import expand_ranges
from tar_ext.graph.prepared import Graph

# The number of candidate keys that exist at one time, unless a single node receives more.
CHUNK_SIZE = 2**16


def link_nearest_labeled(graph: Graph, labeled_index: Tensor, num_neighbors: int) -> Graph:
    """Connects each labeled node to its nearest other labeled nodes.

    One breadth-first search starts from all labeled nodes. Each node propagates only the origins
    that are nearest to itself, since no other origin can be nearest to a node reached through it.
    Besides the graph and the result, only the latest three levels of the search are in memory.

    Args:
        graph: the graph in which hops are counted, ignoring edge directions and weights.
        labeled_index: [n] distinct node indices.
        num_neighbors: the maximum number of edges per labeled node. Ties go to the lower index.

    Returns:
        A graph on the same nodes, with an edge from each labeled node to each of its nearest ones.
    """
    num_nodes = graph.num_nodes
    device = graph.device
    edge_index = graph.undirected_edges.edge_index
    row, perm = edge_index.flatten().sort()
    col = edge_index.flip(0).flatten()[perm]
    rowptr = torch.searchsorted(row, torch.arange(num_nodes + 1, device=device))
    del row, perm

    labeled_index = labeled_index.long()
    num_labeled = len(labeled_index)
    num_neighbors = max(0, min(num_neighbors, num_labeled - 1))
    nearest = torch.full((num_labeled, num_neighbors), -1, dtype=torch.int32, device=device)
    nearest_row = torch.full((num_nodes,), -1, device=device)
    nearest_row[labeled_index] = torch.arange(num_labeled, device=device)
    capacity = num_neighbors + 1  # the nearest origin of a labeled node is the node itself
    num_found = (nearest_row >= 0).long()

    frontier = labeled_index.sort().values * (num_nodes + 1)
    previous_frontier = frontier
    while len(frontier) > 0:
        chunks = [frontier[:0]]
        for keys in _expand_frontier(frontier, rowptr, col, num_found, capacity):
            # The distances of adjacent nodes to an origin differ by at most 1, so a key that was
            # found before is in one of the latest two levels.
            keys = keys[~(_find_keys(frontier, keys) | _find_keys(previous_frontier, keys))]
            node = keys // num_nodes
            rank = torch.arange(len(node), device=device) - torch.searchsorted(node, node)
            position = num_found[node] + rank
            fits = position < capacity
            is_link = fits & (nearest_row[node] >= 0)
            origin = (keys[is_link] % num_nodes).int()
            nearest[nearest_row[node[is_link]], position[is_link] - 1] = origin
            num_found.index_add_(0, node, fits.long())
            chunks.append(keys[fits])
        previous_frontier = frontier
        frontier = torch.cat(chunks)

    src = labeled_index.int().repeat_interleave(num_found[labeled_index] - 1)
    return Graph(torch.stack([src, nearest.masked_select(nearest >= 0)]), num_nodes)


def _expand_frontier(
    frontier: Tensor, rowptr: Tensor, col: Tensor, num_found: Tensor, capacity: int
) -> Iterator[Tensor]:
    """Passes the origins of the sorted keys `frontier` to the neighbors that need more origins.

    Yields:
        Sorted, distinct keys. All keys of a node are in one chunk, and the chunks are in order.
    """
    num_nodes = len(num_found)
    node, origin_count = (frontier // num_nodes).unique_consecutive(return_counts=True)
    origin_end = origin_count.cumsum(0)
    src_index, csr_index = expand_ranges(rowptr[node], rowptr[node + 1])
    dst = col[csr_index]
    is_open = num_found[dst] < capacity
    dst, perm = dst[is_open].sort()
    src_index = src_index[is_open][perm]
    if len(dst) == 0:
        return

    cumulative_size = origin_count[src_index].cumsum(0)
    boundaries = torch.arange(0, int(cumulative_size[-1]), CHUNK_SIZE, device=dst.device)
    starts = torch.searchsorted(dst, dst[torch.searchsorted(cumulative_size, boundaries)])
    for start, end in pairwise([*starts.unique().tolist(), len(dst)]):
        chunk_src = src_index[start:end]
        chunk_end = origin_end[chunk_src]
        edge, frontier_index = expand_ranges(chunk_end - origin_count[chunk_src], chunk_end)
        yield (dst[start:end][edge] * num_nodes + frontier[frontier_index] % num_nodes).unique()


def _find_keys(sorted_keys: Tensor, keys: Tensor) -> Tensor:
    """Returns whether each of `keys` is in the non-empty `sorted_keys`, by binary search."""
    index = torch.searchsorted(sorted_keys, keys).clamp_(max=len(sorted_keys) - 1)
    return sorted_keys[index] == keys
