"""No column gets the wrong role: id, feature or class."""

import pytest

from sample_tables import (
    CLASSES,
    EDGES,
    LABELS,
    NODES,
    SCORES,
    SHUFFLED_NODES,
    get_edge_set,
    load_sample,
    repeat_values,
)
from tar_ext.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*not used as features")
SPARSE_IDS = [1000 + 7919 * node for node in SHUFFLED_NODES]


@pytest.mark.parametrize("other_name", ["", "index", "Unnamed: 0", "nr", "legacy_id"])
def test_id_column_with_rival_raises_until_named(tmp_path, other_name):
    columns = {other_name: NODES, "paper": SHUFFLED_NODES, "id": None}
    with pytest.raises(InputError, match=r"may refer to.*id_column="):
        load_sample(tmp_path, columns)
    task = load_sample(tmp_path, columns, id_column="paper")
    assert task.node_ids == list(map(str, SHUFFLED_NODES))
    assert task.feature_names == ["score"]


def test_id_column_with_rival_id_raises(tmp_path):
    with pytest.raises(InputError, match="'id' or to column 'new_id'"):
        load_sample(tmp_path, {"new_id": SHUFFLED_NODES})


def test_id_column_lacking_an_endpoint_is_not_replaced_by_row_index(tmp_path):
    columns = {"": NODES, "paper": [node + 1 for node in SHUFFLED_NODES], "id": None}
    with pytest.raises(InputError, match="id_column="):
        load_sample(tmp_path, columns)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"": SHUFFLED_NODES}, "id"),
        ({"": NODES, "id": None}, "Unnamed: 0"),
        ({"": NODES, "Unnamed: 0": NODES}, "id"),
        ({"": NODES, "paper": NODES, "id": None}, "paper"),
        ({"": SPARSE_IDS, "paper": SHUFFLED_NODES, "id": None}, "paper"),
        ({"id": SPARSE_IDS, "new_id": SHUFFLED_NODES}, "new_id"),
    ],
)
def test_id_column_is_the_one_that_edges_use(tmp_path, columns, expected):
    task = load_sample(tmp_path, columns)
    assert task.schema.id_column == expected
    assert get_edge_set(task) == set(map(frozenset, EDGES))


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("index", SHUFFLED_NODES),
        ("level_0", [*range(70), *range(50)]),
        ("Lfd", [node + 500 for node in NODES]),
        ("X", [node + 1 for node in NODES]),
        ("customerId", SPARSE_IDS),
        ("pmid", SPARSE_IDS),
        ("account_number", [10**15 + node for node in SPARSE_IDS]),
        ("company_id", repeat_values([11, 52, 307, 9])),
        ("name", [f"node {node}" for node in NODES]),
        ("joined", repeat_values(["2020-01-05", "2021-03-01"])),
        ("remarks", repeat_values(["checked"])),
        ("target", CLASSES),
        ("y", [2.0 * index - 1 for index in CLASSES]),
        ("species", [label.upper() for label in LABELS]),
        ("is_bee", [label == "bee" for label in LABELS]),
        ("seen", [CLASSES[node] if node % 2 else "" for node in NODES]),
        ("hidden", [CLASSES[node] if node % 2 else -1 for node in NODES]),
        ("ignored", [CLASSES[node] if node % 2 else -100 for node in NODES]),
        ("known", [LABELS[node] if node % 2 else "NA" for node in NODES]),
        ("trainmask", repeat_values([0, 1])),
        ("is_held_out", repeat_values([0, 1])),
        ("is_train_sample", repeat_values([0, 1])),
        ("val", repeat_values([0, 1])),
        ("one_hot", [[int(index == other) for other in range(3)] for index in CLASSES]),
        ("train_mask", repeat_values([True, False])),
        ("isTest", repeat_values([0, 0, 1])),
        ("cv_fold", repeat_values(range(5))),
        ("usage", repeat_values(["Train", "dev", "TEST"])),
    ],
)
def test_default_features_exclude_column(tmp_path, name, cells):
    with pytest.warns(UserWarning, match=f"not used as features: '{name}'"):
        assert load_sample(tmp_path, {name: cells}).feature_names == ["score"]
    assert len(load_sample(tmp_path, {name: cells}, feature_columns=[name]).feature_names) >= 1


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("income", SPARSE_IDS),
        ("age", repeat_values(range(18, 70))),
        ("amount_paid", SPARSE_IDS),
        ("val1", repeat_values(range(40))),
        ("paid", repeat_values([0, 1])),
        ("has_id", repeat_values([0, 1])),
        ("index", SCORES),
        ("test_score", repeat_values(range(40))),
        ("created_at", [1_600_000_000 + node for node in NODES]),
        ("noisy_label", [CLASSES[node] if node % 10 else 0 for node in NODES]),
    ],
)
def test_default_features_include_column(tmp_path, name, cells):
    assert load_sample(tmp_path, {name: cells}).feature_names == [name, "score"]


