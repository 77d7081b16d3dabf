"""GOOD-Twitch: predicts whether a streamer uses explicit language. The domain is the language."""

from pathlib import Path

import numpy as np
import torch
from scipy import sparse
from torch_geometric.data import Data

from tar_ext.datasets.edges import (
    TWITCH_LANGUAGES,
    get_twitch_path,
    read_twitch_labels,
    twitch_edges,
)
from tar_ext.datasets.features import compute_svd_embedding, parse_feature_lists
from tar_ext.datasets.splits import split_graph
from tar_ext.datasets.storage import load_cached_array
from tar_ext.datasets.task import NodeTask
from tar_ext.io.download import RawFile, require_files
from tar_ext.io.parsing import wrap_parse_errors

ARCHIVE_URL = "https://snap.stanford.edu/data/twitch.zip"
NUM_RAW_FEATURES = 3170
CONCEPT_BIAS = (0.8, 0.7, 0.8, 0.7)


def load_twitch(shift: str, seed: int, root: Path, download: bool) -> NodeTask:
    """Loads the disjoint union of the six language graphs, with SVD features."""
    require_files(root, _list_raw_files(), download)
    labels = [read_twitch_labels(root, language) for language in TWITCH_LANGUAGES]
    node_counts = [len(language_labels) for language_labels in labels]
    edge_index, _ = twitch_edges(root)
    data = Data(
        x=torch.from_numpy(_load_features(root, node_counts)),
        edge_index=edge_index,
        y=torch.from_numpy(np.concatenate(labels)),
    )
    domain_id = np.repeat(np.arange(len(node_counts)), node_counts)
    return NodeTask(
        name="twitch",
        shift=shift,
        data=split_graph(data, domain_id, shift, bias=CONCEPT_BIAS, seed=seed),
        num_classes=2,
        metric="roc_auc",
        class_names=["not mature", "mature"],
        domain_names=[language[:2] for language in TWITCH_LANGUAGES],
    )


def _list_raw_files() -> list[RawFile]:
    files = []
    for language in TWITCH_LANGUAGES:
        for suffix in ("edges.csv", "features.json", "target.csv"):
            path = get_twitch_path(language, suffix)
            # The archive's directory is lower case, and its DE feature file is musae_DE.json.
            member = path.replace("Twitch", "twitch").replace("DE_features", "DE")
            files.append(RawFile(path, ARCHIVE_URL, member))
    return files


def _load_features(root: Path, node_counts: list[int]) -> np.ndarray:
    """Returns float32 [num_nodes, NUM_SVD_FEATURES], given the number of nodes of each language."""
    feature_paths = [root / get_twitch_path(name, "features.json") for name in TWITCH_LANGUAGES]
    label_paths = [root / get_twitch_path(name, "target.csv") for name in TWITCH_LANGUAGES]

    def compute_features() -> np.ndarray:
        blocks = []
        for path, num_nodes in zip(feature_paths, node_counts, strict=True):
            with wrap_parse_errors(path):
                blocks.append(parse_feature_lists(path.read_bytes(), num_nodes, NUM_RAW_FEATURES))
        return compute_svd_embedding(sparse.vstack(blocks))

    return load_cached_array("twitch-svd", feature_paths + label_paths, compute_features)
