"""Groups the scored nodes by domain, degree, label coverage and community."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tar_ext.datasets import NodeTask, get_communities
from tar_ext.experiments.node_statistics import (
    COVERAGE_HOPS,
    build_graph,
    compute_degree,
    group_nodes,
)
from tar_ext.metrics import MIN_COMMUNITY_SIZE
from tar_ext.ops.diffusion import diffuse

NUM_QUANTILES = 4
POOLED_COMMUNITIES_NAME = "all small communities"


class NodeGroup(NamedTuple):
    name: str
    node_indices: Tensor


def create_groups(task: NodeTask, mask: Tensor, split: str) -> dict[str, list[NodeGroup]]:
    """Returns the non-empty groups of the nodes in `mask` [N], for each attribute."""
    data = task.data
    graph = build_graph(data)
    degree = compute_degree(graph)
    coverage = diffuse(data.train_mask.float(), graph, COVERAGE_HOPS)
    if split == "test" and task.test_environments:
        domains = {
            name: nodes.nonzero().squeeze(1) for name, nodes in task.test_environments.items()
        }
    else:
        domains = group_nodes(data.domain_id, mask, task.domain_names)
    return {
        "domain": [NodeGroup(name, nodes) for name, nodes in domains.items() if len(nodes) > 0],
        "degree": _group_by_quantile(degree, mask, "{:,}".format),
        "coverage": _group_by_quantile(coverage, mask, lambda value: f"{100 * value:.3g} %"),
        "community": _group_by_community(task, mask, degree),
    }


def get_hub_id(task: NodeTask, member_indices: Tensor, degree: Tensor) -> str:
    """Returns the user's id of the member of highest degree, which names a community."""
    hub = int(member_indices[degree[member_indices].argmax()])
    return task.node_ids[hub] if task.node_ids else str(hub)


def _group_by_quantile(
    values: Tensor, mask: Tensor, format_value: Callable[[float], str]
) -> list[NodeGroup]:
    """Equal values stay in one group, so there can be fewer than `NUM_QUANTILES` groups."""
    levels = np.arange(1, NUM_QUANTILES) / NUM_QUANTILES
    boundaries = np.quantile(values[mask].numpy(), levels, method="lower")
    quantile_id = torch.bucketize(values, torch.from_numpy(boundaries))
    groups = []
    for nodes in group_nodes(quantile_id, mask, names=None).values():
        lowest, highest = (format_value(bound.item()) for bound in values[nodes].aminmax())
        groups.append(NodeGroup(lowest if lowest == highest else f"{lowest} to {highest}", nodes))
    return groups


def _group_by_community(task: NodeTask, mask: Tensor, degree: Tensor) -> list[NodeGroup]:
    """Sorts the communities by their number of scored nodes, and pools the small ones."""
    community_id = get_communities(task)
    scored_count = community_id[mask].bincount(minlength=len(community_id))
    is_large = scored_count[community_id] >= MIN_COMMUNITY_SIZE
    groups = [
        NodeGroup(f"around {get_hub_id(task, members, degree)}", members[mask[members]])
        for members in group_nodes(community_id, is_large, names=None).values()
    ]
    groups.sort(key=lambda group: len(group.node_indices), reverse=True)
    pooled_indices = (mask & ~is_large).nonzero().squeeze(1)
    if len(pooled_indices) > 0:
        groups.append(NodeGroup(POOLED_COMMUNITIES_NAME, pooled_indices))
    return groups
