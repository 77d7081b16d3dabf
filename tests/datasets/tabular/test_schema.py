"""Encoding of features and weights, and reading a later snapshot under the stored schema."""

import json
import pickle

import pytest
import torch

from sample_tables import (
    EDGES,
    LABELS,
    NODES,
    SCORES,
    load_sample,
    repeat_values,
    write_csv,
    write_tables,
)
from tar_ext.datasets import TableSchema, read_snapshot
from tar_ext.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*(were replaced|no feature for)")
COLUMNS = {
    "part": ["train"] * 60 + ["val"] * 30 + ["test"] * 30,
    "color": ["red", "Blue", "RED", ""] * 15 + ["green"] * 60,
    "income": [10, 30] * 30 + [5000, ""] * 30,
    "active": repeat_values([1, 0, 0]),
    "position": repeat_values([[0, 2], [4, 2]]),
}
WEIGHTED_EDGES = [("citing", "cited", "Weight"), *((*edge, 1 + edge[0] % 4) for edge in EDGES)]


@pytest.fixture
def task(tmp_path):
    return load_sample(tmp_path, COLUMNS, WEIGHTED_EDGES, split_column="part", directed=True)


def test_features_are_encoded_from_training_nodes(task):
    names = ["color=blue", "color=red", "income", "active", "position[0]", "position[1]", "score"]
    assert task.feature_names == names
    rows = [0, 1, 3, 60, 61]
    assert task.data.x[rows, :3].tolist() == [
        [0, 1, 10],
        [1, 0, 30],
        [0, 0, 30],
        [0, 0, 5000],
        [0, 0, 20],
    ]
    x = task.schema.standardize(task.data.x)
    assert x[rows, :6].tolist() == [
        [0, 1, -1, 1, -1, 0],
        [1, 0, 1, 0, 1, 0],
        [0, 0, 1, 1, 1, 0],
        [0, 0, 498, 1, -1, 0],
        [0, 0, 0, 0, 1, 0],
    ]
    scores = torch.tensor(SCORES)
    expected = (scores - scores[:60].mean()) / scores[:60].std(correction=0)
    torch.testing.assert_close(x[:, 6], expected)


def test_standardize_can_be_disabled(tmp_path):
    task = load_sample(tmp_path, standardize=False)
    assert task.schema.standardize(task.data.x)[:, 0].tolist() == pytest.approx(SCORES)


def test_categorical_columns_encodes_numbers_and_mixed_values(tmp_path):
    columns = {"rooms": repeat_values(["1", "2.0", "2", "3+"])}
    with pytest.raises(InputError, match=r"'3\+' is not a number.*categorical_columns="):
        load_sample(tmp_path, columns)
    task = load_sample(tmp_path, columns, categorical_columns=["Rooms"])
    assert task.feature_names == ["rooms=1", "rooms=2", "rooms=3+", "score"]


def test_categories_are_limited_to_the_most_frequent(tmp_path, monkeypatch):
    monkeypatch.setattr("tar_ext.datasets.tabular.features.MAX_CATEGORIES", 2)
    task = load_sample(tmp_path, {"city": repeat_values("zzzzmmmmma"), "score": None})
    assert task.feature_names == ["city=m", "city=z"]


def test_edge_weights_are_symmetrized(tmp_path):
    rows = [
        (0, 1, 2),
        (1, 0, 2),
        (2, 1, 1),
        (2, 1, 0.5),
        (3, 3, 9),
        (3, 4, 0),
        (5, 4, 1),
        (4, 5, 3),
    ]
    edges = [("src", "dst", "weight"), *rows]
    data = load_sample(tmp_path, edges=edges).data
    assert data.edge_index.tolist() == [[0, 1, 1, 2, 4, 5], [1, 0, 2, 1, 5, 4]]
    assert data.edge_weight.tolist() == [2, 2, 1.5, 1.5, 3, 3]
    data = load_sample(tmp_path, edges=edges, directed=True).data
    assert data.edge_weight.tolist() == [2, 2, 1, 0.5, 9, 1, 3]


