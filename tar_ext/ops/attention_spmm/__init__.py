"""The softmax of `ops.attention` fused with the SpMM that uses it, without per-edge tensors.

Eager calls use `_AttentionSpmm`. Under `torch.compile` the same functions run inside the custom
operators `tar_ext::attention_spmm` and `tar_ext::attention_spmm_backward`, which find the topology
from `edge_index`.
"""

from typing import Any

import torch
from torch import Tensor

from tar_ext import native
from tar_ext.graph import Adjacency, Topology
from tar_ext.graph.adjacency import get_checked_topology
from tar_ext.graph.csr import AdjacencySpec
from tar_ext.ops import OPERATOR_TAGS
from tar_ext.ops.attention_spmm import kernels, reference
from tar_ext.ops.attention_spmm.reference import AttentionSpmmInputs
from tar_ext.ops.attention_spmm.self_test import verify_attention_spmm
from tar_ext.ops.spmm import convert_narrow_half

__all__ = ["AttentionSpmmInputs", "attention_spmm"]


def attention_spmm(adjacency: Adjacency, inputs: AttentionSpmmInputs) -> Tensor:
    """Sums the messages of each node's incoming edges, weighted by the softmax of their logits.

    Neither pass allocates a tensor with a value per edge.

    Returns:
        [num_dst_nodes, H, C], with the dtype of `inputs.x`. Half precision is computed in float32.
    """
    dtype = torch.promote_types(inputs.x.dtype, torch.float32)
    # Copied here once, so that the backward pass does not copy them again.
    src = inputs.src.to(dtype).contiguous()
    dst = inputs.dst.to(dtype).contiguous()
    x = convert_narrow_half(inputs.x).contiguous()
    edge_scale = None if inputs.edge_scale is None else inputs.edge_scale.to(dtype)
    if adjacency.topology is None:
        out = _attention_spmm_operator(
            edge_index=adjacency.edge_index,
            src=src,
            dst=dst,
            x=x,
            edge_mask=inputs.edge_mask,
            edge_scale=edge_scale,
            negative_slope=inputs.negative_slope,
            add_self_loops=adjacency.spec.add_self_loops,
        )
    else:
        out = _AttentionSpmm.apply(
            adjacency.topology,
            adjacency.spec,
            src,
            dst,
            x,
            inputs.edge_mask,
            edge_scale,
            inputs.negative_slope,
        )
    return out.to(inputs.x.dtype)


def _run_forward(topology: Topology, spec: AdjacencySpec, inputs: AttentionSpmmInputs) -> Tensor:
    if native.use_kernels(topology.device, verify_attention_spmm):
        return kernels.attention_spmm(topology, spec, inputs.map_tensors(Tensor.contiguous))
    return reference.attention_spmm(topology.edge_index, spec, inputs)


