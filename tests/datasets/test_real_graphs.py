"""The benchmarks outside GOOD: on the real files, and on small files of the same formats."""

import gzip
import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.io import savemat
from torch_geometric.datasets import Amazon, CitationFull, HeterophilousGraphDataset

from download_fixtures import make_zip
from tar_ext.datasets import lastfm, load_benchmark, npz_graphs
from tar_ext.errors import InputError
from tar_ext.settings import get_data_directory

pytestmark = pytest.mark.filterwarnings("ignore:The files of")
NUM_NODES = 200
RING_EDGES = np.array([(node, (node + 1) % NUM_NODES) for node in range(NUM_NODES)])
EDGES = np.concatenate([RING_EDGES, [(0, 5), (0, 7)]])


@pytest.fixture(autouse=True)
def _use_small_svd(monkeypatch):
    monkeypatch.setattr("tar_ext.datasets.features.NUM_SVD_FEATURES", 2)


@pytest.mark.filterwarnings("error:The files of")
@pytest.mark.parametrize(
    ("name", "num_classes", "metric"),
    [
        ("planetoid-cora", 7, "accuracy"),
        ("planetoid-citeseer", 6, "accuracy"),
        ("cora-full", 70, "accuracy"),
        ("lastfm", 18, "accuracy"),
        ("minesweeper", 2, "roc_auc"),
    ],
)
def test_real_graph_has_published_size(read_or_skip, name, num_classes, metric):
    task = read_or_skip(load_benchmark, name, download=False)
    assert (task.name, task.shift) == (name, "locality")
    assert (task.num_classes, task.metric) == (num_classes, metric)


@pytest.mark.filterwarnings("error:The files of")
@pytest.mark.parametrize(
    ("name", "raw_file", "dataset_class", "pyg_name"),
    [
        ("photo", npz_graphs.PHOTO_FILE, Amazon, "Photo"),
        ("pubmed", npz_graphs.PUBMED_FILE, CitationFull, "pubmed"),
        ("roman-empire", npz_graphs.ROMAN_EMPIRE_FILE, HeterophilousGraphDataset, "roman_empire"),
    ],
)
def test_real_graph_matches_pyg(read_or_skip, tmp_path, name, raw_file, dataset_class, pyg_name):
    data = read_or_skip(load_benchmark, name, "none", download=False).data
    raw_directory = tmp_path / pyg_name / "raw"
    raw_directory.mkdir(parents=True)
    shutil.copy(get_data_directory() / raw_file.path, raw_directory)
    expected = dataset_class(str(tmp_path), pyg_name)[0]
    assert all(torch.equal(data[key], expected[key]) for key in ("x", "edge_index", "y"))


@pytest.mark.filterwarnings("error:The files of")
def test_citation_networks_trains_mostly_on_acm(load_real_dataset):
    data = load_real_dataset("citation-networks").data
    assert data.domain_id.bincount().tolist() == [9360, 8935, 5484]
    assert (data.y < 0).sum() == 762
    assert torch.equal(*data.domain_id[data.edge_index])
    labeled_count = data.domain_id[data.y >= 0].bincount()
    train_rates = data.domain_id[data.train_mask].bincount() / labeled_count
    assert train_rates.tolist() == pytest.approx([0.5, 0.02, 0.02], rel=0.1)
    pool_mask = data.train_mask | data.id_val_mask | data.id_test_mask
    target_mask = (data.domain_id > 0) & (data.y >= 0) & ~pool_mask
    assert torch.equal(data.val_mask ^ data.test_mask, target_mask)


@pytest.mark.parametrize("num_bytes", [0, 10, 150, 1000])
def test_citation_networks_truncated_file_raises(tmp_path, num_bytes):
    directory = tmp_path / "CitationNetworks"
    directory.mkdir()
    variables = {
        "attrb": np.eye(NUM_NODES, 8, dtype=np.uint8),
        "network": sparse.csc_array(np.eye(NUM_NODES, k=1)),
        "group": np.eye(5, dtype=np.uint8)[np.arange(NUM_NODES) % 5],
    }
    for name in ("acmv9", "citationv1", "dblpv7"):
        savemat(directory / f"{name}.mat", variables)
    task = load_benchmark("citation-networks", "concept", root=tmp_path)
    assert task.data.y.tolist() == [node % 5 for node in range(3 * NUM_NODES)]

    path = directory / "dblpv7.mat"
    path.write_bytes(path.read_bytes()[:num_bytes])
    with pytest.raises(InputError, match=r"dblpv7\.mat is corrupt"):
        load_benchmark("citation-networks", root=tmp_path)


def test_lastfm_loads_from_snap_archive(server, tmp_path, monkeypatch):
    # Nodes alternate between two lists of artists. JSON keys are not in node order.
    features = {str(node): [[3, 3, 7841], [5]][node % 2] for node in reversed(range(NUM_NODES))}
    members = {
        "edges.csv": "node_1,node_2\n" + "".join(f"{src},{dst}\n" for src, dst in EDGES),
        "target.csv": "id,target\n" + "".join(f"{node},{node % 3}\n" for node in range(NUM_NODES)),
        "features.json": json.dumps(features),
    }
    archive = make_zip({f"lasftm_asia/lastfm_asia_{name}": text for name, text in members.items()})
    server.files["/lastfm.zip"] = archive
    monkeypatch.setattr(lastfm, "ARCHIVE_URL", f"{server.url}/lastfm.zip")
    with pytest.raises(FileNotFoundError, match=r"(?s)sha256.*compressed with gzip"):
        load_benchmark("lastfm", root=tmp_path)

    monkeypatch.setattr(lastfm, "ARCHIVE_SHA256", hashlib.sha256(archive).hexdigest())
    data = load_benchmark("lastfm", root=tmp_path).data
    assert data.y.tolist() == [node % 3 for node in range(NUM_NODES)]
    assert data.num_edges == 2 * len(EDGES)
    torch.testing.assert_close(data.x[:2], torch.tensor([[2**0.5, 0], [0, 1]]))

    (tmp_path / lastfm.FEATURE_PATH).write_bytes(gzip.compress(b'{"0": [1]}'))
    with pytest.raises(InputError, match=r"features\.json\.gz is corrupt"):
        load_benchmark("lastfm", root=tmp_path)


@pytest.mark.parametrize(
    "corruption", [{"edges": EDGES + 1}, {"edges": EDGES - 1}, {"node_features": np.ones((3, 2))}]
)
def test_heterophilous_graph_inconsistent_file_raises(tmp_path, corruption):
    path = tmp_path / npz_graphs.MINESWEEPER_FILE.path
    path.parent.mkdir(parents=True)
    arrays = {
        "node_features": np.ones((NUM_NODES, 2)),
        "node_labels": np.arange(NUM_NODES) % 2,
        "edges": EDGES,
    }
    np.savez(path, **arrays | corruption)
    with pytest.raises(InputError, match=r"minesweeper\.npz is corrupt"):
        load_benchmark("minesweeper", root=tmp_path)
