"""Reader for LastFM Asia: predicts a user's country from followers and liked artists."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data

from tar_ext.datasets.edges import read_edge_list, symmetrize_edges
from tar_ext.datasets.features import compute_svd_embedding, parse_feature_lists
from tar_ext.datasets.storage import load_cached_array
from tar_ext.io.download import RawFile, require_files
from tar_ext.io.parsing import read_array, wrap_parse_errors

ARCHIVE_URL = "https://snap.stanford.edu/data/lastfm_asia.zip"
ARCHIVE_SHA256 = "51acb78a923bb223ed6e61be88f91122fb29adca3f07beff7289cafd98601d47"
ARCHIVE_DIRECTORY = "lasftm_asia"  # the archive's own spelling
EDGE_PATH = "LastFMAsia/lastfm_asia_edges.csv"
LABEL_PATH = "LastFMAsia/lastfm_asia_target.csv"
FEATURE_PATH = "LastFMAsia/lastfm_asia_features.json.gz"
NUM_ARTISTS = 7842


def read_lastfm(root: Path, download: bool) -> Data:
    """Returns the symmetrized graph, with SVD features of the liked artists."""
    files = [
        RawFile(
            path=path,
            url=ARCHIVE_URL,
            member=f"{ARCHIVE_DIRECTORY}/{Path(path).name.removesuffix('.gz')}",
            url_sha256=ARCHIVE_SHA256,
            compress=path.endswith(".gz"),
        )
        for path in (EDGE_PATH, LABEL_PATH, FEATURE_PATH)
    ]
    require_files(root, files, download)
    rows = read_array(root / LABEL_PATH, skiprows=1, usecols=(0, 1))
    num_nodes = len(rows)
    with wrap_parse_errors(root / LABEL_PATH):
        if not np.array_equal(rows[:, 0], np.arange(num_nodes)):
            raise ValueError("the values of id are not consecutive from 0")
    edge_index = read_edge_list(root / EDGE_PATH, num_nodes, skiprows=1)

    def compute_features() -> np.ndarray:
        with wrap_parse_errors(root / FEATURE_PATH):
            text = gzip.decompress((root / FEATURE_PATH).read_bytes())
            matrix = parse_feature_lists(text, num_nodes, NUM_ARTISTS)
        return compute_svd_embedding(matrix)

    x = load_cached_array("lastfm-svd", [root / FEATURE_PATH, root / LABEL_PATH], compute_features)
    return Data(
        x=torch.from_numpy(x),
        edge_index=symmetrize_edges(edge_index, num_nodes),
        y=torch.from_numpy(rows[:, 1].copy()),
    )
