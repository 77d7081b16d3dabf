"""Sparse-dense matrix multiplication (SpMM) with one weight per edge and head.

Eager calls use `_Spmm`. Under `torch.compile` the same functions run inside the custom operators
`tar_ext::spmm` and `tar_ext::spmm_backward`, which find the topology from `edge_index`.
"""

from typing import Any

import torch
from torch import Tensor

from tar_ext import native
from tar_ext.graph import Adjacency, Topology
from tar_ext.graph.adjacency import get_checked_topology
from tar_ext.graph.csr import AdjacencySpec
from tar_ext.ops import OPERATOR_TAGS
from tar_ext.ops.spmm import kernels, reference
from tar_ext.ops.spmm.kernels import ConstantEdgeWeight
from tar_ext.ops.spmm.self_test import verify_spmm

__all__ = ["ConstantEdgeWeight", "convert_narrow_half", "spmm"]

# The CPU kernels vectorize half precision only for heads that fill a vector of any instruction set.
_MIN_HALF_CHANNELS = 16


def spmm(adjacency: Adjacency, edge_weight: Tensor | ConstantEdgeWeight, x: Tensor) -> Tensor:
    """Sums `edge_weight[e] * x[src]` over the incoming edges e of each destination node.

    No tensor with a value per edge and channel is allocated.

    Args:
        adjacency: the edges.
        edge_weight: [E + num_self_loops, H], in the order that `tar_ext.graph.csr` describes.
        x: [num_src_nodes, H, C].

    Returns:
        [num_dst_nodes, H, C], with the dtype of `x`. Half precision is accumulated in float32.
    """
    weight_dtype = torch.promote_types(x.dtype, torch.float32)
    constant = None
    if isinstance(edge_weight, ConstantEdgeWeight):
        constant = edge_weight if edge_weight.values.dtype == weight_dtype else None
        edge_weight = edge_weight.values
    edge_weight = edge_weight.to(weight_dtype)
    dense = convert_narrow_half(x)
    spec = adjacency.spec
    if adjacency.topology is None:
        out = _spmm_operator(
            adjacency.edge_index, edge_weight, dense, spec.num_dst_nodes, spec.add_self_loops
        )
    else:
        out = _Spmm.apply(adjacency.topology, spec, edge_weight, constant, dense)
    return out.to(x.dtype)


def convert_narrow_half(x: Tensor) -> Tensor:
    """Converts half-precision `x` [*, H, C] to float32 where that is faster than reading it."""
    if x.element_size() == 2 and x.is_cpu and x.shape[2] < _MIN_HALF_CHANNELS:
        return x.float()
    return x


def _run_forward(
    topology: Topology,
    spec: AdjacencySpec,
    edge_weight: Tensor,
    x: Tensor,
    constant: ConstantEdgeWeight | None = None,
) -> Tensor:
    expected_shape = (topology.num_edges + spec.num_self_loops, x.shape[1])
    if edge_weight.shape != expected_shape:
        raise ValueError(
            f"edge_weight has shape {list(edge_weight.shape)}; pass {list(expected_shape)}, "
            "one weight per edge and head"
        )
    if x.shape[0] != spec.num_src_nodes:
        raise ValueError(f"x has {x.shape[0]} rows; pass one per source, {spec.num_src_nodes}")
    if native.use_kernels(topology.device, verify_spmm):
        return kernels.spmm(topology, spec, constant or edge_weight, x)
    return reference.spmm(topology.edge_index, spec, edge_weight, x)


