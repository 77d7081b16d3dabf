"""Seeded graph generators and a memory probe, shared by the tests and the benchmarks."""

import itertools
import os
import random
from collections.abc import Callable

import torch
from torch import Tensor

from tar_ext.datasets.edges import symmetrize_edges

# Edges are sampled in chunks of this size, which bounds the temporary memory.
_EDGE_CHUNK_SIZE = 2**22


def measure_peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """Returns the peak bytes that `run()` allocates on `device` through torch's allocator."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Silences the profiler's start and stop logs.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def generate_power_law_graph(num_nodes: int, num_edges: int, exponent: float) -> tuple[Tensor, int]:
    """Generates a directed graph with uniform sources and power-law targets.

    The probability of the target of rank r is proportional to `r ** -exponent`. Ranks are assigned
    to nodes at random. Duplicate edges and self loops are not removed.

    Returns:
        `edge_index` of shape [2, num_edges], and `num_nodes`.
    """
    generator = torch.Generator().manual_seed(0)
    cumulative_weight = (torch.arange(1, num_nodes + 1, dtype=torch.float64) ** -exponent).cumsum(0)
    node_by_rank = torch.randperm(num_nodes, generator=generator)
    edge_index = torch.empty(2, num_edges, dtype=torch.long)
    for chunk in edge_index.split(_EDGE_CHUNK_SIZE, dim=1):
        uniform = torch.rand(chunk.shape[1], generator=generator, dtype=torch.float64)
        target_rank = torch.searchsorted(cumulative_weight, uniform * cumulative_weight[-1])
        chunk[0] = torch.randint(num_nodes, uniform.shape, generator=generator)
        chunk[1] = node_by_rank[target_rank]
    return edge_index, num_nodes


def generate_preferential_attachment_graph(
    num_nodes: int, edges_per_node: int
) -> tuple[Tensor, int]:
    """Generates a graph in which each node links to earlier ones, sampled by their degree.

    Returns:
        `edge_index` of shape [2, E] with both directions of each edge, and `num_nodes`.
    """
    rng = random.Random(0)
    endpoints = [0, 1]
    for node in range(2, num_nodes):
        for neighbor in rng.choices(endpoints, k=edges_per_node):
            endpoints += [node, neighbor]
    return symmetrize_edges(torch.tensor(endpoints).view(-1, 2).t(), num_nodes), num_nodes


def generate_grid_graph(side_length: int) -> tuple[Tensor, int]:
    """Generates a square lattice in which each node has up to four neighbors.

    Returns:
        `edge_index` of shape [2, E] with both directions of each edge, and `num_nodes`.
    """
    num_nodes = side_length**2
    nodes = torch.arange(num_nodes).view(side_length, side_length)
    horizontal = torch.stack([nodes[:, :-1], nodes[:, 1:]]).flatten(1)
    vertical = torch.stack([nodes[:-1], nodes[1:]]).flatten(1)
    return symmetrize_edges(torch.cat([horizontal, vertical], dim=1), num_nodes), num_nodes


def generate_star_graph(num_leaves: int) -> tuple[Tensor, int]:
    """Generates a graph with an edge from node 0 to every other node.

    Returns:
        `edge_index` of shape [2, num_leaves], and `num_nodes`.
    """
    leaves = torch.arange(1, num_leaves + 1)
    return torch.stack([torch.zeros_like(leaves), leaves]), num_leaves + 1


def generate_interactions(num_users: int, num_items: int, num_interactions: int) -> Tensor:
    """Generates distinct user-item pairs, with skewed user activity and item popularity.

    Returns:
        [2, T] user and item indices. T is `num_interactions`, or less if the matrix is so dense
        that over half of the sampled pairs are duplicates.
    """
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(2, 2 * num_interactions, generator=generator)
    user_quantile, item_quantile = uniform ** torch.tensor([[1.5], [2.5]])
    users = (user_quantile * num_users).long()
    items = (item_quantile * num_items).long()
    keys = (users * num_items + items).unique()
    keys = keys[torch.randperm(len(keys), generator=generator)[:num_interactions]]
    item_perm = torch.randperm(num_items, generator=generator)
    return torch.stack([keys // num_items, item_perm[keys % num_items]])
