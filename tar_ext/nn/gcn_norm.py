"""PyG's `gcn_norm`, in the edge order of the operators, and the caches of its results."""

import weakref
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tar_ext import checks
from tar_ext.errors import InputError
from tar_ext.graph import Adjacency, Graph, Topology
from tar_ext.graph.csr import AdjacencySpec
from tar_ext.graph.inputs import is_sparse_matrix, is_sparse_tensor
from tar_ext.nn.gcn_compute import PackedWeight, pack_edge_weight


class NormOptions(NamedTuple):
    """Everything except the adjacency and the edge weights that determines the normalization.

    Attributes:
        dtype: the dtype of the result.
        normalize: whether to scale by the degrees. If False, the weights are used as they are.
        fill_value: the weight of an added self loop.
        listed_loops: what the weight of a listed self loop does: it replaces `fill_value`, is
            added to it, or is ignored.
    """

    dtype: torch.dtype
    normalize: bool = True
    fill_value: float = 1.0
    listed_loops: Literal["replace", "add", "ignore"] = "ignore"


class CachedNorm(NamedTuple):
    """The normalization of one `edge_weight`. It is immutable, so threads can share it."""

    topology: weakref.ref[Topology]
    spec: AdjacencySpec
    options: NormOptions
    edge_weight: Tensor
    norm: PackedWeight

    def matches(self, adjacency: Adjacency, edge_weight: Tensor, options: NormOptions) -> bool:
        return (
            self.topology() is adjacency.topology
            and self.spec == adjacency.spec
            and self.options == options
            and self.edge_weight.dtype == edge_weight.dtype
            and torch.equal(self.edge_weight, edge_weight)
        )


def get_norm_options(
    x: Tensor, graph: Any, edge_weight: Tensor | None, improved: bool = False
) -> NormOptions:
    """Returns the rules for self loops, which in PyG depend on the form of `graph`."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    fill_value = 2.0 if improved else 1.0
    if is_sparse_matrix(graph):
        return NormOptions(dtype, True, fill_value, "ignore" if is_sparse_tensor(graph) else "add")
    if edge_weight is None or edge_weight.dtype == torch.bool:
        return NormOptions(dtype)  # PyG ignores `improved` for an unweighted `edge_index`
    return NormOptions(dtype, True, fill_value, "replace")


def get_norm(
    adjacency: Adjacency, graph: Any, edge_weight: Tensor | None, options: NormOptions
) -> PackedWeight:
    """Returns the packed `compute_norm`, cached if it depends only on a topology or a `Graph`."""
    _, spec, topology = adjacency
    if topology is not None and edge_weight is None:
        return topology.get_cached(_build_topology_norm, spec, options)
    if topology is not None and is_constant_graph_weight(graph, edge_weight):
        return graph.get_cached_weighted(_build_graph_norm, topology, spec, options)
    return pack_edge_weight(adjacency, compute_norm(adjacency, edge_weight, options))


def is_constant_graph_weight(graph: Any, edge_weight: Tensor | None) -> bool:
    return isinstance(graph, Graph) and edge_weight is graph.edge_weight and not graph.is_learnable


def compute_norm(adjacency: Adjacency, edge_weight: Tensor | None, options: NormOptions) -> Tensor:
    """Returns the entries [E + num_self_loops] of D^-1/2 (A + fill_value I) D^-1/2.

    Raises:
        InputError: if a degree is negative. This is not checked under `torch.compile` or while a
            CUDA graph is captured, where the result has NaN values, as in PyG.
    """
    edge_index, spec, topology = adjacency
    if edge_weight is None:
        weight = edge_index.new_ones(edge_index.shape[1], dtype=options.dtype)
    else:
        weight = edge_weight.to(options.dtype)
    if not options.normalize:
        return weight
    src, dst = edge_index
    fill_value = options.fill_value if spec.add_self_loops else 0
    loop_weight = weight.new_full((spec.num_dst_nodes,), fill_value)
    if spec.add_self_loops and (topology is None or topology.get_cached(_has_self_loops)):
        is_self_loop = src == dst
        loop_weight = _apply_listed_loops(loop_weight, weight, dst, is_self_loop, options)
        weight = weight.masked_fill(is_self_loop, 0)
    degree = loop_weight.index_add(0, dst, weight)
    is_unweighted = edge_weight is None or edge_weight.dtype == torch.bool
    if not is_unweighted:
        _check_degree(degree)
    if not (is_unweighted and spec.add_self_loops):
        degree = degree.masked_fill(degree == 0, torch.inf)
    scale = degree.rsqrt()
    weight = weight * scale.index_select(0, src) * scale.index_select(0, dst)
    return torch.cat([weight, loop_weight * scale * scale]) if spec.add_self_loops else weight


def _has_self_loops(topology: Topology) -> bool:
    src, dst = topology.edge_index
    return bool((src == dst).any())


def _apply_listed_loops(
    fill: Tensor, weight: Tensor, dst: Tensor, is_self_loop: Tensor, options: NormOptions
) -> Tensor:
    """Returns the weight [N] of each node's only self loop, whose default is `fill` [N]."""
    if options.listed_loops == "ignore":
        return fill
    listed_weight = torch.where(is_self_loop, weight, 0)
    if options.listed_loops == "add":
        return fill.index_add(0, dst, listed_weight)
    # Of a node's repeated self loops, PyG uses the last one's value, and all receive its gradient.
    edge_id = torch.where(is_self_loop, torch.arange(len(dst), device=dst.device), -1)
    last_id = edge_id.new_full(fill.shape, -1).scatter_reduce(0, dst.long(), edge_id, "amax")
    has_loop = last_id >= 0
    value = torch.where(has_loop, torch.cat([weight.detach(), fill[:1]])[last_id], fill)
    if not weight.requires_grad:
        return value
    return value.index_add(0, dst, listed_weight - listed_weight.detach())


def _check_degree(degree: Tensor) -> None:
    if torch.compiler.is_compiling() or checks.is_capturing_cuda_graph(degree.device):
        return
    is_negative = degree < 0
    if is_negative.any():
        node = int(is_negative.nonzero()[0])
        raise InputError(
            f"edge_weight gives node {node} the negative degree {degree[node].item():.3g}, whose "
            "inverse square root is undefined; pass non-negative weights, or set normalize=False"
        )


def _build_topology_norm(
    topology: Topology, spec: AdjacencySpec, options: NormOptions
) -> PackedWeight:
    adjacency = Adjacency(topology.edge_index, spec, topology)
    return pack_edge_weight(adjacency, compute_norm(adjacency, None, options))


def _build_graph_norm(
    graph: Graph, topology: Topology, spec: AdjacencySpec, options: NormOptions
) -> PackedWeight:
    adjacency = Adjacency(topology.edge_index, spec, topology)
    return pack_edge_weight(adjacency, compute_norm(adjacency, graph.edge_weight, options))
