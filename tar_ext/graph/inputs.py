"""Extracts `edge_index` and the number of nodes from a tensor, a sparse matrix or a PyG object.

PyG's types are recognized by their attributes, so that the flow operator does not import PyG.
"""

from typing import Any

import torch
from torch import Tensor

from tar_ext.checks import MAX_SIZE, check_edge_index, check_int
from tar_ext.errors import InputError

_NODE_KEYS = ("x", "pos", "batch", "n_id", "node_type")


def read_structure(graph: Any, bipartite: bool = False) -> tuple[Tensor, int | None]:
    """Converts a graph argument to a plain `edge_index`, without checking its values.

    Args:
        graph: an `edge_index`, `EdgeIndex`, `Data`, torch sparse matrix or `SparseTensor`.
        bipartite: whether a sparse matrix may be rectangular.

    Returns:
        edge_index: [2, E] int32 or int64.
        declared_num_nodes: the number of nodes, or None if `graph` does not declare it.
    """
    if is_sparse_matrix(graph):
        return _read_sparse(graph, bipartite)
    if not isinstance(graph, Tensor):
        return _read_data(graph)
    edge_index = graph.as_tensor() if hasattr(graph, "as_tensor") else graph  # PyG's EdgeIndex
    check_edge_index(edge_index)
    return edge_index, None


def is_sparse_tensor(graph: Any) -> bool:
    """Whether `graph` has the interface of torch_sparse's `SparseTensor`."""
    return not isinstance(graph, Tensor) and hasattr(type(graph), "sparse_sizes")


def is_sparse_matrix(graph: Any) -> bool:
    """Whether `graph` is a torch sparse matrix or a `SparseTensor`."""
    return graph.layout != torch.strided if isinstance(graph, Tensor) else is_sparse_tensor(graph)


def get_declared_size(graph: Any) -> tuple[int | None, int | None]:
    """Returns the numbers of source and destination nodes of a sparse matrix or an `EdgeIndex`."""
    if is_sparse_matrix(graph):
        num_rows, num_cols = graph.sparse_sizes() if is_sparse_tensor(graph) else graph.shape[:2]
        return num_cols, num_rows
    if isinstance(graph, Tensor) and hasattr(graph, "num_cols"):
        return graph.sparse_size()  # type: ignore[attr-defined]
    return None, None


def resolve_num_nodes(declared_num_nodes: int | None, num_nodes: Any) -> int | None:
    """Returns whichever number of nodes is not None. If both are given, they must be equal."""
    if num_nodes is None:
        return declared_num_nodes
    num_nodes = check_int("num_nodes", num_nodes, MAX_SIZE)
    if declared_num_nodes is not None and declared_num_nodes != num_nodes:
        raise InputError(
            f"num_nodes is {num_nodes} but the graph has {declared_num_nodes} nodes; omit it"
        )
    return num_nodes


def _read_data(data: Any) -> tuple[Tensor, int | None]:
    if hasattr(data, "to_homogeneous"):
        raise TypeError(
            "graph is a HeteroData; pass graph.to_homogeneous(), with a mask over its nodes "
            "(its node_type attribute identifies the labeled node type)"
        )
    for key in ("edge_index", "adj_t"):
        structure = getattr(data, key, None)
        if isinstance(structure, Tensor) or is_sparse_tensor(structure):
            edge_index, num_nodes = read_structure(structure)
            return edge_index, resolve_num_nodes(num_nodes, _get_declared_num_nodes(data))
    raise TypeError(
        f"graph is a {type(data).__name__} with no edges to read; pass an edge_index tensor, "
        "a Data that has one, a torch sparse matrix or a tar_ext.Graph"
    )


def _get_declared_num_nodes(data: Any) -> int | None:
    """Avoids `data.num_nodes`, whose fallback `edge_index.max() + 1` can miss isolated nodes."""
    if "num_nodes" in data:
        return data["num_nodes"]
    for key in _NODE_KEYS:
        if key in data:
            return data[key].shape[0]
    return None


def _read_sparse(matrix: Any, bipartite: bool) -> tuple[Tensor, int]:
    """Reads each stored entry, in order, as an edge from its column to its row, like `adj_t`."""
    is_torch_matrix = isinstance(matrix, Tensor)
    shape = matrix.shape if is_torch_matrix else matrix.sparse_sizes()
    has_two_dims = not is_torch_matrix or matrix.dim() - matrix.dense_dim() == 2
    if not has_two_dims or (shape[0] != shape[1] and not bipartite):
        raise InputError(f"graph is a sparse matrix of shape {list(shape)}; pass a square matrix")
    if not is_torch_matrix:
        rows, columns, _ = matrix.coo()
        edge_index = torch.stack([columns, rows])
    elif matrix.layout == torch.sparse_csr:
        rows = torch.repeat_interleave(matrix.crow_indices().diff())
        edge_index = torch.stack([matrix.col_indices(), rows])
    elif matrix.layout == torch.sparse_csc:
        columns = torch.repeat_interleave(matrix.ccol_indices().diff())
        edge_index = torch.stack([columns, matrix.row_indices()])
    elif matrix.layout == torch.sparse_coo:
        edge_index = matrix._indices().flip(0)  # indices() requires a coalesced matrix
    else:
        raise TypeError(f"graph has layout {matrix.layout}; pass a COO, CSR or CSC matrix")
    check_edge_index(edge_index)
    return edge_index, check_int("the matrix's size", max(shape[:2]), MAX_SIZE)
