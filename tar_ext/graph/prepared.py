"""`Graph`: a validated topology with optional edge weights.

Pickles of released versions name this module, so the class must stay in it.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from tar_ext import checks
from tar_ext.errors import InputError
from tar_ext.graph.cache import create_edge_index_alias
from tar_ext.graph.inputs import get_declared_size, read_structure, resolve_num_nodes
from tar_ext.graph.topology import (
    Topology,
    UndirectedEdges,
    disable_inference_mode,
    rank_undirected_edges,
)


class Graph:
    """A graph that is validated once, for repeated calls of the operators and layers.

    The arguments are copied, so later writes to them do not affect the graph. The exception is an
    `edge_weight` that requires a gradient: the graph refers to it, so that it can be trained.

    Args:
        edge_index: [2, E] int32 or int64 in any order, or a `Data`, `EdgeIndex` or sparse matrix.
        num_nodes: the number of nodes. Optional if the first argument declares it.
        edge_weight: [E] non-negative values or booleans.

    Attributes:
        topology: the immutable structure, which holds the cached layouts.
        edge_index: [2, E] int32 in the order of the argument. Read-only.
        num_nodes: the number of nodes.
        edge_weight: [E], or None. Read-only unless `is_learnable`.
        is_learnable: whether `edge_weight` required a gradient, and therefore was not copied.

    Raises:
        IndexError: if `edge_index` has a value outside [0, num_nodes).
    """

    def __init__(
        self, edge_index: Any, num_nodes: int | None = None, edge_weight: Tensor | None = None
    ) -> None:
        num_src_nodes, num_dst_nodes = get_declared_size(edge_index)
        edge_index, declared_num_nodes = read_structure(edge_index)
        num_nodes = resolve_num_nodes(declared_num_nodes, num_nodes)
        if num_nodes is None and num_src_nodes == num_dst_nodes:
            num_nodes = num_src_nodes
        if num_nodes is None:
            raise InputError(
                "num_nodes is missing; pass it, because edge_index does not list isolated nodes"
            )
        topology = Topology(edge_index, num_nodes)
        self._initialize(topology, create_edge_index_alias(topology), edge_weight)

    @classmethod
    def from_topology(cls, topology: Topology, edge_weight: Tensor | None = None) -> "Graph":
        """Creates a graph that shares `topology` and its layouts. `edge_weight` [E] is copied."""
        graph = cls.__new__(cls)
        graph._initialize(topology, create_edge_index_alias(topology), edge_weight)
        return graph

    def _initialize(
        self, topology: Topology, edge_index: Tensor, edge_weight: Tensor | None
    ) -> None:
        self.is_learnable = False
        if edge_weight is not None:
            checks.check_edge_weight_shape(edge_weight, edge_index)
            checks.check_edge_weight_values(edge_weight.detach())
            self.is_learnable = edge_weight.requires_grad
            if not self.is_learnable:
                with disable_inference_mode():
                    edge_weight = edge_weight.clone()
        self.topology = topology
        self.edge_index = edge_index
        self.num_nodes = topology.num_nodes
        self.edge_weight = edge_weight
        self._weighted_layouts: dict[Hashable, Any] = {}
        if edge_weight is not None and not torch.compiler.is_compiling():
            topology.weighted_graphs.add(self)

    @property
    def device(self) -> torch.device:
        return self.edge_index.device

    @property
    def num_edges(self) -> int:
        return self.edge_index.shape[1]

    @property
    def undirected_edges(self) -> UndirectedEdges:
        return self.topology.undirected_edges

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Graph":
        """Returns a copy of this graph on `device`, or the graph itself if it is already there.

        As with `Tensor.to`, a learnable `edge_weight` on another device is copied, and the copy
        does not follow optimizer steps. Move that parameter first, or call this in every step.

        Args:
            device: the target device.
            non_blocking: accepted because `Data.to` and Lightning pass it. It has no effect,
                because validating the copy synchronizes the device.
        """
        edge_index = self.edge_index.to(device)
        if edge_index is self.edge_index:
            return self
        edge_weight = None if self.edge_weight is None else self.edge_weight.to(device)
        return Graph(edge_index, self.num_nodes, edge_weight)

    def with_edge_weight(self, edge_weight: Tensor | None) -> "Graph":
        """Returns a graph with other edge weights that shares this graph's topology and layouts.

        Args:
            edge_weight: [E] non-negative values, an [E] boolean edge mask, or None for no weights.
        """
        graph = Graph.__new__(Graph)
        graph._initialize(self.topology, self.edge_index, edge_weight)
        return graph

    def sample_edge_mask(
        self, drop_rate: float, generator: torch.Generator | None = None
    ) -> Tensor:
        """Samples a mask that drops undirected edges at random.

        Both directions and all duplicates of an edge are dropped together. Self loops are never
        dropped.

        Args:
            drop_rate: the probability that an undirected edge is dropped.
            generator: a generator on the graph's device. By default torch's global one.

        Returns:
            [E] booleans, False for a dropped edge.
        """
        drop_rate = checks.check_float("drop_rate", drop_rate, 1)
        inverse_index, num_undirected = self.topology.get_cached(rank_undirected_edges)
        size = num_undirected + 1  # the last element stands for the self loops
        mask = torch.rand(size, generator=generator, device=self.device) >= drop_rate
        mask[-1:].fill_(True)
        return mask.index_select(0, inverse_index)

    def get_cached_weighted[T](self, build: Callable[..., T], *args: Hashable) -> T:
        """Returns `build(self, *args)`, which is computed at the first call.

        Results that do not depend on `edge_weight` belong in `topology.get_cached`. Learnable
        weights change between calls, so `build` then runs each time, on a detached copy.
        """
        if self.is_learnable and self.edge_weight is not None:
            return build(self.with_edge_weight(self.edge_weight.detach()), *args)
        key = (build, args)
        if key not in self._weighted_layouts:
            with disable_inference_mode():
                self._weighted_layouts[key] = build(self, *args)
        return self._weighted_layouts[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self.edge_index, self.num_nodes, self.edge_weight)

    def __repr__(self) -> str:
        return (
            f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, device='{self.device}')"
        )


# Unpickling only calls the constructor, which validates its arguments, so `weights_only` allows it.
torch.serialization.add_safe_globals([Graph])
