"""Random augmentations of edges and of dense or sparse CSR features. None of them rescales."""

import copy
from typing import Any

import torch
from torch import Tensor

from tar_ext.graph import Graph
from tar_ext.graph.csr import expand_ranges, replace_csr_values


def drop_edges(graph: Graph, probability: float) -> tuple[Graph, Tensor]:
    """Drops each undirected edge with `probability`, by setting its weight to 0.

    Returns:
        graph: a graph that shares the topology of the argument.
        edge_mask: [E] booleans, False for a dropped edge.
    """
    edge_mask = graph.sample_edge_mask(probability)
    edge_weight = edge_mask if graph.edge_weight is None else graph.edge_weight * edge_mask
    return graph.with_edge_weight(edge_weight), edge_mask


def is_data(graph: Any) -> bool:
    """Recognizes PyG's homogeneous `Data` with an `edge_index`, without importing PyG."""
    is_homogeneous = hasattr(type(graph), "edge_subgraph") and not hasattr(graph, "to_homogeneous")
    return is_homogeneous and graph.edge_index is not None


def copy_data(data: Any, x: Tensor, edge_mask: Tensor | None) -> Any:
    """Returns a shallow copy of `data` with the features `x` and the edges of `edge_mask`."""
    data = copy.copy(data) if edge_mask is None else data.edge_subgraph(edge_mask)
    data.x = x
    return data


def mask_columns(x: Tensor, probability: float) -> Tensor:
    """Returns a copy of `x` [N, F] in which each column is set to 0 with `probability`."""
    column_mask = torch.rand(x.shape[-1], device=x.device) >= probability
    if x.layout == torch.sparse_csr:
        return replace_csr_values(x, x.values() * column_mask[x.col_indices()])
    return x * column_mask


def swap_rows(
    x: Tensor, probability: float, donor_mask: Tensor | None, batch: Tensor | None = None
) -> Tensor:
    """Returns a copy of `x` [N, F] in which a random row replaces each row with `probability`.

    The donors are sampled with replacement from `donor_mask`, which is [N] booleans or [n] indices.
    If it is None, they are a permutation of all rows. With `batch` [N], each node's graph in
    [0, N), a donor belongs to the same graph, and a graph without donors is unchanged.
    """
    num_nodes = x.shape[0]
    is_swapped = torch.rand(num_nodes, device=x.device) < probability
    if donor_mask is None:
        donor_index = _permute_nodes(num_nodes, batch, x.device)
    else:
        if donor_mask.dtype != torch.bool:
            donor_mask = torch.zeros_like(is_swapped).index_fill_(0, donor_mask.long(), True)
        donor_index, has_donor = _sample_donors(donor_mask, batch)
        is_swapped &= has_donor
    index = torch.where(is_swapped, donor_index, torch.arange(num_nodes, device=x.device))
    if x.layout == torch.sparse_csr:
        return _select_csr_rows(x, index)
    return x.index_select(0, index)


def _permute_nodes(num_nodes: int, batch: Tensor | None, device: torch.device) -> Tensor:
    perm = torch.randperm(num_nodes, device=device)
    if batch is None:
        return perm
    # Both orders group the nodes by graph, so equal positions belong to the same graph.
    shuffled = perm[batch[perm].argsort(stable=True)]
    return torch.empty_like(perm).index_copy_(0, batch.argsort(stable=True), shuffled)


def _sample_donors(donor_mask: Tensor, batch: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns each node's donor [N], and whether its graph has any. It does not synchronize."""
    num_nodes = len(donor_mask)
    samples = torch.randint(2**62, (num_nodes,), device=donor_mask.device)
    if batch is None:
        num_donors = donor_mask.sum()
        candidates = donor_mask.nonzero_static(size=num_nodes, fill_value=0).squeeze(1)
        return candidates[samples % num_donors.clamp(min=1)], num_donors > 0
    batch = batch.long()
    candidates = torch.where(donor_mask, batch, num_nodes).argsort(stable=True)
    graph_donor_count = torch.zeros_like(batch).index_add_(0, batch, donor_mask.long())
    num_donors = graph_donor_count[batch]
    start = graph_donor_count.cumsum(0)[batch] - num_donors
    return candidates[start + samples % num_donors.clamp(min=1)], num_donors > 0


def _select_csr_rows(x: Tensor, index: Tensor) -> Tensor:
    rowptr = x.crow_indices()
    row_start = rowptr[index]
    row_end = rowptr[index + 1]
    _, csr_index = expand_ranges(row_start, row_end)
    return torch.sparse_csr_tensor(
        torch.cat([rowptr[:1], (row_end - row_start).cumsum(0, dtype=rowptr.dtype)]),
        x.col_indices()[csr_index],
        x.values()[csr_index],
        size=(len(index), x.shape[1]),
        check_invariants=False,
    )
