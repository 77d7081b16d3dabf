"""Per-node quantities and names that the reports have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.data import Data

from tar_ext.datasets import NodeTask, convert_data
from tar_ext.errors import InputError
from tar_ext.graph import Graph

SPLIT_LABELS = {
    "train": "training",
    "id_val": "in-distribution validation",
    "id_test": "in-distribution test",
    "val": "validation",
    "test": "test",
}
# Label coverage is the probability that a random walk of this length ends at a training node.
COVERAGE_HOPS = 4


def convert_to_node_task(task: NodeTask | Data) -> NodeTask:
    return task if isinstance(task, NodeTask) else convert_data(task)


def get_split_mask(task: NodeTask, split: str) -> Tensor:
    """Returns the [N] booleans of one of `SPLIT_LABELS`, and raises if they select no node."""
    if split not in SPLIT_LABELS:
        raise InputError(f"unknown split {split!r}; choose from {', '.join(SPLIT_LABELS)}")
    mask = task.data[f"{split}_mask"]
    if not mask.any():
        raise InputError(f"split {split!r} has no nodes")
    return mask


def get_class_names(task: NodeTask) -> list[str]:
    return task.class_names or [str(label) for label in range(task.num_classes)]


def build_graph(data: Data) -> Graph:
    return Graph(data.edge_index, data.num_nodes, data.get("edge_weight"))


def compute_degree(graph: Graph) -> Tensor:
    """Returns [N] counts of distinct neighbors, from the layout that diffusion also uses."""
    return graph.undirected_edges.edge_index.flatten().bincount(minlength=graph.num_nodes)


def group_nodes(group_id: Tensor, mask: Tensor, names: Sequence[str] | None) -> dict[str, Tensor]:
    """Returns the indices of the nodes in `mask` [N] for each value of `group_id` [N], by name."""
    node_indices = mask.nonzero().squeeze(1)
    sorted_ids, order = group_id[node_indices].sort(stable=True)
    unique_ids, counts = torch.unique_consecutive(sorted_ids, return_counts=True)
    group_names = [names[index] if names else str(index) for index in unique_ids.tolist()]
    return dict(zip(group_names, node_indices[order].split(counts.tolist()), strict=True))
