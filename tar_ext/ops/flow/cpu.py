"""Runs the flow with the CPU kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tar_ext import checks
from tar_ext.graph import Graph, Topology
from tar_ext.ops.flow.arguments import FlowArgs, check_tensor_values

_ops = torch.ops.tar_ext


@dataclass(frozen=True)
class SlicedEll:
    """The layout that csrc/flow/sliced_ell.h describes. All tensors are int32.

    Attributes:
        node_perm: [N], the row of each node.
        segment_row: [num_segments], the hub row of each segment.
        slice_offsets: [num_slices + 1], the first column of each slice.
        col: [nnz], the neighbor of each entry.
        edge_id: [nnz], the first column of `edge_index` that joins an entry's two nodes.
        duplicate_edges: each later column of `edge_index`, followed by its first occurrence.
            This and `edge_id` are empty unless the layout was built `with_edge_ids`.
    """

    node_perm: Tensor
    segment_row: Tensor
    slice_offsets: Tensor
    col: Tensor
    edge_id: Tensor
    duplicate_edges: Tensor


def run_flow(args: FlowArgs, topology: Topology, all_nodes: bool) -> Tensor:
    """Returns one weight per loss [n] or, with `all_nodes`, the densities of all nodes [N]."""
    with_edge_ids = args.edge_weight is not None
    layout = topology.get_cached(build_layout, with_edge_ids)
    if args.edge_weight is None:
        col = layout.col
        weight = None
    elif args.uses_stored_weights:
        graph: Graph = args.original_graph
        col, weight = graph.get_cached_weighted(_apply_stored_weights, args.loss.dtype)
    else:
        col, weight = _apply_edge_weight(layout, args.edge_weight, args.loss.dtype)
    try:
        # Positional, because torch.ops parses keywords slowly enough to show on small graphs.
        return _ops.flow_sliced_ell.default(
            args.loss,
            args.mask,
            layout.node_perm,
            layout.segment_row,
            layout.slice_offsets,
            col,
            weight,
            args.steps,
            args.beta,
            args.step_size,
            all_nodes,
        )
    except RuntimeError as error:
        kernel_error = error
    # Outside the handler, so that an error about the user's mask is not chained to the kernel's.
    check_tensor_values(args)
    raise kernel_error


def build_layout(topology: Topology, with_edge_ids: bool) -> SlicedEll:
    """Builds the sliced-ELL layout. Only calls with edge weights need `with_edge_ids`."""
    node_perm, segment_row, slice_offsets, col, edge_id, duplicate_edges = (
        _ops.build_sliced_ell.default(topology.edge_index, topology.num_nodes, with_edge_ids)
    )
    return SlicedEll(
        node_perm=node_perm,
        segment_row=segment_row,
        slice_offsets=slice_offsets,
        col=col,
        edge_id=edge_id,
        duplicate_edges=duplicate_edges,
    )


def _apply_stored_weights(graph: Graph, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    assert graph.edge_weight is not None
    layout = graph.topology.get_cached(build_layout, True)
    return _apply_edge_weight(layout, graph.edge_weight, dtype)


def _apply_edge_weight(
    layout: SlicedEll, edge_weight: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Returns the kernel's `col` and `weight`. A boolean mask changes `col` and needs no weight."""
    edge_weight = edge_weight.contiguous()
    if edge_weight.dtype == torch.bool:
        num_nodes = layout.node_perm.shape[0]
        masked_col = _ops.mask_sliced_ell.default(
            edge_weight, layout.duplicate_edges, layout.edge_id, layout.col, num_nodes
        )
        return masked_col, None
    checks.check_edge_weight_values(edge_weight)
    weight = _ops.gather_edge_weights.default(
        edge_weight.to(dtype), layout.duplicate_edges, layout.edge_id
    )
    return layout.col, weight