@pytest.mark.parametrize("weight", [-1, "", "high", "inf", 2e6])
def test_invalid_edge_weight_raises_until_ignored(tmp_path, weight):
    edges = [*WEIGHTED_EDGES, (0, 1, weight)]
    with pytest.raises(InputError, match="weight_column= to ''"):
        load_sample(tmp_path, edges=edges)
    assert load_sample(tmp_path, edges=edges, weight_column="").data.edge_weight is None


def test_read_snapshot_ignores_column_order_and_extra_columns(task, tmp_path):
    schema = TableSchema.from_json(json.loads(json.dumps(task.schema.to_json())))
    assert schema == task.schema
    columns = {"SCORE": SCORES, "score": None, "extra": NODES} | dict(reversed(COLUMNS.items()))
    paths = write_tables(tmp_path, columns, [row[::-1] for row in WEIGHTED_EDGES], separator="\t")
    snapshot = read_snapshot(*paths, schema)
    assert snapshot.node_ids == task.node_ids
    for key in ("x", "y", "edge_index", "edge_weight"):
        assert torch.equal(snapshot.data[key], task.data[key])


def test_read_snapshot_defines_unseen_and_missing_values(task, tmp_path):
    edges = write_csv(tmp_path / "e.csv", [WEIGHTED_EDGES[0], ("a", "b", 1)])
    rows = [
        ("id", "color", "income", "active", "position", "score", "label"),
        ("a", "pink", "", 1, "", 0, "Cat"),
        ("b", "blue", "", 0, "", 0, "dog"),
        ("c", "", "", 0, "", 0, "unknown"),
    ]
    with pytest.warns(UserWarning, match=r"no feature for, such as \['pink'\]"):
        snapshot = read_snapshot(edges, write_csv(tmp_path / "n.csv", rows), task.schema)
    assert snapshot.data.x[:2].tolist() == [[0, 0, 20, 1, 2, 2, 0], [1, 0, 20, 0, 2, 2, 0]]
    assert snapshot.data.y.tolist() == [2, 3, -1]
    assert snapshot.class_names == ["ant", "bee", "cat", "dog"]
    nodes = write_csv(tmp_path / "n.csv", [row[:-1] for row in rows])
    assert read_snapshot(edges, nodes, task.schema).data.y.tolist() == [-1, -1, -1]


@pytest.mark.parametrize(
    ("columns", "edges", "message"),
    [
        ({"income": None, "color": None}, WEIGHTED_EDGES, r"lacks 2 .*\['color', 'income'\]"),
        ({"position": repeat_values([[1, 2, 3]])}, WEIGHTED_EDGES, "'position' have 3 elements"),
        ({"income": LABELS}, WEIGHTED_EDGES, "column 'income'.*is not a number"),
        ({}, [row[:2] for row in WEIGHTED_EDGES], "no column 'Weight'"),
    ],
)
def test_read_snapshot_mismatch_raises(task, tmp_path, columns, edges, message):
    with pytest.raises(InputError, match=message):
        read_snapshot(*write_tables(tmp_path, COLUMNS | columns, edges), task.schema)


@pytest.mark.filterwarnings("ignore:.*not used as features")
def test_to_format_1_restores_released_checksum(tmp_path):
    columns = {
        "index": NODES,
        "color": COLUMNS["color"],
        "income": COLUMNS["income"],
        "member": repeat_values(["yes", "no"]),
        "time": [1_600_000_000 + node for node in NODES],
    }
    edges = [("source", "target", "weight"), *WEIGHTED_EDGES[1:]]
    task = pickle.loads(pickle.dumps(load_sample(tmp_path, columns, edges, domain_column="time")))
    released = task.to_format_1(task)
    # What release 0.1.0 computes for these tables.
    expected = "9b85bdd4c8756211cd22711b2579e1c64c5090400175c717d9047e19690a9eaf"
    assert released.describe()["sha256"] == expected
    assert released.schema is None
    assert "time_rank" in task.data
