"""Compares the SpMM kernels with the reference."""

from functools import partial

import torch
from torch import Tensor

from tar_ext.graph import Topology
from tar_ext.graph.csr import AdjacencySpec
from tar_ext.ops.comparison import (
    FEATURE_CASES,
    TOLERANCE,
    compute_relative_error,
    create_hub_topology,
)
from tar_ext.ops.spmm import kernels, reference

_NUM_HEADS = 8


def verify_spmm(device: torch.device) -> None:
    """Raises RuntimeError unless the kernels on `device` agree with the reference."""
    generator = torch.Generator().manual_seed(0)
    topology = create_hub_topology(generator)
    spec = AdjacencySpec(topology.num_nodes, topology.num_nodes, add_self_loops=True)
    for dtype, num_channels in FEATURE_CASES:
        weight_dtype = torch.promote_types(dtype, torch.float32)
        randn = partial(torch.randn, generator=generator, dtype=weight_dtype, device="cpu")
        edge_weight = randn(topology.num_edges + spec.num_self_loops, _NUM_HEADS)
        x = randn(topology.num_nodes, _NUM_HEADS, num_channels).to(dtype)
        error, _ = compare_spmm(topology, spec, edge_weight, x, device)
        if not error < TOLERANCE:
            raise RuntimeError(
                f"spmm differs from the reference by {error:.2g} for {dtype} and "
                f"{num_channels} channels; the tolerance is {TOLERANCE:g}"
            )


def compare_spmm(
    topology: Topology, spec: AdjacencySpec, edge_weight: Tensor, x: Tensor, device: torch.device
) -> tuple[float, list[Tensor | None]]:
    """Runs the forward and backward kernels on `device`, for arguments that are on the CPU.

    Returns:
        error: the largest relative difference from the reference.
        results: the kernels' output, `grad_weight` and `grad_x`, and the output with constant
            weights.
    """
    out = reference.spmm(topology.edge_index, spec, edge_weight, x)
    grad_out = out.cos()
    gradients = reference.spmm_backward(topology.edge_index, spec, edge_weight, x, grad_out)
    expected = [out, *gradients, out]

    topology = Topology(topology.edge_index.to(device), topology.num_nodes)
    edge_weight = edge_weight.to(device)
    x = x.to(device)
    actual = [
        kernels.spmm(topology, spec, edge_weight, x),
        *kernels.spmm_backward(topology, spec, edge_weight, x, grad_out.to(device)),
        kernels.spmm(topology, spec, kernels.ConstantEdgeWeight(edge_weight), x),
    ]
    return compute_relative_error(actual, expected), actual