def _run_backward(
    topology: Topology,
    spec: AdjacencySpec,
    inputs: AttentionSpmmInputs,
    grad_out: Tensor,
    needs_grad_x: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    # Grad mode is enabled here only for create_graph=True. The kernels have no second derivative.
    if not torch.is_grad_enabled() and native.use_kernels(topology.device, verify_attention_spmm):
        return kernels.attention_spmm_backward(
            topology, spec, inputs.map_tensors(Tensor.contiguous), grad_out, needs_grad_x
        )
    return reference.attention_spmm_backward(
        topology.edge_index, spec, inputs, grad_out, needs_grad_x
    )


class _AttentionSpmm(torch.autograd.Function):
    """The eager path. It avoids the Python overhead of a custom operator and the cache lookup."""

    @staticmethod
    def forward(
        ctx: Any,
        topology: Topology,
        spec: AdjacencySpec,
        src: Tensor,
        dst: Tensor,
        x: Tensor,
        edge_mask: Tensor | None,
        edge_scale: Tensor | None,
        negative_slope: float,
    ) -> Tensor:
        ctx.topology = topology
        ctx.spec = spec
        ctx.negative_slope = negative_slope
        ctx.save_for_backward(src, dst, x, edge_mask, edge_scale)
        inputs = AttentionSpmmInputs(src, dst, x, edge_mask, edge_scale, negative_slope)
        return _run_forward(topology, spec, inputs)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        src, dst, x, edge_mask, edge_scale = ctx.saved_tensors
        inputs = AttentionSpmmInputs(src, dst, x, edge_mask, edge_scale, ctx.negative_slope)
        _, _, _, _, needs_grad_x, _, _, _ = ctx.needs_input_grad
        grad_src, grad_dst, grad_x = _run_backward(
            ctx.topology, ctx.spec, inputs, grad_out, needs_grad_x
        )
        return None, None, grad_src, grad_dst, grad_x, None, None, None


@torch.library.custom_op("tar_ext::attention_spmm", mutates_args=(), tags=OPERATOR_TAGS)
def _attention_spmm_operator(
    edge_index: Tensor,
    src: Tensor,
    dst: Tensor,
    x: Tensor,
    edge_mask: Tensor | None,
    edge_scale: Tensor | None,
    negative_slope: float,
    add_self_loops: bool,
) -> Tensor:
    spec = AdjacencySpec(src.shape[0], dst.shape[0], add_self_loops)
    inputs = AttentionSpmmInputs(src, dst, x, edge_mask, edge_scale, negative_slope)
    return _run_forward(get_checked_topology(edge_index, spec), spec, inputs)


@_attention_spmm_operator.register_fake
def _fake_attention_spmm(
    edge_index: Tensor,
    src: Tensor,
    dst: Tensor,
    x: Tensor,
    edge_mask: Tensor | None,
    edge_scale: Tensor | None,
    negative_slope: float,
    add_self_loops: bool,
) -> Tensor:
    return x.new_empty(dst.shape[0], x.shape[1], x.shape[2])


@torch.library.custom_op("tar_ext::attention_spmm_backward", mutates_args=(), tags=OPERATOR_TAGS)
def _attention_spmm_backward_operator(
    edge_index: Tensor,
    src: Tensor,
    dst: Tensor,
    x: Tensor,
    edge_mask: Tensor | None,
    edge_scale: Tensor | None,
    negative_slope: float,
    add_self_loops: bool,
    grad_out: Tensor,
    needs_grad_x: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """An operator cannot return None, so a gradient that is not needed is an empty tensor."""
    spec = AdjacencySpec(src.shape[0], dst.shape[0], add_self_loops)
    inputs = AttentionSpmmInputs(src, dst, x, edge_mask, edge_scale, negative_slope)
    with torch.no_grad():
        grad_src, grad_dst, grad_x = _run_backward(
            get_checked_topology(edge_index, spec), spec, inputs, grad_out, needs_grad_x
        )
    return grad_src, grad_dst, x.new_empty(0) if grad_x is None else grad_x


@_attention_spmm_backward_operator.register_fake
def _fake_attention_spmm_backward(
    edge_index: Tensor,
    src: Tensor,
    dst: Tensor,
    x: Tensor,
    edge_mask: Tensor | None,
    edge_scale: Tensor | None,
    negative_slope: float,
    add_self_loops: bool,
    grad_out: Tensor,
    needs_grad_x: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_x = x.new_empty(x.shape if needs_grad_x else (0,))
    return src.new_empty(src.shape), dst.new_empty(dst.shape), grad_x


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    edge_index, src, dst, x, edge_mask, edge_scale, negative_slope, add_self_loops = inputs
    ctx.spec = AdjacencySpec(src.shape[0], dst.shape[0], add_self_loops)
    ctx.negative_slope = negative_slope
    ctx.save_for_backward(edge_index, src, dst, x, edge_mask, edge_scale)


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    edge_index, src, dst, x, edge_mask, edge_scale = ctx.saved_tensors
    _, _, _, needs_grad_x, *_ = ctx.needs_input_grad
    if torch.is_grad_enabled():
        inputs = AttentionSpmmInputs(src, dst, x, edge_mask, edge_scale, ctx.negative_slope)
        grad_src, grad_dst, grad_x = reference.attention_spmm_backward(
            edge_index, ctx.spec, inputs, grad_out, needs_grad_x
        )
    else:
        grad_src, grad_dst, grad_x = _attention_spmm_backward_operator(
            edge_index=edge_index,
            src=src,
            dst=dst,
            x=x,
            edge_mask=edge_mask,
            edge_scale=edge_scale,
            negative_slope=ctx.negative_slope,
            add_self_loops=ctx.spec.add_self_loops,
            grad_out=grad_out,
            needs_grad_x=needs_grad_x,
        )
    return None, grad_src, grad_dst, grad_x if needs_grad_x else None, None, None, None, None


_attention_spmm_operator.register_autograd(_backward, setup_context=_setup_context)
