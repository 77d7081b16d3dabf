"""Reader for ogbn-arxiv in OGB's raw format."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from tar_ext.datasets.edges import (
    get_arxiv_path,
    read_arxiv_num_nodes,
    read_edge_list,
    symmetrize_edges,
)
from tar_ext.datasets.storage import load_cached_array
from tar_ext.io.download import RawFile, require_files
from tar_ext.io.parsing import read_array, wrap_parse_errors

ARCHIVE_URL = "https://snap.stanford.edu/ogb/data/nodeproppred/arxiv.zip"
ARCHIVE_SHA256 = "49f85c801589ecdcc52cfaca99693aaea7b8af16a9ac3f41dd85a5f3193fe276"
TABLES = ("edge", "node-feat", "node-label", "node_year", "num-node-list")


def read_arxiv(root: Path, download: bool) -> tuple[Data, Tensor]:
    """Returns the symmetrized graph, and the publication year of each node as int64 [num_nodes]."""
    files = [
        RawFile(
            path=get_arxiv_path(table),
            url=ARCHIVE_URL,
            member=f"arxiv/raw/{table}.csv.gz",
            url_sha256=ARCHIVE_SHA256,
        )
        for table in TABLES
    ]
    require_files(root, files, download)
    num_nodes = read_arxiv_num_nodes(root)
    data = Data(
        x=_read_node_table(root, "node-feat", np.float32, num_nodes),
        edge_index=_read_symmetric_edges(root, num_nodes),
        y=_read_node_table(root, "node-label", np.int64, num_nodes).flatten(),
    )
    return data, _read_node_table(root, "node_year", np.int64, num_nodes).flatten()


def _read_symmetric_edges(root: Path, num_nodes: int) -> Tensor:
    path = root / get_arxiv_path("edge")
    edge_index = load_cached_array(
        "arxiv-symmetric-edges",
        [path, root / get_arxiv_path("num-node-list")],
        lambda: symmetrize_edges(read_edge_list(path, num_nodes), num_nodes).numpy(),
    )
    return torch.from_numpy(edge_index)


def _read_node_table(root: Path, table: str, dtype: type, num_nodes: int) -> Tensor:
    path = root / get_arxiv_path(table)
    rows = load_cached_array(f"arxiv-{table}", [path], lambda: read_array(path, dtype))
    with wrap_parse_errors(path):
        if len(rows) != num_nodes:
            raise ValueError(f"it has {len(rows):,} rows for {num_nodes:,} nodes")
    return torch.from_numpy(rows)
