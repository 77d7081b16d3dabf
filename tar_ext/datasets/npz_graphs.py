"""Readers for graphs that are published as one .npz file, in PyG's directory layout.

They return the tensors of PyG's data sets, which would write to the data directory and pass
unchecked indices to SciPy.
"""

from pathlib import Path

import numpy as np
import torch
from scipy import sparse
from torch_geometric.data import Data
from torch_geometric.datasets import Amazon, CitationFull, HeterophilousGraphDataset

from tar_ext.datasets.edges import check_edge_indices, symmetrize_edges
from tar_ext.io.download import RawFile, require_files
from tar_ext.io.parsing import wrap_parse_errors

CORA_FILE = RawFile(
    "CitationFull/cora/raw/cora.npz",
    CitationFull.url.format("cora"),
    url_sha256="62e054f93be00a3dedb15b7ac15a2a07168ceab68b40bf95f54d2289d024c6bc",
)
PUBMED_FILE = RawFile(
    "CitationFull/pubmed/raw/pubmed.npz",
    CitationFull.url.format("pubmed"),
    url_sha256="7e671409fd689d45ef0715b75be43cacbf416e14d4d84beadb5965ef2e5d028f",
)
PHOTO_FILE = RawFile(
    "Amazon/Photo/raw/amazon_electronics_photo.npz",
    f"{Amazon.url}amazon_electronics_photo.npz",
    url_sha256="bdb1feb8e6ff42ee44024b04479145029c563fd42fc31bff80af20887ba0439a",
)
ROMAN_EMPIRE_FILE = RawFile(
    "roman_empire/raw/roman_empire.npz",
    f"{HeterophilousGraphDataset.url}/roman_empire.npz",
    url_sha256="a58ba741d123bf892fe5c872138d07463d75a2e9012360b8dd78ac2d4766d428",
)
MINESWEEPER_FILE = RawFile(
    "minesweeper/raw/minesweeper.npz",
    f"{HeterophilousGraphDataset.url}/minesweeper.npz",
    url_sha256="e664c8dacf1e8ac466c2c09ed4b237bd2c5541f47a6eae9c6092cb87f16412b3",
)


def read_heterophilous_graph(raw_file: RawFile, root: Path, download: bool) -> Data:
    """Returns a graph of Platonov et al. 2023, symmetrized and without its published splits."""
    require_files(root, [raw_file], download)
    path = root / raw_file.path
    with wrap_parse_errors(path), path.open("rb") as file:
        arrays = np.load(file)
        x = torch.from_numpy(arrays["node_features"]).float()
        y = torch.from_numpy(arrays["node_labels"]).long()
        edges = arrays["edges"]
        if len(x) != len(y):
            raise ValueError(f"it has {len(y)} labels, but {len(x)} rows of node_features")
        check_edge_indices(edges, len(y))
    return Data(x=x, edge_index=symmetrize_edges(torch.from_numpy(edges.T), len(y)), y=y)


def read_bag_of_words_graph(raw_file: RawFile, root: Path, download: bool) -> Data:
    """Returns a graph of `CitationFull` or `Amazon`, symmetrized and with binary features."""
    require_files(root, [raw_file], download)
    path = root / raw_file.path
    with wrap_parse_errors(path), path.open("rb") as file:
        arrays = np.load(file)
        features = _read_csr_matrix(arrays, "attr")
        adjacency = _read_csr_matrix(arrays, "adj")
        y = torch.from_numpy(arrays["labels"]).long()
        num_nodes = len(y)
        if features.shape[0] != num_nodes or adjacency.shape != (num_nodes, num_nodes):
            raise ValueError(
                f"it has {num_nodes} labels, but attr_shape is {features.shape} and adj_shape is "
                f"{adjacency.shape}"
            )
    edge_index = torch.from_numpy(np.stack(adjacency.tocoo().coords))
    return Data(
        x=torch.from_numpy((features > 0).astype(np.float32).toarray()),
        edge_index=symmetrize_edges(edge_index, num_nodes),
        y=y,
    )


def _read_csr_matrix(arrays: np.lib.npyio.NpzFile, prefix: str) -> sparse.csr_array:
    matrix = sparse.csr_array(
        (arrays[f"{prefix}_data"], arrays[f"{prefix}_indices"], arrays[f"{prefix}_indptr"]),
        shape=tuple(arrays[f"{prefix}_shape"]),
    )
    matrix.check_format()  # the constructor does not check indices, and invalid ones crash SciPy
    return matrix