def test_permutation_column_raises_until_its_role_is_set(tmp_path):
    columns = {"position": SHUFFLED_NODES}
    with pytest.raises(InputError, match=r"'position'.*ignore_columns=.*feature_columns="):
        load_sample(tmp_path, columns)
    assert load_sample(tmp_path, columns, ignore_columns=["position"]).feature_names == ["score"]
    task = load_sample(tmp_path, columns, feature_columns=["position"])
    assert task.data.x[:, 0].tolist() == SHUFFLED_NODES


@pytest.mark.parametrize("marker", ["unknown", "Unlabelled", "None", "-", "?", "N/A"])
def test_marker_among_numeric_labels_is_unlabeled(tmp_path, marker):
    task = load_sample(tmp_path, {"label": repeat_values([2, marker, 1])})
    assert task.data.y.tolist() == repeat_values([1, -1, 0])


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "b", "Unknown"],
        ["a", "b", "none"],
        ["True", "False", "NA"],
        ["0", "1", "-100"],
        ["0", "1", "999"],
        ["0.0", "1.0", "-1.0"],
        ["0", "1", "keine Angabe"],
    ],
)
def test_ambiguous_label_raises_until_listed(tmp_path, labels):
    columns = {"label": repeat_values(labels)}
    with pytest.raises(InputError, match=f"'{labels[2]}' may be a class.*missing_labels="):
        load_sample(tmp_path, columns)
    assert load_sample(tmp_path, columns, missing_labels=[""]).num_classes == 3
    task = load_sample(tmp_path, columns, missing_labels=[labels[2].upper()])
    assert set(task.class_names) == set(labels[:2])


def test_missing_labels_adds_to_default_markers(tmp_path):
    columns = {"label": repeat_values(["1.0", "-1.0", "NaN", "0.0"])}
    task = load_sample(tmp_path, columns, missing_labels=[-1])
    assert task.data.y.tolist() == repeat_values([1, -1, -1, 0])
    with pytest.raises(InputError, match="'NA' may be a class"):
        load_sample(tmp_path, {"label": repeat_values(["a", "b", "x", "NA"])}, missing_labels=["x"])


@pytest.mark.parametrize("missing_labels", [["unknown"], ["cat", "dgo"], ["cat,bee"]])
def test_missing_labels_without_match_raises(tmp_path, missing_labels):
    with pytest.raises(InputError, match="has no such label"):
        load_sample(tmp_path, missing_labels=missing_labels)


def test_several_labels_in_one_cell_raises(tmp_path):
    with pytest.raises(InputError, match="'a; b' lists several classes"):
        load_sample(tmp_path, {"label": repeat_values(["a", "b", "a; b"])})


@pytest.mark.parametrize("parameter", ["id_column", "domain_column"])
def test_label_in_another_role_raises(tmp_path, parameter):
    with pytest.raises(InputError, match=f"{parameter}="):
        load_sample(tmp_path, **{parameter: "label"})
