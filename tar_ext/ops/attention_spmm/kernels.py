"""The schemas of the fused kernels in csrc/attention, and the functions that call them.

The tensors of `inputs` must be contiguous.
"""

import torch
from torch import Tensor

from tar_ext.graph import Topology
from tar_ext.graph.csr import AdjacencySpec, get_sorted_csr
from tar_ext.ops.attention_spmm.reference import AttentionSpmmInputs

# The statistics of a destination node's softmax, as in csrc/attention/fused_params.h.
_NUM_ROW_STATS = 4

torch.library.define(
    "tar_ext::csr_attention_spmm",
    "(Tensor rowptr, Tensor col, Tensor edge_id, Tensor row_perm, Tensor src, Tensor dst, "
    "Tensor? edge_mask, Tensor? edge_scale, float negative_slope, Tensor x, Tensor(a!) out) -> ()",
)
torch.library.define(
    "tar_ext::csr_attention_spmm_backward_dst",
    "(Tensor rowptr, Tensor col, Tensor edge_id, Tensor row_perm, Tensor src, Tensor dst, "
    "Tensor? edge_mask, Tensor? edge_scale, float negative_slope, Tensor x, Tensor grad_out, "
    "Tensor(a!) row_stats, Tensor(b!) grad_dst) -> ()",
)
torch.library.define(
    "tar_ext::csr_attention_spmm_backward_src",
    "(Tensor rowptr, Tensor col, Tensor edge_id, Tensor row_perm, Tensor src, Tensor row_stats, "
    "Tensor? edge_mask, Tensor? edge_scale, float negative_slope, Tensor x, Tensor grad_out, "
    "Tensor(a!) grad_src, Tensor(b!)? grad_x) -> ()",
)
_csr_attention_spmm = torch.ops.tar_ext.csr_attention_spmm.default
_csr_attention_spmm_backward_dst = torch.ops.tar_ext.csr_attention_spmm_backward_dst.default
_csr_attention_spmm_backward_src = torch.ops.tar_ext.csr_attention_spmm_backward_src.default


def attention_spmm(topology: Topology, spec: AdjacencySpec, inputs: AttentionSpmmInputs) -> Tensor:
    """Returns [num_dst_nodes, H, C]."""
    csr = get_sorted_csr(topology, "dst", spec)
    x = inputs.x
    out = x.new_empty(spec.num_dst_nodes, x.shape[1], x.shape[2])
    _csr_attention_spmm(
        csr.rowptr,
        csr.col,
        csr.edge_id,
        csr.row_perm,
        inputs.src,
        inputs.dst,
        inputs.edge_mask,
        inputs.edge_scale,
        inputs.negative_slope,
        x,
        out,
    )
    return out


def attention_spmm_backward(
    topology: Topology,
    spec: AdjacencySpec,
    inputs: AttentionSpmmInputs,
    grad_out: Tensor,
    needs_grad_x: bool = True,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the gradients of `inputs.src`, `inputs.dst` and `inputs.x`."""
    grad_out = grad_out.contiguous()
    row_stats = inputs.dst.new_empty(spec.num_dst_nodes, _NUM_ROW_STATS, inputs.x.shape[1])
    grad_dst = inputs.dst.new_empty(inputs.dst.shape)
    csr = get_sorted_csr(topology, "dst", spec)
    _csr_attention_spmm_backward_dst(
        csr.rowptr,
        csr.col,
        csr.edge_id,
        csr.row_perm,
        inputs.src,
        inputs.dst,
        inputs.edge_mask,
        inputs.edge_scale,
        inputs.negative_slope,
        inputs.x,
        grad_out,
        row_stats,
        grad_dst,
    )
    grad_src = inputs.src.new_empty(inputs.src.shape)
    grad_x = inputs.x.new_empty(inputs.x.shape) if needs_grad_x else None
    csr = get_sorted_csr(topology, "src", spec)
    _csr_attention_spmm_backward_src(
        csr.rowptr,
        csr.col,
        csr.edge_id,
        csr.row_perm,
        inputs.src,
        row_stats,
        inputs.edge_mask,
        inputs.edge_scale,
        inputs.negative_slope,
        inputs.x,
        grad_out,
        grad_src,
        grad_x,
    )
    return grad_src, grad_dst, grad_x
