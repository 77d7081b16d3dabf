"""Diffusion in plain PyTorch: the test oracle and the fallback."""

import torch
from torch import Tensor

from tar_ext.graph import Graph


def compute_random_walk(graph: Graph, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the `edge_index` [2, nnz] and the values [nnz] of the transition matrix `P`."""
    undirected = graph.undirected_edges
    loop_index = torch.arange(graph.num_nodes, device=graph.device).expand(2, -1)
    edge_index = torch.cat([undirected.edge_index, undirected.edge_index.flip(0), loop_index], 1)
    weight = torch.ones(edge_index.shape[1], dtype=dtype, device=graph.device)
    if graph.edge_weight is not None:
        pair_weight = undirected.reduce_max(graph.edge_weight.to(dtype))
        weight[: 2 * len(pair_weight)] = pair_weight.repeat(2)
    degree = weight.new_zeros(graph.num_nodes).index_add_(0, edge_index[1], weight)
    return edge_index, weight / degree[edge_index[1]]


def diffuse(x: Tensor, graph: Graph, hops: int, teleport: float) -> Tensor:
    (src, dst), probability = graph.get_cached_weighted(compute_random_walk, x.dtype)
    initial = x.view(len(x), -1)
    out = initial
    for _ in range(hops):
        mean = torch.zeros_like(out).index_add_(0, dst, probability[:, None] * out[src])
        out = (1 - teleport) * mean + teleport * initial
    return out.view(x.shape)