def _run_backward(
    topology: Topology,
    spec: AdjacencySpec,
    edge_weight: Tensor,
    x: Tensor,
    grad_out: Tensor,
    needs_grad_weight: bool,
    needs_grad_x: bool,
    constant: ConstantEdgeWeight | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    # Grad mode is enabled here only for create_graph=True. The kernels have no second derivative.
    if not torch.is_grad_enabled() and native.use_kernels(topology.device, verify_spmm):
        return kernels.spmm_backward(
            topology, spec, constant or edge_weight, x, grad_out, needs_grad_weight, needs_grad_x
        )
    return reference.spmm_backward(
        topology.edge_index, spec, edge_weight, x, grad_out, needs_grad_weight, needs_grad_x
    )


def _save_inputs(ctx: Any, edge_weight: Tensor, x: Tensor, edge_index: Tensor | None) -> None:
    if not edge_weight.requires_grad:
        # Only grad_weight reads the values of x, so a broadcast scalar lets x be freed.
        x = x.new_zeros(()).expand_as(x)
    ctx.save_for_backward(edge_weight, x, edge_index)


class _Spmm(torch.autograd.Function):
    """The eager path. It avoids the Python overhead of a custom operator and the cache lookup."""

    @staticmethod
    def forward(
        ctx: Any,
        topology: Topology,
        spec: AdjacencySpec,
        edge_weight: Tensor,
        constant: ConstantEdgeWeight | None,
        x: Tensor,
    ) -> Tensor:
        ctx.topology = topology
        ctx.spec = spec
        ctx.constant = constant
        _save_inputs(ctx, edge_weight, x, edge_index=None)
        return _run_forward(topology, spec, edge_weight, x, constant)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        edge_weight, x, _ = ctx.saved_tensors
        _, _, needs_grad_weight, _, needs_grad_x = ctx.needs_input_grad
        grad_weight, grad_x = _run_backward(
            ctx.topology,
            ctx.spec,
            edge_weight,
            x,
            grad_out,
            needs_grad_weight,
            needs_grad_x,
            ctx.constant,
        )
        return None, None, grad_weight, None, grad_x


@torch.library.custom_op("tar_ext::spmm", mutates_args=(), tags=OPERATOR_TAGS)
def _spmm_operator(
    edge_index: Tensor, edge_weight: Tensor, x: Tensor, num_dst_nodes: int, add_self_loops: bool
) -> Tensor:
    spec = AdjacencySpec(x.shape[0], num_dst_nodes, add_self_loops)
    return _run_forward(get_checked_topology(edge_index, spec), spec, edge_weight, x)


@_spmm_operator.register_fake
def _fake_spmm(
    edge_index: Tensor, edge_weight: Tensor, x: Tensor, num_dst_nodes: int, add_self_loops: bool
) -> Tensor:
    return x.new_empty(num_dst_nodes, x.shape[1], x.shape[2])


@torch.library.custom_op("tar_ext::spmm_backward", mutates_args=(), tags=OPERATOR_TAGS)
def _spmm_backward_operator(
    edge_index: Tensor,
    edge_weight: Tensor,
    x: Tensor,
    grad_out: Tensor,
    add_self_loops: bool,
    needs_grad_weight: bool,
    needs_grad_x: bool,
) -> tuple[Tensor, Tensor]:
    """An operator cannot return None, so a gradient that is not needed is an empty tensor."""
    spec = AdjacencySpec(x.shape[0], grad_out.shape[0], add_self_loops)
    topology = get_checked_topology(edge_index, spec)
    with torch.no_grad():
        grad_weight, grad_x = _run_backward(
            topology, spec, edge_weight, x, grad_out, needs_grad_weight, needs_grad_x
        )
    return (
        edge_weight.new_empty(0) if grad_weight is None else grad_weight,
        x.new_empty(0) if grad_x is None else grad_x,
    )


@_spmm_backward_operator.register_fake
def _fake_spmm_backward(
    edge_index: Tensor,
    edge_weight: Tensor,
    x: Tensor,
    grad_out: Tensor,
    add_self_loops: bool,
    needs_grad_weight: bool,
    needs_grad_x: bool,
) -> tuple[Tensor, Tensor]:
    return (
        edge_weight.new_empty(edge_weight.shape if needs_grad_weight else (0,)),
        x.new_empty(x.shape if needs_grad_x else (0,)),
    )


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    edge_index, edge_weight, x, num_dst_nodes, add_self_loops = inputs
    ctx.spec = AdjacencySpec(x.shape[0], num_dst_nodes, add_self_loops)
    _save_inputs(ctx, edge_weight, x, edge_index)


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    edge_weight, x, edge_index = ctx.saved_tensors
    _, needs_grad_weight, needs_grad_x, _, _ = ctx.needs_input_grad
    if torch.is_grad_enabled():
        grad_weight, grad_x = reference.spmm_backward(
            edge_index, ctx.spec, edge_weight, x, grad_out, needs_grad_weight, needs_grad_x
        )
    else:
        grad_weight, grad_x = _spmm_backward_operator(
            edge_index=edge_index,
            edge_weight=edge_weight,
            x=x,
            grad_out=grad_out,
            add_self_loops=ctx.spec.add_self_loops,
            needs_grad_weight=needs_grad_weight,
            needs_grad_x=needs_grad_x,
        )
    grad_weight = grad_weight if needs_grad_weight else None
    grad_x = grad_x if needs_grad_x else None
    return None, grad_weight, grad_x, None, None


_spmm_operator.register_autograd(_backward, setup_context=_setup_context)
