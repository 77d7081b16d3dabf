"""The schemas of the kernels in csrc/attention, and the functions that call them."""

import torch
from torch import Tensor

from tar_ext.graph import Topology
from tar_ext.graph.csr import AdjacencySpec, allocate_edge_tensor, get_sorted_csr
from tar_ext.ops.attention.reference import AttentionLogits
from tar_ext.ops.spmm.kernels import sum_by_source

torch.library.define(
    "tar_ext::csr_edge_attention",
    "(Tensor rowptr, Tensor col, Tensor edge_id, Tensor row_perm, Tensor src, Tensor dst, "
    "Tensor? edge, Tensor? edge_mask, float negative_slope, bool use_sigmoid, "
    "Tensor(a!) alpha) -> ()",
)
torch.library.define(
    "tar_ext::csr_edge_attention_backward",
    "(Tensor rowptr, Tensor col, Tensor edge_id, Tensor row_perm, Tensor src, Tensor dst, "
    "Tensor? edge, Tensor? edge_mask, float negative_slope, bool use_sigmoid, "
    "Tensor alpha, Tensor grad_alpha, Tensor(a!) grad_dst, Tensor(b!) grad_edge) -> ()",
)
_csr_edge_attention = torch.ops.tar_ext.csr_edge_attention.default
_csr_edge_attention_backward = torch.ops.tar_ext.csr_edge_attention_backward.default


def edge_attention(topology: Topology, spec: AdjacencySpec, logits: AttentionLogits) -> Tensor:
    """Returns the attention weights, [E + num_self_loops, H]."""
    csr = get_sorted_csr(topology, "dst", spec)
    alpha = allocate_edge_tensor(topology, spec, logits.src)
    _csr_edge_attention(
        csr.rowptr,
        csr.col,
        csr.edge_id,
        csr.row_perm,
        logits.src.contiguous(),
        logits.dst.contiguous(),
        None if logits.edge is None else logits.edge.contiguous(),
        None if logits.edge_mask is None else logits.edge_mask.contiguous(),
        logits.negative_slope,
        logits.use_sigmoid,
        alpha,
    )
    return alpha


def edge_attention_backward(
    topology: Topology,
    spec: AdjacencySpec,
    logits: AttentionLogits,
    alpha: Tensor,
    grad_alpha: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `logits.src`, `logits.dst` and `logits.edge`."""
    csr = get_sorted_csr(topology, "dst", spec)
    grad_dst = alpha.new_empty(logits.dst.shape)
    grad_edge = allocate_edge_tensor(topology, spec, alpha)
    _csr_edge_attention_backward(
        csr.rowptr,
        csr.col,
        csr.edge_id,
        csr.row_perm,
        logits.src.contiguous(),
        logits.dst.contiguous(),
        None if logits.edge is None else logits.edge.contiguous(),
        None if logits.edge_mask is None else logits.edge_mask.contiguous(),
        logits.negative_slope,
        logits.use_sigmoid,
        alpha,
        grad_alpha.contiguous(),
        grad_dst,
        grad_edge,
    )
    return sum_by_source(topology, spec, grad_edge), grad_dst, grad_edge
