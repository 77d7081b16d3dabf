"""`GATConv`'s rules for the numbers of nodes and for edge features."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.utils import scatter

from tar_ext.errors import InputError
from tar_ext.graph import Adjacency, Topology
from tar_ext.graph.csr import AdjacencySpec, get_message_edges
from tar_ext.graph.inputs import get_declared_size, is_sparse_matrix
from tar_ext.nn.attention_compute import Projection
from tar_ext.nn.fused import is_plain_linear

type Size = tuple[int | None, int | None] | None


def get_adjacency_spec(
    x_src: Tensor, x_dst: Tensor | None, graph: Any, size: Size, add_self_loops: bool
) -> AdjacencySpec | None:
    """Returns the shape of the adjacency matrix, or None if only PyG's code can resolve it.

    That is the case for an `EdgeIndex` whose `sparse_size` disagrees with the other arguments.
    """
    for features in (x_src, x_dst):
        if features is not None and features.dim() != 2:
            raise InputError(f"x has shape {list(features.shape)}; pass [num_nodes, in_channels]")
    declared_size = get_declared_size(graph)
    # PyG checks x against the graph's own size if its type has one, and otherwise against `size`.
    has_own_size = is_sparse_matrix(graph) or isinstance(graph, EdgeIndex)
    expected_size = declared_size if has_own_size or size is None else size
    num_src_nodes = x_src.shape[0]
    if x_dst is not None:
        num_dst_nodes = x_dst.shape[0]
    else:
        num_dst_nodes = num_src_nodes if expected_size[1] is None else expected_size[1]
    spec = AdjacencySpec(num_src_nodes, num_dst_nodes, bool(add_self_loops))
    if isinstance(graph, EdgeIndex):
        is_consistent = _matches_size(spec, declared_size) and _matches_size(spec, size)
        # Without `size`, PyG adds a self loop per source node, which can enlarge the matrix.
        is_enlarged = add_self_loops and size is None and x_dst is None
        is_enlarged = is_enlarged and num_dst_nodes < num_src_nodes
        return spec if is_consistent and not is_enlarged else None
    if not has_own_size and not _matches_size(spec, size):
        raise InputError(
            f"size is {size} but x has {num_src_nodes} source and {num_dst_nodes} destination nodes"
        )
    return spec


def _matches_size(spec: AdjacencySpec, size: Size) -> bool:
    if size is None:
        return True
    num_src_nodes, num_dst_nodes = size
    return (num_src_nodes is None or num_src_nodes == spec.num_src_nodes) and (
        num_dst_nodes is None or num_dst_nodes == spec.num_dst_nodes
    )


def has_duplicate_edges(topology: Topology) -> bool:
    src, dst = topology.edge_index.long()
    key = dst * topology.num_nodes + src
    is_strictly_sorted = bool((key.diff() > 0).all())
    return not is_strictly_sorted and len(key.unique()) < len(key)


def project_nodes(lin: Any, x: Tensor) -> Projection:
    return Projection(x, lin.weight) if is_plain_linear(lin) else Projection(lin(x))


def project_edges(
    lin: Any,
    edge_attr: Tensor,
    adjacency: Adjacency,
    edge_mask: Tensor | None,
    fill_value: float | Tensor | str | None,
) -> Projection:
    """Returns the projection of `edge_attr` [E, *] and of the added self loops' features.

    `adjacency` has the direction of the graph argument, because `fill_value` ignores `flow`.
    """
    edge_index, spec, _ = adjacency
    if edge_attr.shape[0] != edge_index.shape[1]:
        raise InputError(f"edge_attr has {edge_attr.shape[0]} rows for {edge_index.shape[1]} edges")
    if spec.add_self_loops:
        loop_attr = _compute_loop_attr(edge_attr, adjacency, edge_mask, fill_value)
        edge_attr = torch.cat([edge_attr, loop_attr])
    edge_attr = edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr.flatten(1)
    if is_plain_linear(lin):
        return Projection(edge_attr, lin.weight)
    # A hook receives the same rows as in PyG, which removes the listed self loops.
    _, edge_id = get_message_edges(edge_index, spec)
    projected = lin(edge_attr[edge_id])
    out = projected.new_zeros(len(edge_attr), projected.shape[1])
    return Projection(out.index_copy(0, edge_id, projected))


def _compute_loop_attr(
    edge_attr: Tensor,
    adjacency: Adjacency,
    edge_mask: Tensor | None,
    fill_value: float | Tensor | str | None,
) -> Tensor:
    (src, dst), spec, _ = adjacency
    if isinstance(fill_value, str):
        has_message = src != dst if edge_mask is None else (src != dst) & edge_mask
        # The other edges are reduced into an extra row, which is discarded.
        index = torch.where(has_message, dst.long(), spec.num_dst_nodes)
        loop_attr = scatter(edge_attr, index, 0, spec.num_dst_nodes + 1, fill_value)
        return loop_attr[: spec.num_self_loops]
    shape = (spec.num_self_loops, *edge_attr.shape[1:])
    if isinstance(fill_value, Tensor):
        return fill_value.to(edge_attr).expand(shape)
    return edge_attr.new_full(shape, 1 if fill_value is None else fill_value)
