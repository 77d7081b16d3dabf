"""Compares the attention kernels with the reference."""

from functools import partial

import torch
from torch import Tensor

from tar_ext.graph import Topology
from tar_ext.graph.csr import AdjacencySpec
from tar_ext.ops.attention import kernels, reference
from tar_ext.ops.attention.reference import AttentionLogits
from tar_ext.ops.comparison import TOLERANCE, compute_relative_error, create_hub_topology

_CASES = ((torch.float32, False), (torch.float32, True), (torch.float64, False))
_NUM_HEADS = 8


def verify_attention(device: torch.device) -> None:
    """Raises RuntimeError unless the kernels on `device` agree with the reference."""
    generator = torch.Generator().manual_seed(0)
    topology = create_hub_topology(generator)
    spec = AdjacencySpec(topology.num_nodes, topology.num_nodes, add_self_loops=True)
    for dtype, use_sigmoid in _CASES:
        randn = partial(torch.randn, generator=generator, dtype=dtype, device="cpu")
        edge = randn(topology.num_edges + spec.num_self_loops, _NUM_HEADS)
        logits = AttentionLogits(
            src=randn(topology.num_nodes, _NUM_HEADS),
            dst=randn(topology.num_nodes, _NUM_HEADS),
            edge=edge,
            edge_mask=edge[:, 0] > -1,
            use_sigmoid=use_sigmoid,
        )
        error, _ = compare_attention(topology, spec, logits, device)
        if not error < TOLERANCE:
            raise RuntimeError(
                f"edge_attention differs from the reference by {error:.2g} for {dtype} and "
                f"use_sigmoid={use_sigmoid}; the tolerance is {TOLERANCE:g}"
            )


def compare_attention(
    topology: Topology, spec: AdjacencySpec, logits: AttentionLogits, device: torch.device
) -> tuple[float, list[Tensor]]:
    """Runs the forward and backward kernels on `device`, for arguments that are on the CPU.

    Returns:
        error: the largest relative difference from the reference.
        results: the kernels' `alpha`, `grad_src`, `grad_dst` and `grad_edge`.
    """
    edge_index = topology.edge_index
    alpha = reference.edge_attention(edge_index, spec, logits)
    generator = torch.Generator().manual_seed(0)
    grad_alpha = torch.randn(alpha.shape, generator=generator, dtype=alpha.dtype, device="cpu")
    gradients = reference.edge_attention_backward(edge_index, spec, logits, alpha, grad_alpha)
    expected = [alpha, *gradients]

    topology = Topology(edge_index.to(device), topology.num_nodes)
    logits = logits._replace(
        src=logits.src.to(device),
        dst=logits.dst.to(device),
        edge=None if logits.edge is None else logits.edge.to(device),
        edge_mask=None if logits.edge_mask is None else logits.edge_mask.to(device),
    )
    alpha = kernels.edge_attention(topology, spec, logits)
    gradients = kernels.edge_attention_backward(
        topology, spec, logits, alpha, grad_alpha.to(device)
    )
    actual = [alpha, *gradients]
    return compute_relative_error(actual, expected), actual
