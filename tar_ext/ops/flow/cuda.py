"""Runs the flow with the CUDA kernels. The layout is built on the graph's device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tar_ext.graph import Graph, Topology
from tar_ext.graph.topology import find_undirected_edges
from tar_ext.ops.flow.arguments import FlowArgs, check_tensor_values

# In order of preference. If the graph or the device does not support one, the next one runs.
VARIANTS = ("block", "cooperative", "passes")

# A row with a degree above these gets a block, 32 lanes, 8 lanes or 2 lanes. Others get one lane.
TIER_DEGREES = (1024, 128, 32, 8)


@dataclass(frozen=True)
class TieredCsr:
    """The layout that csrc/flow/tiered_csr.cuh describes. All tensors are int32.

    Attributes:
        node_perm: [N], the row of each node.
        rowptr: [N + 1].
        col: [nnz], the neighbor's row for each entry.
        tier_end: one past the last row of each tier.
        edge_id: [nnz], each entry's column in `topology.undirected_edges`, or None unless the
            layout was built `with_edge_ids`.
    """

    node_perm: Tensor
    rowptr: Tensor
    col: Tensor
    tier_end: list[int]
    edge_id: Tensor | None


def run_flow(args: FlowArgs, topology: Topology, all_nodes: bool) -> Tensor:
    """Returns one weight per loss [n] or, with `all_nodes`, the densities of all nodes [N]."""
    # Only calls that synchronize anyway check tensor values: those that compare a raw edge_index,
    # and those that build the layout. Otherwise the kernel prints the error and returns NaN.
    has_layout = topology.is_cached(build_layout, args.edge_weight is not None)
    is_prepared = isinstance(args.original_graph, Graph) or topology.is_aliased_by(args.edge_index)
    if not (is_prepared and has_layout):
        check_tensor_values(args)
    out, _ = launch_kernel(args, topology, all_nodes=all_nodes)
    return out


def launch_kernel(
    args: FlowArgs, topology: Topology, *, all_nodes: bool = False, variant: str = "block"
) -> tuple[Tensor, str]:
    """Launches the first supported variant from `variant` on, without checking tensor values.

    Returns:
        The result of `run_flow`, and the name of the variant that computed it.
    """
    with_edge_ids = args.edge_weight is not None
    layout = topology.get_cached(build_layout, with_edge_ids)
    if args.edge_weight is None:
        weight = None
    elif args.uses_stored_weights:
        graph: Graph = args.original_graph
        weight = graph.get_cached_weighted(_gather_stored_weights, args.loss.dtype)
    else:
        weight = _gather_edge_weights(topology, args.edge_weight, args.loss.dtype)
    # Positional, because torch.ops parses keywords slowly enough to show on small graphs.
    out, variant_index = torch.ops.tar_ext.flow_tiered_csr.default(
        args.loss,
        args.mask,
        layout.node_perm,
        layout.rowptr,
        layout.col,
        layout.tier_end,
        weight,
        args.steps,
        args.beta,
        args.step_size,
        all_nodes,
        VARIANTS.index(variant),
    )
    return out, VARIANTS[variant_index]


def build_layout(topology: Topology, with_edge_ids: bool) -> TieredCsr:
    """Builds the tiered CSR layout. Only calls with edge weights need `with_edge_ids`."""
    num_nodes = topology.num_nodes
    # Without edge weights the undirected edges are not needed again, so they are not cached.
    undirected = topology.undirected_edges if with_edge_ids else find_undirected_edges(topology)
    edge_index = undirected.edge_index
    del undirected  # frees an uncached inverse_index before the sort
    degree = torch.bincount(edge_index.flatten(), minlength=num_nodes)
    degree, row_node = degree.sort(descending=True, stable=True)
    node_perm = row_node.argsort()
    permuted_edge_index = node_perm[edge_index]
    row = permuted_edge_index.flatten()
    col = permuted_edge_index.flip(0).flatten()
    entry_perm = (row * num_nodes + col).argsort()
    tier_end = torch.stack([(degree > threshold).sum() for threshold in TIER_DEGREES]).tolist()
    return TieredCsr(
        node_perm=node_perm.int(),
        rowptr=torch.nn.functional.pad(degree.cumsum(0), (1, 0)).int(),
        col=col[entry_perm].int(),
        tier_end=[*tier_end, num_nodes],
        edge_id=(entry_perm % edge_index.shape[1]).int() if with_edge_ids else None,
    )


def _gather_stored_weights(graph: Graph, dtype: torch.dtype) -> Tensor:
    assert graph.edge_weight is not None
    return _gather_edge_weights(graph.topology, graph.edge_weight, dtype)


def _gather_edge_weights(topology: Topology, edge_weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts `edge_weight` [E] to one weight per entry of the layout, [nnz]."""
    values = edge_weight.to(dtype)
    if edge_weight.dtype != torch.bool:
        # The maximum over duplicates could hide a negative weight or a NaN, but not infinity.
        values = torch.where(values >= 0, values, torch.inf)
    edge_id = topology.get_cached(build_layout, True).edge_id
    assert edge_id is not None
    return topology.undirected_edges.reduce_max(values).index_select(0, edge_id)
