"""The operator calls of `GCNConv` and `propagate`, on arguments that are already validated."""

import torch
from torch import Tensor

from tar_ext.graph import Adjacency
from tar_ext.nn.dense import add_bias, linear
from tar_ext.ops.spmm import ConstantEdgeWeight, spmm

# Edge weights in the layout that `convolve` reads. Other modules only store and pass them on.
type PackedWeight = Tensor | ConstantEdgeWeight


def pack_edge_weight(adjacency: Adjacency, edge_weight: Tensor) -> PackedWeight:
    """Converts `edge_weight` [E + num_self_loops] for `convolve`, differentiably.

    Callers cache the result while the weights are constant, and share it between threads. It may
    be cached on the topology, and must not reference it.
    """
    values = edge_weight.unsqueeze(1)
    if values.requires_grad or adjacency.topology is None:
        return values
    return ConstantEdgeWeight(values)


def convolve(
    adjacency: Adjacency,
    edge_weight: PackedWeight,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    hops: int = 1,
) -> Tensor:
    """Computes `A^hops @ x @ weight.T + bias`, where A has the entries `edge_weight`.

    Args:
        adjacency: the edges. It may be rectangular if `hops` is 1.
        edge_weight: the result of `pack_edge_weight`.
        x: [num_src_nodes, in_channels]. It may be sparse if `weight` is given.
        weight: [out_channels, in_channels], or None for the identity.
        bias: [out_channels], or None.
        hops: the number of propagation steps, 0 or more.

    Returns:
        [num_dst_nodes, out_channels].
    """
    if weight is not None:
        out_channels, in_channels = weight.shape
        # Propagation commutes with the projection, so it runs on the side with fewer channels.
        if in_channels <= out_channels and x.layout == torch.strided:
            return linear(_propagate(adjacency, edge_weight, x, hops), weight, bias)
        x = linear(x, weight)
    out = _propagate(adjacency, edge_weight, x, hops)
    return add_bias(out, bias)


def _propagate(adjacency: Adjacency, edge_weight: PackedWeight, x: Tensor, hops: int) -> Tensor:
    out = x.unsqueeze(1)
    for _ in range(hops):
        out = spmm(adjacency, edge_weight, out)
    return out.squeeze(1)
