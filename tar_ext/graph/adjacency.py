"""The graph argument of the message-passing operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tar_ext import checks
from tar_ext.errors import InputError
from tar_ext.graph.cache import get_topology
from tar_ext.graph.csr import AdjacencySpec
from tar_ext.graph.inputs import get_declared_size, is_sparse_matrix, read_structure
from tar_ext.graph.prepared import Graph
from tar_ext.graph.topology import Topology


class Adjacency(NamedTuple):
    """The sparsity pattern of a [num_dst_nodes, num_src_nodes] matrix.

    Attributes:
        edge_index: [2, E] source and destination nodes.
        spec: the matrix's shape, and whether self loops are added.
        topology: None while `torch.compile` traces. The operator then finds the topology at run
            time, with `get_checked_topology`.
    """

    edge_index: Tensor
    spec: AdjacencySpec
    topology: Topology | None

    @classmethod
    def from_graph(cls, graph: Graph, add_self_loops: bool = False) -> "Adjacency":
        """Returns the square adjacency of `graph`, without its edge weights."""
        spec = AdjacencySpec(graph.num_nodes, graph.num_nodes, add_self_loops)
        topology = None if torch.compiler.is_compiling() else graph.topology
        return cls(graph.edge_index, spec, topology)

    def transpose(self) -> "Adjacency":
        """Returns the adjacency with every edge reversed, in the same edge order."""
        spec = self.spec._replace(
            num_src_nodes=self.spec.num_dst_nodes, num_dst_nodes=self.spec.num_src_nodes
        )
        if self.topology is None:
            return Adjacency(self.edge_index.flip(0), spec, None)
        topology = self.topology.get_cached(_reverse_edges)
        return Adjacency(topology.edge_index, spec, topology)


def read_adjacency(graph: Any, x: Tensor, spec: AdjacencySpec) -> Adjacency:
    """Validates the graph argument of a layer.

    Args:
        graph: an `edge_index`, `EdgeIndex`, `Data`, sparse matrix or `Graph`.
        x: the layer's input, which must be on the graph's device.
        spec: the numbers of nodes that the layer's input has.
    """
    is_bipartite = spec.num_src_nodes != spec.num_dst_nodes
    num_nodes = max(spec.num_src_nodes, spec.num_dst_nodes)
    declared_num_nodes: int | None
    if isinstance(graph, Graph):
        edge_index = graph.edge_index
        declared_num_nodes = graph.num_nodes
    else:
        edge_index, declared_num_nodes = read_structure(graph, is_bipartite)
    checks.check_same_device("x", x, edge_index.device)
    if declared_num_nodes is not None and declared_num_nodes != num_nodes:
        raise InputError(
            f"x has {num_nodes} rows but the graph has {declared_num_nodes} nodes; "
            "pass one row per node"
        )
    if is_bipartite and is_sparse_matrix(graph) and get_declared_size(graph) != spec[:2]:
        raise InputError(
            f"graph is a sparse matrix of shape {list(get_declared_size(graph)[::-1])}; expected "
            f"[{spec.num_dst_nodes}, {spec.num_src_nodes}], with a row per destination node"
        )
    if torch.compiler.is_compiling():
        return Adjacency(edge_index, spec, None)
    if isinstance(graph, Graph):
        topology = graph.topology
    else:
        topology = get_topology(edge_index, num_nodes, graph)
    if is_bipartite:
        topology.get_cached(_check_bipartite_indices, spec)
    return Adjacency(topology.edge_index, spec, topology)


def get_checked_topology(edge_index: Tensor, spec: AdjacencySpec) -> Topology:
    """Returns the topology of an operator's `edge_index`, after checking it against `spec`."""
    topology = get_topology(edge_index, max(spec.num_src_nodes, spec.num_dst_nodes))
    if spec.num_src_nodes != spec.num_dst_nodes:
        topology.get_cached(_check_bipartite_indices, spec)
    return topology


def _reverse_edges(topology: Topology) -> Topology:
    return Topology(topology.edge_index.flip(0), topology.num_nodes)


def _check_bipartite_indices(topology: Topology, spec: AdjacencySpec) -> None:
    checks.check_node_indices("edge_index[0]", topology.edge_index[0], spec.num_src_nodes)
    checks.check_node_indices("edge_index[1]", topology.edge_index[1], spec.num_dst_nodes)
