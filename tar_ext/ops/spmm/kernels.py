"""The schemas of the kernels in csrc/spmm, and functions that allocate outputs and call them.

The schemas are defined here because the CPU and CUDA libraries are built and loaded separately,
and each registers an implementation.
"""

import torch
from torch import Tensor

from tar_ext.graph import Topology
from tar_ext.graph.csr import AdjacencySpec, CsrGraph, SortBy, allocate_edge_tensor, get_sorted_csr

torch.library.define(
    "tar_ext::csr_spmm",
    "(Tensor rowptr, Tensor col, Tensor? edge_id, Tensor row_perm, Tensor? edge_weight, Tensor x, "
    "Tensor(a!) out) -> ()",
)
torch.library.define(
    "tar_ext::csr_spmm_backward",
    "(Tensor rowptr, Tensor col, Tensor? edge_id, Tensor row_perm, Tensor edge_weight, Tensor? x, "
    "Tensor grad_out, Tensor(a!)? grad_weight, Tensor(b!)? grad_x) -> ()",
)
_csr_spmm = torch.ops.tar_ext.csr_spmm.default
_csr_spmm_backward = torch.ops.tar_ext.csr_spmm_backward.default


class ConstantEdgeWeight:
    """Edge weights for repeated products with one adjacency matrix.

    The kernels read them sequentially, from a copy in the order of each CSR layout.

    Args:
        values: [E + num_self_loops, H], without a gradient. They must not change.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._sorted_values: dict[SortBy, Tensor] = {}

    def get_sorted(self, sort_by: SortBy, csr: CsrGraph) -> Tensor:
        """Returns [nnz, H], the weights of the entries of `csr`."""
        if sort_by not in self._sorted_values:
            # index_select has a fast path for one dimension only.
            values = self.values.squeeze(1).index_select(0, csr.edge_id)
            self._sorted_values[sort_by] = values.view(len(values), self.values.shape[1])
        return self._sorted_values[sort_by]


def spmm(
    topology: Topology, spec: AdjacencySpec, edge_weight: Tensor | ConstantEdgeWeight, x: Tensor
) -> Tensor:
    """Returns [num_dst_nodes, H, C] for `edge_weight` [E + num_self_loops, H] and `x` [*, H, C]."""
    csr = get_sorted_csr(topology, "dst", spec)
    edge_id, values = _get_weight_arguments(edge_weight, "dst", csr)
    out = x.new_empty(spec.num_dst_nodes, x.shape[1], x.shape[2])
    _csr_spmm(csr.rowptr, csr.col, edge_id, csr.row_perm, values, x.contiguous(), out)
    return out


def spmm_backward(
    topology: Topology,
    spec: AdjacencySpec,
    edge_weight: Tensor | ConstantEdgeWeight,
    x: Tensor,
    grad_out: Tensor,
    needs_grad_weight: bool = True,
    needs_grad_x: bool = True,
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the gradients of `edge_weight` and `x`, from one traversal of the edges."""
    csr = get_sorted_csr(topology, "src", spec)
    edge_id, values = _get_weight_arguments(edge_weight, "src", csr)
    grad_weight = allocate_edge_tensor(topology, spec, values) if needs_grad_weight else None
    grad_x = x.new_empty(x.shape) if needs_grad_x else None
    _csr_spmm_backward(
        csr.rowptr,
        csr.col,
        edge_id,
        csr.row_perm,
        values,
        x.contiguous() if needs_grad_weight else None,
        grad_out.contiguous(),
        grad_weight,
        grad_x,
    )
    return grad_weight, grad_x


def _get_weight_arguments(
    edge_weight: Tensor | ConstantEdgeWeight, sort_by: SortBy, csr: CsrGraph
) -> tuple[Tensor | None, Tensor]:
    """Returns the kernels' `edge_id` and `edge_weight`."""
    if isinstance(edge_weight, ConstantEdgeWeight):
        return None, edge_weight.get_sorted(sort_by, csr)
    return csr.edge_id, edge_weight.contiguous()


def sum_by_source(topology: Topology, spec: AdjacencySpec, edge_values: Tensor) -> Tensor:
    """Sums contiguous `edge_values` [E + num_self_loops, H] into [num_src_nodes, H]."""
    csr = get_sorted_csr(topology, "src", spec)
    out = edge_values.new_empty(spec.num_src_nodes, edge_values.shape[1])
    # An unweighted SpMM whose columns are the edges.
    _csr_spmm(csr.rowptr, csr.edge_id, None, csr.row_perm, None, edge_values[:, None], out)
    return out
