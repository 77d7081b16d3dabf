"""Graph convolution with PyG's symmetric normalization."""

import weakref
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from tar_ext import checks
from tar_ext.errors import InputError
from tar_ext.graph import Adjacency, Graph
from tar_ext.graph.adjacency import read_adjacency
from tar_ext.graph.csr import AdjacencySpec, get_message_edges
from tar_ext.graph.inputs import get_declared_size, is_sparse_matrix, is_sparse_tensor
from tar_ext.nn.fused import FusedConv, get_active_transform, is_plain_linear
from tar_ext.nn.gcn_compute import PackedWeight, convolve, pack_edge_weight
from tar_ext.nn.gcn_norm import (
    CachedNorm,
    NormOptions,
    compute_norm,
    get_norm,
    get_norm_options,
    is_constant_graph_weight,
)
from tar_ext.nn.graph_forms import convert_for_pyg, get_sparse_values, prepare_graph


def propagate(x: Tensor, graph: Any, hops: int = 1) -> Tensor:
    """Multiplies `x` by a power of the normalized adjacency matrix with self loops.

    Args:
        x: [N, C].
        graph: any graph that `geometric_reweight` accepts. The edge weights or edge mask of a
            `Graph`, and the values of a sparse matrix, are part of the normalization.
        hops: the exponent.

    Returns:
        [N, C], with the dtype of `x`.
    """
    transform = get_active_transform()
    if transform is not None:
        raise NotImplementedError(f"tar_ext.nn.propagate does not support {transform}")
    graph = prepare_graph(graph, "source_to_target")
    adjacency = read_adjacency(graph, x, AdjacencySpec(x.shape[0], x.shape[0], add_self_loops=True))
    edge_weight = _select_edge_weight(graph, None)
    norm = get_norm(adjacency, graph, edge_weight, get_norm_options(x, graph, edge_weight))
    return convolve(adjacency, norm, x, hops=hops)


