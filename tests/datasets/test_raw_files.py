"""The benchmark loaders on small files of the real formats, and their downloads."""

import gzip
import hashlib
import json
import pickle

import numpy as np
import pytest
import torch
from scipy import sparse

from download_fixtures import list_files, make_zip
from tar_ext.datasets import (
    arxiv,
    edges,
    load_benchmark,
    load_biased,
    npz_graphs,
    planetoid,
    twitch,
    webkb,
)
from tar_ext.errors import InputError

NUM_NODES = 60
pytestmark = pytest.mark.filterwarnings("ignore:The files of")


def encode_rows(rows, separator=","):
    return "".join(separator.join(map(str, np.atleast_1d(row))) + "\n" for row in rows).encode()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def arxiv_tables(server, monkeypatch, rng):
    tables = {
        "edge": rng.integers(NUM_NODES, size=(150, 2)),
        "node-feat": rng.normal(size=(NUM_NODES, 4)).round(6),
        "node-label": rng.integers(3, size=NUM_NODES),
        "node_year": 2011 + np.arange(NUM_NODES) % 10,
        "num-node-list": [NUM_NODES],
    }
    members = {
        f"arxiv/raw/{name}.csv.gz": gzip.compress(encode_rows(rows))
        for name, rows in tables.items()
    }
    server.files["/arxiv.zip"] = make_zip(members)
    sha256 = hashlib.sha256(server.files["/arxiv.zip"]).hexdigest()
    monkeypatch.setattr(arxiv, "ARCHIVE_URL", f"{server.url}/arxiv.zip")
    monkeypatch.setattr(arxiv, "ARCHIVE_SHA256", sha256)
    return tables


def test_arxiv_downloads_once_and_splits_by_year(arxiv_tables, server, tmp_path):
    with pytest.warns(UserWarning, match="60 nodes .* the published graph has 169,343"):
        task = load_benchmark("arxiv-time", root=tmp_path)
    assert not task.comparable
    assert np.allclose(task.data.x, arxiv_tables["node-feat"])
    assert np.array_equal(task.data.y, arxiv_tables["node-label"])
    assert np.array_equal(task.data.val_mask, np.isin(arxiv_tables["node_year"], (2016, 2017)))
    expected_edges = set()
    for source, target in arxiv_tables["edge"].tolist():
        if source != target:
            expected_edges |= {(source, target), (target, source)}
    assert list(map(tuple, task.data.edge_index.T.tolist())) == sorted(expected_edges)
    assert np.array_equal(edges.arxiv_edges(tmp_path)[0].T, arxiv_tables["edge"])

    data = load_benchmark("arxiv-degree", root=tmp_path).data
    degree = data.edge_index[0].bincount(minlength=NUM_NODES)
    assert degree[data.train_mask].min() > degree[data.test_mask].max()
    assert server.requested_paths == ["/arxiv.zip"]


def test_arxiv_archive_checksum_mismatch_raises(arxiv_tables, server, tmp_path):
    server.files["/arxiv.zip"] += b"x"  # still a valid archive
    with pytest.raises(FileNotFoundError, match=f"to have sha256 {arxiv.ARCHIVE_SHA256}"):
        load_benchmark("arxiv-time", root=tmp_path)
    assert list_files(tmp_path) == []


@pytest.mark.parametrize(
    ("table", "corrupt"),
    [
        ("node-feat", lambda content: content[:-20]),
        ("node-label", lambda content: gzip.compress(b"1\n2\n")),
        ("edge", lambda content: gzip.compress(b"0,60\n")),
    ],
)
def test_arxiv_corrupt_file_raises_after_caching(arxiv_tables, tmp_path, table, corrupt):
    load_benchmark("arxiv-time", root=tmp_path)
    path = tmp_path / f"ogbn_arxiv/raw/{table}.csv.gz"
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=f"{table}.csv.gz is corrupt"):
        load_benchmark("arxiv-time", root=tmp_path)


