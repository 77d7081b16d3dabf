"""Maps tensors to their `Topology`, so that a training loop validates and sorts its edges once.

This is the only cache that is keyed by object identity. It never holds edge weights. An entry is
removed when its key is garbage-collected, so no value may hold a reference to its own key.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tar_ext import native
from tar_ext.graph.inputs import is_sparse_matrix
from tar_ext.graph.topology import Topology

_TOPOLOGIES = WeakIdKeyDictionary()


def get_topology(edge_index: Tensor, num_nodes: int, source: Any = None) -> Topology:
    """Returns the cached topology of `edge_index`, or creates it.

    The values are compared with the cached copy on every call, because a tensor's version counter
    misses writes through NumPy and does not exist in inference mode. Only `Graph.edge_index`,
    which is read-only, is exempt.

    Args:
        edge_index: [2, E] int32 or int64.
        num_nodes: the number of nodes.
        source: the object that `edge_index` was read from. If it is a sparse matrix, then
            `edge_index` is a temporary, and the matrix is the cache key.
    """
    key = source if is_sparse_matrix(source) else edge_index
    topology: Topology | None = _TOPOLOGIES.get(key)
    if topology is not None:
        if topology.is_aliased_by(edge_index):
            if topology.num_nodes == num_nodes:
                return topology
            # Use another key, so that the Graph's entry is not replaced.
            return get_topology(topology.edge_index, num_nodes)
        if topology.num_nodes == num_nodes and _has_equal_edges(topology, edge_index):
            return topology
    topology = Topology(edge_index, num_nodes)
    _TOPOLOGIES[key] = topology
    return topology


def create_edge_index_alias(topology: Topology) -> Tensor:
    """Returns a new view of `topology.edge_index` that `get_topology` maps back to `topology`.

    Under `torch.compile` an operator receives only this tensor, and finds its layouts through it.
    """
    alias = topology.edge_index.detach()
    _TOPOLOGIES[alias] = topology
    return alias


def _has_equal_edges(topology: Topology, edge_index: Tensor) -> bool:
    if edge_index.is_cpu and native.use_kernels(topology.device):
        return torch.ops.tar_ext.equal_edge_index.default(
            edge_index.contiguous(), topology.edge_index
        )
    return torch.equal(edge_index, topology.edge_index)
