"""The benchmarks against GOOD's published splits and the data sets' published sizes."""

import csv
import json
import random
import warnings

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, contains_self_loops, is_undirected

from tar_ext.datasets import edges, load_benchmark, split_graph, twitch
from tar_ext.datasets.task import MASKS
from tar_ext.io.parsing import read_array
from tar_ext.settings import get_data_directory

# The sum of the node indices in each mask, and the training nodes of each environment.
FINGERPRINTS = {
    ("cbas", "covariate"): ([147343, 24845, 23659, 25389, 23414], [86, 86, 86, 82, 80]),
    ("cbas", "concept"): ([45068, 53577, 46741, 50461, 48803], [23, 25, 31, 33, 28]),
    ("webkb-as-published", "covariate"): ([105305, 27251, 26105, 7750, 23625], [126, 118]),
    ("webkb-as-published", "concept"): ([86675, 17153, 17674, 36029, 32505], [102, 81, 99]),
}
TWITCH_FINGERPRINTS = {
    "covariate": ([153847217, 36500167, 35890972, 160807397, 195024387], [6472, 4784, 3192]),
    "concept": ([236798407, 51199378, 49785115, 113038408, 131248832], [5229, 3621, 4755]),
}


def compute_fingerprint(data):
    sums = [int(data[mask].nonzero().sum()) for mask in MASKS]
    return sums, data.env_id[data.train_mask].bincount().tolist()


def read_twitch_rows(language):
    with (get_data_directory() / edges.get_twitch_path(language, "target.csv")).open() as file:
        return sorted((int(row["new_id"]), row["mature"] == "True") for row in csv.DictReader(file))


@pytest.mark.parametrize(("name", "shift"), FINGERPRINTS)
def test_load_benchmark_matches_good_fingerprint(load_real_dataset, name, shift):
    task = load_real_dataset(name, shift)
    assert compute_fingerprint(task.data) == FINGERPRINTS[name, shift]
    assert task.comparable
    assert task.data.x.dtype == torch.float32
    assert {task.data[key].dtype for key in ("y", "env_id", "domain_id")} == {torch.int64}


def test_cbas_matches_pyg_without_using_global_rng():
    from torch_geometric.datasets import BAShapes

    def get_rng_states():
        return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()

    initial_states = get_rng_states()
    data = load_benchmark("cbas", "concept").data
    assert get_rng_states() == initial_states
    np.random.seed(123)
    torch.manual_seed(123)
    with warnings.catch_warnings(action="ignore"):
        expected = BAShapes()[0]
    assert torch.equal(data.edge_index, coalesce(expected.edge_index))
    assert torch.equal(data.y, expected.y)


def test_cbas_concept_color_predicts_label_only_in_training():
    data = load_benchmark("cbas", "concept").data
    color_is_label = (data.domain_id == data.y).float()
    assert (
        color_is_label[data.train_mask].mean() > 0.8 > 0.35 > color_is_label[data.test_mask].mean()
    )
    assert data.x[data.domain_id == 3][0].tolist() == pytest.approx([1, 1, 0, 0.2])


@pytest.mark.parametrize(
    ("name", "min_accuracy", "max_accuracy"), [("webkb", 0.7, 1), ("webkb-as-published", 0, 0.2)]
)
def test_webkb_classes_transfer_to_wisconsin_only_if_aligned(
    load_real_dataset, name, min_accuracy, max_accuracy
):
    data = load_real_dataset(name).data
    x = data.x[data.train_mask]
    targets = torch.eye(5)[data.y[data.train_mask]]
    ridge_weight = x.T @ torch.linalg.solve(x @ x.T + 10 * torch.eye(len(x)), targets)
    correct_mask = (data.x @ ridge_weight).argmax(1) == data.y
    assert min_accuracy < correct_mask[data.test_mask].float().mean() < max_accuracy


@pytest.mark.parametrize("shift", TWITCH_FINGERPRINTS)
def test_split_graph_matches_good_fingerprint_on_twitch_rows(read_or_skip, shift):
    # GOOD keeps the two repeated French rows, so it has 34,120 nodes.
    tables = [read_or_skip(read_twitch_rows, language) for language in edges.TWITCH_LANGUAGES]
    y = torch.tensor([int(mature) for rows in tables for _, mature in rows])
    language = np.repeat(edges.TWITCH_LANGUAGES, [len(rows) for rows in tables])
    data = split_graph(Data(y=y, num_nodes=len(y)), language, shift, bias=twitch.CONCEPT_BIAS)
    assert compute_fingerprint(data) == TWITCH_FINGERPRINTS[shift]


def test_twitch_labels_and_features_match_node_order(load_real_dataset):
    task = load_real_dataset("twitch")
    french_mask = task.data.domain_id == task.domain_names.index("FR")
    assert torch.equal(french_mask, task.data.val_mask)
    assert task.data.y[french_mask].tolist() == list(dict(read_twitch_rows("FR")).values())
    assert (task.metric, task.comparable, task.data.x.shape) == ("roc_auc", False, (34118, 128))
    # The features project a binary vector, so their squared norm is at most its number of ones.
    feature_ids = json.loads(
        (get_data_directory() / edges.get_twitch_path("FR", "features.json")).read_text()
    )
    counts = [len(set(feature_ids[str(node)])) for node in range(len(feature_ids))]
    squared_norms = task.data.x[french_mask].square().sum(1).numpy()
    assert (squared_norms <= np.add(counts, 1e-3)).all()
    assert np.corrcoef(squared_norms, counts)[0, 1] > 0.8


def test_split_graph_by_arxiv_year_matches_ogb(read_or_skip):
    years = read_or_skip(read_array, get_data_directory() / "Arxiv-labels/node_year.csv.gz").ravel()
    y = torch.from_numpy(read_array(get_data_directory() / "Arxiv-labels/node-label.csv.gz"))
    data = split_graph(Data(y=y, num_nodes=len(y)), years, train_share=0.5)
    assert np.array_equal(data.val_mask, years == 2018)
    assert np.array_equal(data.test_mask, years > 2018)


def test_planetoid_cora_trains_on_highest_degrees(load_real_dataset):
    task = load_real_dataset("planetoid-cora-degree")
    degree = task.data.edge_index[0].bincount()
    assert degree[task.data.train_mask].min() > degree[task.data.val_mask].max()
    assert degree[task.data.val_mask].min() > degree[task.data.test_mask].max()
    assert (task.num_classes, task.data.x.shape, task.comparable) == (7, (2708, 1433), False)


@pytest.mark.parametrize(
    ("reader", "num_nodes", "num_edges", "symmetric"),
    [
        (edges.twitch_edges, 34_118, 2 * 429_113, True),
        (edges.cora_full_edges, 19_793, 2 * 63_421, True),
        (edges.epinions_edges, 131_828, 841_372, False),
        (edges.arxiv_edges, 169_343, 1_166_243, False),
    ],
)
def test_edge_reader_returns_published_size(
    read_or_skip, tmp_path, reader, num_nodes, num_edges, symmetric
):
    with pytest.raises(FileNotFoundError, match="TAR_EXT_DATA"):
        reader(tmp_path)
    edge_index, actual_num_nodes = read_or_skip(reader)
    assert (actual_num_nodes, edge_index.shape, edge_index.dtype) == (
        num_nodes,
        (2, num_edges),
        torch.int64,
    )
    assert (is_undirected(edge_index) and not contains_self_loops(edge_index)) == symmetric
