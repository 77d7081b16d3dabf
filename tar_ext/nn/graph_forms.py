"""What the layers read from, and return in, each form of their graph argument."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.utils import add_self_loops, remove_self_loops

from tar_ext import checks
from tar_ext.graph import Adjacency, Graph
from tar_ext.graph.csr import get_message_edges
from tar_ext.graph.inputs import is_sparse_matrix, is_sparse_tensor, read_structure

_NARROW_INDEX_DTYPES = (torch.uint8, torch.int8, torch.int16)


def prepare_graph(graph: Any, flow: str) -> Any:
    """Converts the few tensors that PyG accepts, but `read_adjacency` does not."""
    if flow == "target_to_source" and is_sparse_matrix(graph):
        raise ValueError(
            "flow='target_to_source' is invalid with a sparse matrix; pass the transposed matrix "
            "to a layer with the default flow"
        )
    if not isinstance(graph, Tensor):
        return graph
    if graph.layout == torch.strided:
        return graph.long() if graph.dtype in _NARROW_INDEX_DTYPES else graph
    # Only the values of a coalesced matrix are differentiable.
    return graph.coalesce() if graph.is_sparse and graph.requires_grad else graph


def get_sparse_values(graph: Any) -> Tensor | None:
    """Returns the values [E, *] of a sparse matrix, or None for any other graph."""
    if is_sparse_tensor(graph):
        return graph.coo()[2]
    if not is_sparse_matrix(graph):
        return None
    return graph._values() if graph.is_sparse and not graph.is_coalesced() else graph.values()


def convert_for_pyg(
    graph: Any, edge_attr: Tensor | None, edge_mask: Tensor | None
) -> tuple[Any, Tensor | None]:
    """Returns a graph that PyG accepts and its `edge_attr` [E, *], without the masked edges."""
    if edge_mask is None and is_sparse_matrix(graph):
        return graph, edge_attr
    if edge_mask is None and isinstance(graph, Tensor):
        # With int32 indices, torch 2.15 computes wrong gradients for PyG's scatter on a CPU.
        return graph.long() if graph.dtype == torch.int32 else graph, edge_attr
    edge_index = graph.edge_index if isinstance(graph, Graph) else read_structure(graph, True)[0]
    if edge_mask is None:
        return edge_index.long(), edge_attr
    checks.check_edge_weight_shape(edge_mask, edge_index, "edge_mask")
    edge_mask = edge_mask.bool()
    return edge_index[:, edge_mask].long(), None if edge_attr is None else edge_attr[edge_mask]


def format_attention_weights(graph: Any, adjacency: Adjacency, alpha: Tensor) -> Any:
    """Returns the second result of `GATConv`, in the form of its argument `graph`.

    Args:
        graph: the layer's argument.
        adjacency: the edges of `graph`, in its own direction.
        alpha: [E + num_self_loops, H], or [K, E + num_self_loops, H] for K environments.
    """
    spec = adjacency.spec
    edge_index, edge_id = get_message_edges(adjacency.edge_index, spec)
    edge_index = edge_index.long()
    if not is_sparse_matrix(graph):
        if isinstance(graph, Tensor) and not spec.add_self_loops:
            return graph.long(), alpha
        if isinstance(graph, EdgeIndex):  # PyG's functions also update its metadata
            edge_index, _ = add_self_loops(
                remove_self_loops(graph)[0], num_nodes=spec.num_self_loops
            )
        return edge_index, alpha.index_select(-2, edge_id)

    src, dst = edge_index
    if spec.add_self_loops:
        is_csc = isinstance(graph, Tensor) and graph.layout == torch.sparse_csc
        key = src * spec.num_dst_nodes + dst if is_csc else dst * spec.num_src_nodes + src
        perm = key.argsort(stable=True)
        src, dst = edge_index[:, perm]
        alpha = alpha.index_select(-2, edge_id[perm])
    values = alpha.movedim(-2, 0)
    if is_sparse_tensor(graph):
        return (graph.set_diag() if spec.add_self_loops else graph).set_value(values, layout="coo")
    size = (spec.num_dst_nodes, spec.num_src_nodes, *values.shape[1:])
    return _create_sparse_matrix(dst, src, values.contiguous(), size, graph.layout), alpha


def _create_sparse_matrix(
    row: Tensor, col: Tensor, values: Tensor, size: tuple[int, ...], layout: torch.layout
) -> Tensor:
    """For a compressed layout, the entries must be sorted in its order."""
    if layout == torch.sparse_coo:
        indices = torch.stack([row, col])
        return torch.sparse_coo_tensor(indices, values, size, check_invariants=False).coalesce()
    if layout == torch.sparse_csr:
        rowptr = torch.searchsorted(row, torch.arange(size[0] + 1, device=row.device))
        return torch.sparse_csr_tensor(rowptr, col, values, size, check_invariants=False)
    colptr = torch.searchsorted(col, torch.arange(size[1] + 1, device=col.device))
    return torch.sparse_csc_tensor(colptr, row, values, size, check_invariants=False)
