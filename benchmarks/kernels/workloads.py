"""The graphs that the suites run on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.utils import to_torch_csr_tensor

from tar_ext.datasets.edges import arxiv_edges, epinions_edges, twitch_edges
from tar_ext.testing import (
    generate_grid_graph,
    generate_power_law_graph,
    generate_preferential_attachment_graph,
)


class Workload(NamedTuple):
    name: str
    edge_index: Tensor
    num_nodes: int


@dataclass(frozen=True)
class WorkloadSpec:
    """Two functions that return `(edge_index, num_nodes)`.

    Attributes:
        generate: generates a seeded graph. With `read`, it is the substitute for missing files.
        read: reads a real graph from `TAR_EXT_DATA`.
    """

    generate: Callable[[], tuple[Tensor, int]]
    read: Callable[[], tuple[Tensor, int]] | None = None


def generate_arxiv_sized_graph(scale: float = 1) -> tuple[Tensor, int]:
    """Generates a power-law graph with `scale` times the nodes and edges of ogbn-arxiv."""
    return generate_power_law_graph(
        num_nodes=round(scale * 169_343), num_edges=round(scale * 1_166_243), exponent=0.735
    )


WORKLOAD_SPECS = {
    "700-nodes": WorkloadSpec(
        partial(generate_preferential_attachment_graph, num_nodes=700, edges_per_node=3)
    ),
    "twitch": WorkloadSpec(
        partial(generate_power_law_graph, num_nodes=34_118, num_edges=429_113, exponent=0.65),
        read=twitch_edges,
    ),
    "epinions": WorkloadSpec(
        partial(generate_power_law_graph, num_nodes=131_828, num_edges=841_372, exponent=0.6),
        read=epinions_edges,
    ),
    "arxiv": WorkloadSpec(generate_arxiv_sized_graph, read=arxiv_edges),
    # The kernels were not tuned on the graphs below.
    "hubs": WorkloadSpec(
        partial(generate_power_law_graph, num_nodes=100_000, num_edges=600_000, exponent=1.3)
    ),
    "dense": WorkloadSpec(
        partial(generate_power_law_graph, num_nodes=2000, num_edges=600_000, exponent=0.0)
    ),
    "grid": WorkloadSpec(partial(generate_grid_graph, side_length=500)),
}


def load_workload(name: str) -> Workload:
    """Loads a graph of `WORKLOAD_SPECS`. The substitute for a real graph is named "NAME-sized"."""
    spec = WORKLOAD_SPECS[name]
    try:
        edge_index, num_nodes = spec.generate() if spec.read is None else spec.read()
    except FileNotFoundError:
        name = f"{name}-sized"
        edge_index, num_nodes = spec.generate()
    return Workload(name, edge_index, num_nodes)


def create_csr_matrix(edge_index: Tensor, edge_weight: Tensor, num_nodes: int) -> Tensor:
    """Returns torch's fastest sparse matrix, with a row per destination node.

    Its indices are int32, which MKL and cuSPARSE read without a conversion.
    """
    matrix = to_torch_csr_tensor(edge_index.flip(0), edge_weight, num_nodes)
    return torch.sparse_csr_tensor(
        matrix.crow_indices().int(),
        matrix.col_indices().int(),
        matrix.values(),
        matrix.shape,
        check_invariants=False,
    )
