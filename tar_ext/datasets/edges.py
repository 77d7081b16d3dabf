"""Readers for the edges of real graphs, without features or labels.

This module imports only NumPy and torch, and never downloads.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tar_ext.datasets.storage import resolve_root
from tar_ext.io.files import StrPath
from tar_ext.io.parsing import read_array, wrap_parse_errors

TWITCH_LANGUAGES = ("DE", "ENGB", "ES", "FR", "PTBR", "RU")


def twitch_edges(root: StrPath | None = None) -> tuple[Tensor, int]:
    """Reads the disjoint union of the six Twitch graphs, symmetrized and without self loops.

    Args:
        root: The data directory. Defaults to `TAR_EXT_DATA`.

    Returns:
        An int64 `edge_index` [2, num_edges], and `num_nodes`.

    Raises:
        FileNotFoundError: A raw file is missing.
    """
    root = resolve_root(root)
    edge_indices = []
    num_nodes = 0
    for language in TWITCH_LANGUAGES:
        num_language_nodes = len(read_twitch_labels(root, language))
        path = root / get_twitch_path(language, "edges.csv")
        edge_indices.append(read_edge_list(path, num_language_nodes, skiprows=1) + num_nodes)
        num_nodes += num_language_nodes
    return symmetrize_edges(torch.cat(edge_indices, dim=1), num_nodes), num_nodes


def epinions_edges(root: StrPath | None = None) -> tuple[Tensor, int]:
    """Reads the directed edges of SNAP's signed Epinions network, ignoring their signs.

    The argument, the result and the errors are those of `twitch_edges`.
    """
    path = resolve_root(root) / "Epinions/soc-sign-epinions.txt.gz"
    edge_index = read_edge_list(path, delimiter="\t")
    return edge_index, int(edge_index.max()) + 1


def cora_full_edges(root: StrPath | None = None) -> tuple[Tensor, int]:
    """Reads the full Cora citation graph, symmetrized and without self loops.

    The argument, the result and the errors are those of `twitch_edges`.
    """
    edge_index = read_edge_list(resolve_root(root) / "CoraFull-edges/edges.csv.gz")
    num_nodes = int(edge_index.max()) + 1
    return symmetrize_edges(edge_index, num_nodes), num_nodes


def arxiv_edges(root: StrPath | None = None) -> tuple[Tensor, int]:
    """Reads the directed edges of ogbn-arxiv, from the citing paper to the cited paper.

    The argument, the result and the errors are those of `twitch_edges`.
    """
    root = resolve_root(root)
    num_nodes = read_arxiv_num_nodes(root)
    return read_edge_list(root / get_arxiv_path("edge"), num_nodes), num_nodes


def get_arxiv_path(table: str) -> str:
    """Returns the path of an ogbn-arxiv table in the data directory, in OGB's layout."""
    return f"ogbn_arxiv/raw/{table}.csv.gz"


def read_arxiv_num_nodes(root: Path) -> int:
    """Returns the number of nodes that the ogbn-arxiv files under `root` declare."""
    return int(read_array(root / get_arxiv_path("num-node-list")).sum())


def get_twitch_path(language: str, suffix: str) -> str:
    """Returns the path of a Twitch file in the data directory."""
    return f"Twitch/{language}/musae_{language}_{suffix}"


def read_twitch_labels(root: Path, language: str) -> np.ndarray:
    """Returns the `mature` flag of each node as int64 [num_nodes].

    The file's rows are not in node order, and the FR file lists two nodes twice.
    """
    path = root / get_twitch_path(language, "target.csv")
    rows = read_array(path, object)
    with wrap_parse_errors(path):
        columns = dict(zip(rows[0], rows[1:].T, strict=True))
        nodes, first_index = np.unique(columns["new_id"].astype(np.int64), return_index=True)
        if not np.array_equal(nodes, np.arange(len(nodes))):
            raise ValueError("the values of new_id are not consecutive from 0")
        label_by_text = {"False": 0, "True": 1}
        return np.array([label_by_text[text] for text in columns["mature"][first_index]])


def read_edge_list(path: Path, num_nodes: int | None = None, **options: Any) -> Tensor:
    """Reads the first two columns of a file as an int64 `edge_index` [2, num_edges].

    Indices are checked against `num_nodes`, if given. `options` are passed to `read_array`.
    """
    edges = read_array(path, usecols=(0, 1), **options)
    with wrap_parse_errors(path):
        check_edge_indices(edges, num_nodes)
    return torch.from_numpy(edges.T.copy())


def check_edge_indices(edges: np.ndarray, num_nodes: int | None) -> None:
    """Raises `ValueError` if a file's `edges` are empty or have an index out of range."""
    if edges.size == 0:
        raise ValueError("it has no edges")
    if edges.min() < 0:
        raise ValueError(f"it has the negative node index {edges.min()}")
    if num_nodes is not None and edges.max() >= num_nodes:
        raise ValueError(f"it has node index {edges.max()}, but there are {num_nodes} nodes")


def symmetrize_edges(edge_index: Tensor, num_nodes: int) -> Tensor:
    """Adds the reverse edges, and removes duplicates and self loops.

    Returns:
        An int64 CPU tensor [2, num_edges], sorted by source and then by target.
    """
    source, target = edge_index.cpu().numpy().astype(np.int64, copy=False)
    keys = np.stack([source * num_nodes + target, target * num_nodes + source])
    # Sorting and comparing adjacent keys is much faster than np.unique or torch.unique.
    keys = np.sort(keys[:, source != target], axis=None)
    keys = keys[np.diff(keys, prepend=-1) != 0]
    return torch.from_numpy(np.stack(np.divmod(keys, num_nodes)))
