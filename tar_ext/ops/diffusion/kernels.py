"""The schema of the diffusion kernel in csrc/spmm, its layout, and the function that calls it."""

import torch
from torch import Tensor

from tar_ext.graph import Graph, Topology
from tar_ext.graph.csr import AdjacencySpec, CsrGraph, build_csr
from tar_ext.ops.diffusion.reference import compute_random_walk

torch.library.define(
    "tar_ext::csr_diffuse",
    "(Tensor rowptr, Tensor col, Tensor row_perm, Tensor? probability, Tensor x, int hops, "
    "float teleport, Tensor(a!) out) -> ()",
)
_csr_diffuse = torch.ops.tar_ext.csr_diffuse.default


def diffuse(x: Tensor, graph: Graph, hops: int, teleport: float) -> Tensor:
    """Runs at least one hop on contiguous, non-empty `x`, [N] or [N, C]."""
    csr = graph.topology.get_cached(_build_layout)
    probability = None
    if graph.edge_weight is not None:
        probability = graph.get_cached_weighted(_compute_probabilities, x.dtype)
    out = torch.empty_like(x)
    _csr_diffuse(
        csr.rowptr, csr.col, csr.row_perm, probability, x.view(len(x), 1, -1), hops, teleport, out
    )
    return out


def _build_layout(topology: Topology) -> CsrGraph:
    """Lists the entries of the transition matrix. `edge_id` refers to `compute_random_walk`."""
    edge_index = topology.undirected_edges.edge_index
    symmetric = Topology(torch.cat([edge_index, edge_index.flip(0)], dim=1), topology.num_nodes)
    spec = AdjacencySpec(topology.num_nodes, topology.num_nodes, add_self_loops=True)
    return build_csr(symmetric, "dst", spec, sort_rows=True)


def _compute_probabilities(graph: Graph, dtype: torch.dtype) -> Tensor:
    """Returns the values [nnz] of the transition matrix, in CSR order."""
    _, probability = compute_random_walk(graph, dtype)
    return probability.index_select(0, graph.topology.get_cached(_build_layout).edge_id)
