"""ACMv9, Citationv1 and DBLPv7 as one graph. The domain is the bibliographic database."""

from pathlib import Path
from random import Random

import numpy as np
import torch
from scipy import sparse
from scipy.io import loadmat
from scipy.io.matlab import MatReadError
from torch_geometric.data import Data

from tar_ext.datasets.edges import symmetrize_edges
from tar_ext.datasets.features import compute_svd_embedding
from tar_ext.datasets.partition import Partition, make_holdout_partition, sample_permutation
from tar_ext.datasets.splits import apply_partition, split_graph
from tar_ext.datasets.storage import load_cached_array
from tar_ext.datasets.task import NodeTask
from tar_ext.io.download import RawFile, require_files
from tar_ext.io.parsing import wrap_parse_errors

BASE_URL = "https://github.com/yuntaodu/ASN/raw/5659a0f9d5/data"
SHA256_BY_NETWORK = {
    "ACMv9": "ee072387b0ea6599d9e9b4e60957b7b690aae4eb30adb3b9968a1e2c4e36cd74",
    "Citationv1": "98f8f96b4d6141ad6d413bbc43116da54462e10a6b5e10d1b056202f82520c25",
    "DBLPv7": "986b5505025a188a2526be37225408bbb1eef2da8b643775ad3f7e1c12768932",
}
TRAIN_RATES = (0.5, 0.02, 0.02)  # the fraction of each network's labeled nodes in train_mask
HOLDOUT_RATIO = 0.2  # the size of id_val, and of id_test, relative to the training set
VAL_FRACTION = 0.2  # of the remaining nodes of Citationv1 and DBLPv7
NUM_CLASSES = 5


def load_citation_networks(shift: str, seed: int, root: Path, download: bool) -> NodeTask:
    """Loads the disjoint union of the networks. A paper with several classes is unlabeled."""
    files = [
        RawFile(
            path=f"CitationNetworks/{name.lower()}.mat",
            url=f"{BASE_URL}/{name.lower()}.mat",
            url_sha256=sha256,
        )
        for name, sha256 in SHA256_BY_NETWORK.items()
    ]
    require_files(root, files, download)
    paths = [root / file.path for file in files]
    networks = [_read_variables(path, ["network", "group"]) for path in paths]
    adjacency = sparse.block_diag([network["network"] for network in networks], format="coo")
    class_indicators = np.concatenate([network["group"] for network in networks])
    y = np.where(class_indicators.sum(axis=1) == 1, class_indicators.argmax(axis=1), -1)
    domain_id = np.repeat(np.arange(len(networks)), [len(network["group"]) for network in networks])

    def compute_features() -> np.ndarray:
        blocks = [sparse.csr_array(_read_variables(path, ["attrb"])["attrb"]) for path in paths]
        return compute_svd_embedding(sparse.vstack(blocks, dtype=np.float64))

    data = Data(
        x=torch.from_numpy(load_cached_array("citation-networks-svd", paths, compute_features)),
        edge_index=symmetrize_edges(torch.from_numpy(np.stack(adjacency.coords)), len(y)),
        y=torch.from_numpy(y),
    )
    if shift == "covariate":
        labeled_index = np.flatnonzero(y >= 0)
        partition = _make_partition(domain_id[labeled_index], Random(seed))
        data = apply_partition(data, partition, domain_id, labeled_index)
    else:
        data = split_graph(data, domain_id, shift, seed=seed)
    return NodeTask(
        name="citation-networks",
        shift=shift,
        data=data,
        num_classes=NUM_CLASSES,
        domain_names=list(SHA256_BY_NETWORK),
    )


def _read_variables(path: Path, names: list[str]) -> dict[str, np.ndarray | sparse.csc_array]:
    with wrap_parse_errors(path), path.open("rb") as file:
        try:
            variables = loadmat(file, variable_names=names, spmatrix=False)
        except (MatReadError, OSError, TypeError) as error:  # OSError for a truncated file
            raise ValueError(error) from error
        return {name: variables[name] for name in names}


def _make_partition(domain_id: np.ndarray, rng: Random) -> Partition:
    """Trains at `TRAIN_RATES`, and validates and tests on the rest of Citationv1 and DBLPv7."""
    order = sample_permutation(len(domain_id), rng)
    environments = []
    for index, rate in enumerate(TRAIN_RATES):
        nodes = order[domain_id[order] == index]
        environments.append(nodes[: round(len(nodes) * rate * (1 + 2 * HOLDOUT_RATIO))])
    pool = np.concatenate(environments)
    target_nodes = order[(domain_id[order] > 0) & ~np.isin(order, pool)]
    val, test = np.split(target_nodes, [round(len(target_nodes) * VAL_FRACTION)])
    holdout_size = round(len(pool) * HOLDOUT_RATIO / (1 + 2 * HOLDOUT_RATIO))
    return make_holdout_partition(environments, val, test, holdout_size, rng)
