"""Attention weights per edge and head, from additive logits as in GAT.

Eager calls use `_EdgeAttention`. Under `torch.compile` the same functions run inside the custom
operators `tar_ext::edge_attention` and `tar_ext::edge_attention_backward`, which find the topology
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
from tar_ext.ops.attention import kernels, reference
from tar_ext.ops.attention.reference import AttentionLogits
from tar_ext.ops.attention.self_test import verify_attention

__all__ = ["AttentionLogits", "compute_edge_attention"]


def compute_edge_attention(adjacency: Adjacency, logits: AttentionLogits) -> Tensor:
    """Computes the softmax of `leaky_relu(logit)` over each node's incoming edges, or a sigmoid.

    Args:
        adjacency: the edges.
        logits: the terms of each edge's logit, and the activation.

    Returns:
        [E + num_self_loops, H], in the order that `tar_ext.graph.csr` describes. Half precision is
        computed and returned in float32.
    """
    dtype = torch.promote_types(logits.src.dtype, torch.float32)
    # Copied here once, so that the backward pass does not copy them again.
    src = logits.src.to(dtype).contiguous()
    dst = logits.dst.to(dtype).contiguous()
    edge = None if logits.edge is None else logits.edge.to(dtype)
    if adjacency.topology is None:
        return _edge_attention_operator(
            edge_index=adjacency.edge_index,
            src=src,
            dst=dst,
            edge=edge,
            edge_mask=logits.edge_mask,
            negative_slope=logits.negative_slope,
            use_sigmoid=logits.use_sigmoid,
            add_self_loops=adjacency.spec.add_self_loops,
        )
    return _EdgeAttention.apply(
        adjacency.topology,
        adjacency.spec,
        src,
        dst,
        edge,
        logits.edge_mask,
        logits.negative_slope,
        logits.use_sigmoid,
    )


def _run_forward(topology: Topology, spec: AdjacencySpec, logits: AttentionLogits) -> Tensor:
    if native.use_kernels(topology.device, verify_attention):
        return kernels.edge_attention(topology, spec, logits)
    return reference.edge_attention(topology.edge_index, spec, logits)


def _run_backward(
    topology: Topology,
    spec: AdjacencySpec,
    logits: AttentionLogits,
    alpha: Tensor,
    grad_alpha: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    # Grad mode is enabled here only for create_graph=True. The kernels have no second derivative.
    if not torch.is_grad_enabled() and native.use_kernels(topology.device, verify_attention):
        return kernels.edge_attention_backward(topology, spec, logits, alpha, grad_alpha)
    return reference.edge_attention_backward(topology.edge_index, spec, logits, alpha, grad_alpha)


class _EdgeAttention(torch.autograd.Function):
    """The eager path. It avoids the Python overhead of a custom operator and the cache lookup."""

    @staticmethod
    def forward(
        ctx: Any,
        topology: Topology,
        spec: AdjacencySpec,
        src: Tensor,
        dst: Tensor,
        edge: Tensor | None,
        edge_mask: Tensor | None,
        negative_slope: float,
        use_sigmoid: bool,
    ) -> Tensor:
        logits = AttentionLogits(src, dst, edge, edge_mask, negative_slope, use_sigmoid)
        alpha = _run_forward(topology, spec, logits)
        ctx.topology = topology
        ctx.spec = spec
        ctx.negative_slope = negative_slope
        ctx.use_sigmoid = use_sigmoid
        ctx.save_for_backward(src, dst, edge, edge_mask, alpha)
        return alpha

    @staticmethod
    def backward(ctx: Any, grad_alpha: Tensor) -> tuple[Tensor | None, ...]:
        src, dst, edge, edge_mask, alpha = ctx.saved_tensors
        logits = AttentionLogits(src, dst, edge, edge_mask, ctx.negative_slope, ctx.use_sigmoid)
        grad_src, grad_dst, grad_edge = _run_backward(
            ctx.topology, ctx.spec, logits, alpha, grad_alpha
        )
        return None, None, grad_src, grad_dst, None if edge is None else grad_edge, None, None, None


@torch.library.custom_op("tar_ext::edge_attention", mutates_args=(), tags=OPERATOR_TAGS)
def _edge_attention_operator(
    edge_index: Tensor,
    src: Tensor,
    dst: Tensor,
    edge: Tensor | None,
    edge_mask: Tensor | None,
    negative_slope: float,
    use_sigmoid: bool,
    add_self_loops: bool,
) -> Tensor:
    spec = AdjacencySpec(src.shape[0], dst.shape[0], add_self_loops)
    logits = AttentionLogits(src, dst, edge, edge_mask, negative_slope, use_sigmoid)
    return _run_forward(get_checked_topology(edge_index, spec), spec, logits)


@_edge_attention_operator.register_fake
def _fake_edge_attention(
    edge_index: Tensor,
    src: Tensor,
    dst: Tensor,
    edge: Tensor | None,
    edge_mask: Tensor | None,
    negative_slope: float,
    use_sigmoid: bool,
    add_self_loops: bool,
) -> Tensor:
    num_self_loops = torch.sym_min(src.shape[0], dst.shape[0]) if add_self_loops else 0
    return src.new_empty(edge_index.shape[1] + num_self_loops, src.shape[1])


@torch.library.custom_op("tar_ext::edge_attention_backward", mutates_args=(), tags=OPERATOR_TAGS)
def _edge_attention_backward_operator(
    edge_index: Tensor,
    src: Tensor,
    dst: Tensor,
    edge: Tensor | None,
    edge_mask: Tensor | None,
    negative_slope: float,
    use_sigmoid: bool,
    add_self_loops: bool,
    alpha: Tensor,
    grad_alpha: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    spec = AdjacencySpec(src.shape[0], dst.shape[0], add_self_loops)
    logits = AttentionLogits(src, dst, edge, edge_mask, negative_slope, use_sigmoid)
    with torch.no_grad():
        return _run_backward(
            get_checked_topology(edge_index, spec), spec, logits, alpha, grad_alpha
        )


@_edge_attention_backward_operator.register_fake
def _fake_edge_attention_backward(
    edge_index: Tensor,
    src: Tensor,
    dst: Tensor,
    edge: Tensor | None,
    edge_mask: Tensor | None,
    negative_slope: float,
    use_sigmoid: bool,
    add_self_loops: bool,
    alpha: Tensor,
    grad_alpha: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    return alpha.new_empty(src.shape), alpha.new_empty(dst.shape), alpha.new_empty(alpha.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    edge_index, src, dst, edge, edge_mask, negative_slope, use_sigmoid, add_self_loops = inputs
    ctx.spec = AdjacencySpec(src.shape[0], dst.shape[0], add_self_loops)
    ctx.negative_slope = negative_slope
    ctx.use_sigmoid = use_sigmoid
    ctx.save_for_backward(edge_index, src, dst, edge, edge_mask, output)


def _backward(ctx: Any, grad_alpha: Tensor) -> tuple[Tensor | None, ...]:
    edge_index, src, dst, edge, edge_mask, alpha = ctx.saved_tensors
    if torch.is_grad_enabled():
        logits = AttentionLogits(src, dst, edge, edge_mask, ctx.negative_slope, ctx.use_sigmoid)
        grad_src, grad_dst, grad_edge = reference.edge_attention_backward(
            edge_index, ctx.spec, logits, alpha, grad_alpha
        )
    else:
        grad_src, grad_dst, grad_edge = _edge_attention_backward_operator(
            edge_index=edge_index,
            src=src,
            dst=dst,
            edge=edge,
            edge_mask=edge_mask,
            negative_slope=ctx.negative_slope,
            use_sigmoid=ctx.use_sigmoid,
            add_self_loops=ctx.spec.add_self_loops,
            alpha=alpha,
            grad_alpha=grad_alpha,
        )
    return None, grad_src, grad_dst, None if edge is None else grad_edge, None, None, None, None


_edge_attention_operator.register_autograd(_backward, setup_context=_setup_context)
