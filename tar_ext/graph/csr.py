"""The CSR layout of directed edges, in which duplicate edges and the edge order are preserved.

A per-edge tensor has one row for each column of `edge_index`. With `add_self_loops`, one row per
added self loop follows, and the self loops that `edge_index` lists carry no message.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tar_ext import native
from tar_ext.graph.topology import Topology
from tar_ext.native import huge_pages

type SortBy = Literal["src", "dst"]


class AdjacencySpec(NamedTuple):
    """The shape of an adjacency matrix, and whether self loops are added to it."""

    num_src_nodes: int
    num_dst_nodes: int
    add_self_loops: bool

    @property
    def num_self_loops(self) -> int:
        return min(self.num_src_nodes, self.num_dst_nodes) if self.add_self_loops else 0


class CsrGraph(NamedTuple):
    """Edges sorted by one endpoint. All tensors are int32.

    Attributes:
        rowptr: [num_rows + 1]. Row r has the entries from `rowptr[r]` to `rowptr[r + 1]`.
        col: [nnz], the other endpoint of each entry.
        edge_id: [nnz], the row of each entry in per-edge tensors.
        row_perm: [num_rows], the node of each row.
    """

    rowptr: Tensor
    col: Tensor
    edge_id: Tensor
    row_perm: Tensor


def get_csr(topology: Topology, sort_by: SortBy) -> CsrGraph:
    """Returns the cached square CSR layout of `topology`, in which row i belongs to node i.

    Args:
        topology: the graph.
        sort_by: "src" for a row per source node, or "dst" for a row per destination node.
    """
    spec = AdjacencySpec(topology.num_nodes, topology.num_nodes, add_self_loops=False)
    return topology.get_cached(build_csr, sort_by, spec, False)


def get_sorted_csr(topology: Topology, sort_by: SortBy, spec: AdjacencySpec) -> CsrGraph:
    """Returns the cached layout of the kernels, whose rows are in order of descending degree.

    A GPU then starts the longest rows first. On a CPU, where the order makes loops predictable,
    rows are sorted only within windows, which preserves the locality of the node order.
    """
    return topology.get_cached(build_csr, sort_by, spec, True)


def build_csr(
    topology: Topology, sort_by: SortBy, spec: AdjacencySpec, sort_rows: bool
) -> CsrGraph:
    """Builds a layout without caching it. Within a row, entries are in edge order."""
    sort_dim = 0 if sort_by == "src" else 1
    num_rows = spec.num_src_nodes if sort_by == "src" else spec.num_dst_nodes
    if topology.edge_index.is_cpu and native.use_kernels(topology.device):
        rowptr, col, edge_id, row_perm = torch.ops.tar_ext.coo_to_csr.default(
            topology.edge_index,
            sort_dim,
            num_rows,
            spec.add_self_loops,
            spec.num_self_loops,
            sort_rows,
        )
        return CsrGraph(rowptr, col, edge_id, row_perm)
    edge_index, edge_id = get_message_edges(topology.edge_index, spec)
    row = edge_index[sort_dim]
    degree = row.new_zeros(num_rows).index_add_(0, row, torch.ones_like(row))
    row_perm = torch.arange(num_rows, device=row.device)
    if sort_rows:
        degree, row_perm = degree.sort(descending=True, stable=True)
        row = invert_permutation(row_perm).int().index_select(0, row)
    entry_perm = row.argsort(stable=True)
    return CsrGraph(
        rowptr=functional.pad(degree.cumsum(0, dtype=torch.int32), (1, 0)),
        col=edge_index[1 - sort_dim].index_select(0, entry_perm),
        edge_id=edge_id.int().index_select(0, entry_perm),
        row_perm=row_perm.int(),
    )


def invert_permutation(perm: Tensor) -> Tensor:
    """Returns the position of each value in the int64 permutation `perm` [n]."""
    return torch.empty_like(perm).scatter_(0, perm, torch.arange(len(perm), device=perm.device))


def get_message_edges(edge_index: Tensor, spec: AdjacencySpec) -> tuple[Tensor, Tensor]:
    """Lists the edges that carry a message, including added self loops.

    Returns:
        edge_index: [2, nnz], with the dtype of the argument.
        edge_id: [nnz] int64, the row of each of these edges in per-edge tensors.
    """
    edge_id = torch.arange(edge_index.shape[1] + spec.num_self_loops, device=edge_index.device)
    if not spec.add_self_loops:
        return edge_index, edge_id
    loop_index = torch.arange(spec.num_self_loops, dtype=edge_index.dtype, device=edge_index.device)
    mask = torch.cat(
        [edge_index[0] != edge_index[1], torch.ones_like(loop_index, dtype=torch.bool)]
    )
    edge_id = edge_id[mask]
    edge_index = torch.cat([edge_index, loop_index.expand(2, -1)], dim=1)
    return edge_index.index_select(1, edge_id), edge_id


def allocate_edge_tensor(topology: Topology, spec: AdjacencySpec, like: Tensor) -> Tensor:
    """Allocates an output [E + num_self_loops, H] with the dtype and H of `like` [*, H].

    The rows of edges without a message, which kernels do not write, are set to 0.
    """
    shape = (topology.num_edges + spec.num_self_loops, like.shape[1])
    out = huge_pages.allocate(shape, like.dtype) if like.is_cpu else like.new_empty(shape)
    if spec.add_self_loops:
        self_loop_ids = topology.get_cached(_find_self_loops)
        if self_loop_ids.numel() > 0:
            out.index_fill_(0, self_loop_ids, 0)
    return out


def _find_self_loops(topology: Topology) -> Tensor:
    src, dst = topology.edge_index
    return (src == dst).nonzero().squeeze(1)


def expand_ranges(start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenates `arange(start[i], end[i])` over all i.

    Returns:
        segment_id: [sum(end - start)], the i of each element.
        index: the elements, with the same shape.
    """
    length = (end - start).long()
    segment_id = torch.repeat_interleave(length)
    offset = (end - length.cumsum(0)).index_select(0, segment_id)
    return segment_id, offset.add_(torch.arange(len(segment_id), device=segment_id.device))


def replace_csr_values(matrix: Tensor, values: Tensor) -> Tensor:
    """Returns a sparse CSR tensor with the sparsity pattern of `matrix` and `values` [nnz]."""
    return torch.sparse_csr_tensor(
        matrix.crow_indices(), matrix.col_indices(), values, matrix.shape, check_invariants=False
    )
