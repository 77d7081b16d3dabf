"""Combines attention with the edge weights of a graph."""

import torch
from torch import Tensor
from torch.nn import functional

from tar_ext.graph import Adjacency


def scale_attention(
    alpha: Tensor, adjacency: Adjacency, edge_weight: Tensor, normalize: bool
) -> Tensor:
    """Multiplies `alpha` [E + num_self_loops, H] by `edge_weight` [E], and self loops by 1.

    With `normalize`, the result sums to 1 over each node's incoming edges, unless all are 0.
    """
    spec = adjacency.spec
    edge_weight = functional.pad(edge_weight.to(alpha.dtype), (0, spec.num_self_loops), value=1)
    alpha = alpha * edge_weight.unsqueeze(1)
    if not normalize:
        return alpha
    loop_index = torch.arange(spec.num_self_loops, device=alpha.device)
    dst = torch.cat([adjacency.edge_index[1], loop_index])
    total = alpha.new_zeros(spec.num_dst_nodes, alpha.shape[1]).index_add(0, dst, alpha)
    return alpha / total.masked_fill(total == 0, 1).index_select(0, dst)