class GCNConv(FusedConv, pyg.GCNConv):
    """PyG's `GCNConv` on the fused SpMM kernel, with the same arguments and `state_dict`.

    Args:
        in_channels: the size of an input row, or -1 to infer it at the first call.
        out_channels: the size of an output row.
        improved: whether an added self loop has weight 2. As in PyG, it has no effect on an
            `edge_index` without weights.
        cached: whether every call uses the graph of the first call. It is not needed for speed,
            because the normalization is always reused until the graph changes.
        add_self_loops: whether to add self loops. The default is `normalize`.
        normalize: whether to apply the symmetric normalization.
        bias: whether to add a learnable bias.
        hops: the number of propagation steps. More than 1 gives PyG's `SGConv`.
        **kwargs: the arguments of `MessagePassing`, such as `flow` and `aggr`.
    """

    hops = 1
    _cached_norm: CachedNorm | None = None
    _cached_edge_index: tuple[Tensor, Tensor | None] | None
    _cached_adj_t: Any

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
        *,
        hops: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            in_channels=in_channels,
            out_channels=out_channels,
            improved=improved,
            cached=cached,
            add_self_loops=add_self_loops,
            normalize=normalize,
            bias=bias,
            **kwargs,
        )
        self.hops = hops

    def forward(
        self,
        x: Tensor,
        edge_index: Any,
        edge_weight: Tensor | None = None,
        *,
        hops: int | None = None,
    ) -> Tensor:
        """Applies the convolution.

        Args:
            x: [N, in_channels], dense or sparse, or a dense batch [*, N, in_channels].
            edge_index: any graph that `geometric_reweight` accepts.
            edge_weight: [E] or [E, 1], which may require a gradient. It replaces the edge weights
                of a `Graph`. As in PyG, it is ignored for a sparse matrix, which has values.
            hops: overrides `self.hops` for this call.

        Returns:
            [*, N, out_channels].
        """
        if not isinstance(x, Tensor):
            raise InputError(
                f"x is a {type(x).__name__}; pass one tensor [num_nodes, in_channels]. GCNConv is "
                "not bipartite: it does not support bipartite message passing"
            )
        if x.dim() < 2:
            raise InputError(f"x has shape {list(x.shape)}; pass [num_nodes, in_channels]")
        hops = checks.check_int("hops", self.hops if hops is None else hops, checks.MAX_SIZE)
        if edge_weight is not None and edge_weight.shape[1:] == (1,):
            edge_weight = edge_weight.squeeze(1)
        reason = self._get_fallback_reason() or self._get_input_fallback_reason(x, edge_index)
        if reason is not None:
            return self._run_fallback(x, edge_index, edge_weight, hops, reason)

        graph = prepare_graph(edge_index, self.flow)
        edge_weight = _select_edge_weight(graph, edge_weight)
        options = get_norm_options(x, graph, edge_weight, self.improved)
        normalized = self._get_first_graph(x, graph, edge_weight, options)
        if normalized is not None:
            graph = normalized[0]
            edge_weight = _select_edge_weight(graph, normalized[1])
        if normalized is not None or not self.normalize:
            options = NormOptions(options.dtype, normalize=False)
        adjacency = self._read_adjacency(x, graph, edge_weight, options)
        norm = self._get_norm(adjacency, graph, edge_weight, options)

        if x.dim() > 2:  # the batch becomes further channels
            projected = self.lin(x).movedim(-2, 0)
            out = convolve(adjacency, norm, projected.flatten(1), hops=hops)
            out = out.unflatten(1, projected.shape[1:]).movedim(0, -2).contiguous()
            return out if self.bias is None else out + self.bias
        if is_plain_linear(self.lin):
            return convolve(adjacency, norm, x, self.lin.weight, self.bias, hops)
        return convolve(adjacency, norm, self.lin(x), None, self.bias, hops)

    def _get_input_fallback_reason(self, x: Tensor, graph: Any) -> str | None:
        if self.node_dim not in (-2, x.dim() - 2):
            return f"node_dim={self.node_dim}"
        if isinstance(graph, EdgeIndex):
            for size in get_declared_size(graph):
                if size is not None and size != x.shape[-2]:
                    return "an EdgeIndex whose sparse_size differs from the number of rows of x"
        return None

    def _run_fallback(
        self, x: Tensor, graph: Any, edge_weight: Tensor | None, hops: int, reason: str
    ) -> Tensor:
        if hops != 1:
            raise NotImplementedError(f"GCNConv with hops={hops} does not support {reason}")
        if edge_weight is None and isinstance(graph, Graph):
            edge_weight = graph.edge_weight
        if edge_weight is not None and edge_weight.dtype == torch.bool:
            graph, edge_weight = convert_for_pyg(graph, None, edge_mask=edge_weight)
        else:
            graph, edge_weight = convert_for_pyg(graph, edge_weight, edge_mask=None)
        self._prepare_fallback()
        # PyG caches source code by class name, so it reads this annotation instead of its own.
        # propagate_type: (x: Tensor, edge_weight: OptTensor)
        return super().forward(x, graph, edge_weight)

    def _read_adjacency(
        self, x: Tensor, graph: Any, edge_weight: Tensor | None, options: NormOptions
    ) -> Adjacency:
        """Returns the edges in the direction of the messages."""
        num_src_nodes = x.shape[-2]
        num_dst_nodes = None if options.normalize else get_declared_size(graph)[1]
        spec = AdjacencySpec(
            num_src_nodes=num_src_nodes,
            num_dst_nodes=num_src_nodes if num_dst_nodes is None else num_dst_nodes,
            add_self_loops=options.normalize and bool(self.add_self_loops),
        )
        adjacency = read_adjacency(graph, x, spec)
        if edge_weight is not None:
            checks.check_edge_weight_shape(edge_weight, adjacency.edge_index)
        return adjacency.transpose() if self.flow == "target_to_source" else adjacency

    def _get_first_graph(
        self, x: Tensor, graph: Any, edge_weight: Tensor | None, options: NormOptions
    ) -> tuple[Any, Tensor | None] | None:
        """Returns the normalized graph and weights that `cached` stores in PyG's attributes."""
        if not self.normalize:
            return None
        if is_sparse_tensor(graph):
            if self.cached and self._cached_adj_t is None:
                self._cached_adj_t = gcn_norm(
                    graph, improved=self.improved, add_self_loops=self.add_self_loops, dtype=x.dtype
                )
            return None if self._cached_adj_t is None else (self._cached_adj_t, None)
        if self.cached and self._cached_edge_index is None:
            adjacency = self._read_adjacency(x, graph, edge_weight, options)
            edge_index, edge_id = get_message_edges(adjacency.edge_index, adjacency.spec)
            if self.flow == "target_to_source":
                edge_index = edge_index.flip(0)
            norm = compute_norm(adjacency, edge_weight, options)
            self._cached_edge_index = (edge_index.long(), norm[edge_id].to(x.dtype))
        return self._cached_edge_index

    def _get_norm(
        self, adjacency: Adjacency, graph: Any, edge_weight: Tensor | None, options: NormOptions
    ) -> PackedWeight:
        """Returns `get_norm`, reusing the last result if `edge_weight` has the same values."""
        mask = self._get_explainer_mask(adjacency)
        if mask is not None:
            return pack_edge_weight(adjacency, compute_norm(adjacency, edge_weight, options) * mask)
        if (
            edge_weight is None
            or adjacency.topology is None
            or is_constant_graph_weight(graph, edge_weight)
            or edge_weight.requires_grad
            or not edge_weight.is_cpu  # the comparison would synchronize the device
            or torch.is_inference_mode_enabled()
        ):
            return get_norm(adjacency, graph, edge_weight, options)
        cached = self._cached_norm  # read once, because another thread may replace it
        if cached is None or not cached.matches(adjacency, edge_weight, options):
            edge_weight = edge_weight.clone()
            norm = get_norm(adjacency, graph, edge_weight, options)
            topology = weakref.ref(adjacency.topology)
            cached = CachedNorm(topology, adjacency.spec, options, edge_weight, norm)
            self._cached_norm = cached
        return cached.norm

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_cached_norm", None)
        return state


def _select_edge_weight(graph: Any, edge_weight: Tensor | None) -> Tensor | None:
    if is_sparse_matrix(graph):
        return get_sparse_values(graph)
    return graph.edge_weight if edge_weight is None and isinstance(graph, Graph) else edge_weight
