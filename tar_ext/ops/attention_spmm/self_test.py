"""Compares the fused attention kernels with the reference."""

from functools import partial

import torch
from torch import Tensor

from tar_ext.graph import Topology
from tar_ext.graph.csr import AdjacencySpec
from tar_ext.ops.attention_spmm import kernels, reference
from tar_ext.ops.attention_spmm.reference import AttentionSpmmInputs
from tar_ext.ops.comparison import (
    FEATURE_CASES,
    TOLERANCE,
    compute_relative_error,
    create_hub_topology,
)

_NUM_HEADS = 8


def verify_attention_spmm(device: torch.device) -> None:
    """Raises RuntimeError unless the kernels on `device` agree with the reference."""
    generator = torch.Generator().manual_seed(0)
    topology = create_hub_topology(generator)
    spec = AdjacencySpec(topology.num_nodes, topology.num_nodes, add_self_loops=True)
    for index, (dtype, num_channels) in enumerate(FEATURE_CASES):
        logit_dtype = torch.promote_types(dtype, torch.float32)
        randn = partial(torch.randn, generator=generator, dtype=logit_dtype, device="cpu")
        inputs = AttentionSpmmInputs(
            src=randn(topology.num_nodes, _NUM_HEADS),
            dst=randn(topology.num_nodes, _NUM_HEADS),
            x=randn(topology.num_nodes, _NUM_HEADS, num_channels).to(dtype),
        )
        if index % 2 == 1:
            edge_scale = randn(topology.num_edges + spec.num_self_loops, _NUM_HEADS)
            inputs = inputs._replace(edge_mask=edge_scale[:, 0] > -1, edge_scale=edge_scale)
        error, _ = compare_attention_spmm(topology, spec, inputs, device)
        if not error < TOLERANCE:
            raise RuntimeError(
                f"attention_spmm differs from the reference by {error:.2g} for {dtype} and "
                f"{num_channels} channels; the tolerance is {TOLERANCE:g}"
            )


def compare_attention_spmm(
    topology: Topology, spec: AdjacencySpec, inputs: AttentionSpmmInputs, device: torch.device
) -> tuple[float, list[Tensor | None]]:
    """Runs the forward and backward kernels on `device`, for arguments that are on the CPU.

    Returns:
        error: the largest relative difference from the reference.
        results: the kernels' output, `grad_src`, `grad_dst` and `grad_x`.
    """
    out = reference.attention_spmm(topology.edge_index, spec, inputs)
    grad_out = out.cos()
    gradients = reference.attention_spmm_backward(topology.edge_index, spec, inputs, grad_out)
    expected = [out, *gradients]

    topology = Topology(topology.edge_index.to(device), topology.num_nodes)
    inputs = inputs.map_tensors(lambda tensor: tensor.to(device))
    actual = [
        kernels.attention_spmm(topology, spec, inputs),
        *kernels.attention_spmm_backward(topology, spec, inputs, grad_out.to(device)),
    ]
    return compute_relative_error(actual, expected), actual
