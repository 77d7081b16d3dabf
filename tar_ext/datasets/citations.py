"""GOOD's benchmarks on citation graphs: the full Cora and ogbn-arxiv."""

from pathlib import Path

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import degree

from tar_ext.datasets.arxiv import read_arxiv
from tar_ext.datasets.npz_graphs import CORA_FILE, read_bag_of_words_graph
from tar_ext.datasets.splits import split_graph
from tar_ext.datasets.task import NodeTask


def load_cora(shift: str, seed: int, root: Path, download: bool, domain: str) -> NodeTask:
    """Loads GOOD-Cora. `domain` is "word" (the number of distinct words) or "degree"."""
    data = read_bag_of_words_graph(CORA_FILE, root, download)
    domain_values = data.x.sum(dim=1).long() if domain == "word" else _compute_degree(data)
    return _make_task(f"cora-{domain}", shift, seed, data, domain_values)


def load_arxiv(shift: str, seed: int, root: Path, download: bool, domain: str) -> NodeTask:
    """Loads GOOD-Arxiv. `domain` is "time" (the publication year) or "degree"."""
    data, years = read_arxiv(root, download)
    if domain == "degree":
        return _make_task("arxiv-degree", shift, seed, data, _compute_degree(data))
    return _make_task("arxiv-time", shift, seed, data, years, descending=False, train_fraction=0.5)


def _compute_degree(data: Data) -> Tensor:
    """Equals `count_neighbors` on a symmetrized graph, without sorting the edges again."""
    return degree(data.edge_index[0], data.num_nodes, dtype=torch.int64)


def _make_task(
    name: str,
    shift: str,
    seed: int,
    data: Data,
    domain_values: Tensor,
    *,
    descending: bool = True,
    train_fraction: float = 0.6,
) -> NodeTask:
    data = split_graph(
        data, domain_values, shift, descending=descending, train_share=train_fraction, seed=seed
    )
    return NodeTask(
        name=name,
        shift=shift,
        data=data,
        num_classes=int(data.y.max()) + 1,
        domain_names=[str(value) for value in domain_values.unique().tolist()],
        comparable=True,
    )
