"""The Louvain communities of a graph, cached on disk."""

import hashlib

import torch
from torch import Tensor
from torch_geometric.data import Data

from tar_ext.datasets.louvain import detect_communities
from tar_ext.datasets.node_properties import build_adjacency
from tar_ext.datasets.storage import load_cached_array
from tar_ext.datasets.task import NodeTask


def get_communities(data: Data | NodeTask, seed: int = 0) -> Tensor:
    """Partitions a graph into Louvain communities.

    Edge directions, duplicates and self loops are ignored. The result is cached on disk under a
    checksum of the edges.

    Args:
        data: A graph with `edge_index` and `num_nodes`, or a task.
        seed: The random seed. The global generators are not used.

    Returns:
        int64 [num_nodes] community indices on the CPU, consecutive from 0.
    """
    if isinstance(data, NodeTask):
        data = data.data
    digest = hashlib.sha256(repr((data.num_nodes, seed)).encode())
    digest.update(data.edge_index.long().contiguous().flatten().numpy(force=True).data)
    community_id = load_cached_array(
        f"louvain-{digest.hexdigest()[:32]}",
        source_paths=[],
        compute=lambda: detect_communities(build_adjacency(data), seed),
    )
    return torch.from_numpy(community_id)
