"""The validated, immutable structure of a graph, with the layouts that operators derive from it."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from tar_ext import checks, native


class UndirectedEdges(NamedTuple):
    """The U distinct undirected edges of a graph, without self loops.

    Attributes:
        edge_index: [2, U] int64, sorted, with the lower node index in row 0.
        inverse_index: [E] int64, the undirected edge of each directed edge. U for a self loop.
    """

    edge_index: Tensor
    inverse_index: Tensor

    def reduce_max(self, edge_weight: Tensor) -> Tensor:
        """Reduces non-negative `edge_weight` [E] to the maximum of each undirected edge, [U]."""
        maxima = edge_weight.new_zeros(self.edge_index.shape[1] + 1)
        return maxima.scatter_reduce_(0, self.inverse_index, edge_weight, "amax")[:-1]


class Topology:
    """The nodes and edges of a graph, without edge weights.

    A topology never changes, so anything that is computed from it can be cached on it.

    Args:
        edge_index: [2, E] int32 or int64. It is copied.
        num_nodes: the number of nodes.

    Attributes:
        edge_index: [2, E] int32, contiguous and read-only.
        weighted_graphs: the live `Graph` objects with this topology and edge weights.

    Raises:
        IndexError: if `edge_index` has a value outside [0, num_nodes).
    """

    def __init__(self, edge_index: Tensor, num_nodes: int) -> None:
        checks.check_int("num_nodes", num_nodes, checks.MAX_SIZE)
        checks.check_node_indices("edge_index", edge_index, num_nodes)
        with disable_inference_mode():
            self.edge_index = edge_index.to(
                torch.int32, memory_format=torch.contiguous_format, copy=True
            )
        self.num_nodes = num_nodes
        self.num_edges = edge_index.shape[1]
        self.device = edge_index.device
        self.weighted_graphs: WeakSet[Any] = WeakSet()
        self._layouts: dict[Hashable, Any] = {}

    @property
    def undirected_edges(self) -> UndirectedEdges:
        return self.get_cached(find_undirected_edges)

    def get_cached[T](self, build: Callable[..., T], *args: Hashable) -> T:
        """Returns `build(self, *args)`, which is computed at the first call."""
        key = (build, args)
        if key not in self._layouts:
            with disable_inference_mode():
                self._layouts[key] = build(self, *args)
        return self._layouts[key]

    def is_cached(self, build: Callable[..., Any], *args: Hashable) -> bool:
        return (build, args) in self._layouts

    def is_aliased_by(self, edge_index: Tensor) -> bool:
        """Whether `edge_index` shares this topology's memory, as `Graph.edge_index` does."""
        return edge_index.is_set_to(self.edge_index)

    def __reduce__(self) -> tuple[Any, ...]:
        # Layouts depend on the CPU's vector width, so they are not serialized.
        return Topology, (self.edge_index, self.num_nodes)


def find_undirected_edges(topology: Topology) -> UndirectedEdges:
    """Computes `topology.undirected_edges` without caching it."""
    num_nodes = topology.num_nodes
    low, high = torch.aminmax(topology.edge_index.long(), dim=0)
    self_loop_key = num_nodes**2  # sorts after every other key
    keys = torch.where(low == high, self_loop_key, low * num_nodes + high)
    keys, inverse_index = torch.unique(keys, return_inverse=True)
    keys = keys[keys < self_loop_key]
    return UndirectedEdges(torch.stack([keys // num_nodes, keys % num_nodes]), inverse_index)


def rank_undirected_edges(topology: Topology) -> tuple[Tensor, int]:
    """Returns the `inverse_index` of the undirected edges, as int32 or int64, and their number."""
    if topology.edge_index.is_cpu and native.use_kernels(topology.device):
        return torch.ops.tar_ext.rank_undirected_edges.default(
            topology.edge_index, topology.num_nodes
        )
    edge_index, inverse_index = topology.undirected_edges
    return inverse_index, edge_index.shape[1]


def disable_inference_mode() -> AbstractContextManager[None]:
    """A context for creating cached tensors, which autograd may need to save in a later call."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