def test_arxiv_label_halves_ogb_training_nodes(arxiv_tables, tmp_path):
    data = load_biased("arxiv-label", 0.0, root=tmp_path).data  # all classes are below 24
    ogb_train_index = np.flatnonzero(arxiv_tables["node_year"] <= 2017)
    assert np.array_equal(
        np.flatnonzero(data.train_mask), ogb_train_index[: len(ogb_train_index) // 2]
    )
    assert np.array_equal(
        np.flatnonzero(data.test_mask), ogb_train_index[len(ogb_train_index) // 2 :]
    )
    assert np.array_equal(data.val_mask, arxiv_tables["node_year"] == 2018)


def test_cora_matches_pyg_reader(tmp_path, rng):
    from torch_geometric.io import read_npz

    arrays = {"labels": rng.integers(4, size=NUM_NODES), "idx_to_node": np.array({0: "paper"})}
    for name, num_columns, density in (("attr", 40, 0.3), ("adj", NUM_NODES, 0.04)):
        matrix = sparse.csr_array(rng.random((NUM_NODES, num_columns)) < density) * 2.5
        arrays |= {
            f"{name}_{key}": getattr(matrix, key) for key in ("data", "indices", "indptr", "shape")
        }
    path = tmp_path / npz_graphs.CORA_FILE.path
    path.parent.mkdir(parents=True)
    np.savez(path, **arrays)
    data = load_benchmark("cora-word", root=tmp_path).data
    assert all(torch.equal(data[key], value) for key, value in read_npz(str(path)))
    assert data.x[data.train_mask].sum(1).min() > data.x[data.test_mask].sum(1).max()

    arrays["attr_indices"][0] = 10**6
    np.savez(path, **arrays)
    with pytest.raises(InputError, match=r"cora\.npz is corrupt"):
        load_benchmark("cora-degree", root=tmp_path)


def test_twitch_loads_from_snap_archive(server, monkeypatch, tmp_path, rng):
    members = {}
    features = rng.random((6, 10, 30)) < 0.3
    for language, language_features in zip(edges.TWITCH_LANGUAGES, features, strict=True):
        stem = f"twitch/{language}/musae_{language}"
        feature_ids = {
            node: np.flatnonzero(language_features[node]).tolist() * 2
            for node in reversed(range(10))
        }
        feature_file = f"{stem}.json" if language == "DE" else f"{stem}_features.json"
        members[feature_file] = json.dumps(feature_ids)
        members[f"{stem}_edges.csv"] = "from,to\n0,9\n"
        rows = [f"77,{node < 3},{node}\n" for node in (4, *reversed(range(10)))]
        members[f"{stem}_target.csv"] = "id,mature,new_id\n" + "".join(rows)
    server.files["/twitch.zip"] = make_zip(members)
    monkeypatch.setattr(twitch, "ARCHIVE_URL", f"{server.url}/twitch.zip")
    monkeypatch.setattr("tar_ext.datasets.features.NUM_SVD_FEATURES", 5)
    data = load_benchmark("twitch", root=tmp_path).data
    assert data.y.tolist() == ([1] * 3 + [0] * 7) * 6
    assert data.edge_index[:, -1].tolist() == [59, 50]
    left_vectors, singular_values, _ = np.linalg.svd(features.reshape(60, 30).astype(float))
    assert np.allclose(data.x.abs(), np.abs(left_vectors[:, :5] * singular_values[:5]), atol=1e-5)


def test_webkb_cornell_copied_from_texas_raises(server, monkeypatch, tmp_path, rng):
    for university in ("cornell", "texas", "wisconsin"):
        rows = [(node, ",".join(rng.choice(["0", "1"], 8)), node % 5) for node in range(20)]
        server.files[f"/{university}/{webkb.NODE_FILE}"] = b"header\n" + encode_rows(rows, "\t")
        server.files[f"/{university}/{webkb.EDGE_FILE}"] = b"node_id\tnode_id\n1\t0\n1\t0\n"
    monkeypatch.setattr(webkb, "BASE_URL", server.url)
    data = load_benchmark("webkb", root=tmp_path).data
    assert data.edge_index.tolist() == [[1, 21, 41], [0, 20, 40]]
    texas_content = server.files[f"/texas/{webkb.NODE_FILE}"].replace(b"\n", b"\r\n")
    (tmp_path / "WebKB/cornell/raw" / webkb.NODE_FILE).write_bytes(texas_content)
    with pytest.raises(InputError, match="copy of Texas"):
        load_benchmark("webkb", root=tmp_path)


def test_planetoid_checksum_mismatch_raises(tmp_path):
    directory = tmp_path / "Planetoid/Cora/raw"
    directory.mkdir(parents=True)
    for suffix in planetoid.SHA256_BY_SUFFIX["Cora"]:
        (directory / f"ind.cora.{suffix}").write_bytes(pickle.dumps(np.ones((2, 2))))
    with pytest.raises(InputError, match="expected sha256"):
        load_benchmark("planetoid-cora-degree", root=tmp_path)


def test_load_benchmark_invalid_argument_raises():
    with pytest.raises(InputError, match="cora-word"):
        load_benchmark("cora")
    with pytest.raises(InputError, match="'covariate' or 'concept'"):
        load_benchmark("cbas", "time")


def test_benchmark_loaders_import_optional_dependencies_lazily(run_python):
    script = (
        "import sys, tar_ext.datasets.edges; assert 'torch_geometric' not in sys.modules;"
        "from tar_ext.datasets import load_benchmark, load_biased, load_good_file;"
        "load_benchmark('cbas'); print(sorted({'polars', 'tenacity'} & set(sys.modules)))"
    )
    assert run_python("-c", script).stdout.strip() == "[]"
