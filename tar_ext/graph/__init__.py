"""Validated graphs, their cached layouts, and conversion from torch's and PyG's types."""

from tar_ext.graph.adjacency import Adjacency
from tar_ext.graph.cache import get_topology
from tar_ext.graph.prepared import Graph
from tar_ext.graph.topology import Topology, UndirectedEdges

__all__ = ["Adjacency", "Graph", "Topology", "UndirectedEdges", "get_topology"]
