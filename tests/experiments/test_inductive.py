from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from experiment_cases import ALL_METHODS, SMALL_GAT, SMALL_GCN
from sample_tables import EDGES, NODES, load_sample
from tar_ext.errors import InputError
from tar_ext.experiments import Neighbours, RandomWalks, Settings, hide_test_nodes, load_model, run
from tar_ext.methods import METHODS, TAR


def perturb_nodes(task, mask):
    """Returns a copy of `task` in which the nodes of `mask` have other features and more edges."""
    generator = torch.Generator().manual_seed(0)
    data = task.data.clone()
    nodes = mask.nonzero().squeeze(1)
    data.x[nodes] = 5 * torch.randn(len(nodes), data.num_features, generator=generator)
    new_edges = torch.stack([nodes, torch.randint(len(mask), nodes.shape, generator=generator)])
    data.edge_index = torch.cat([data.edge_index, new_edges, new_edges.flip(0)], dim=1)
    return replace(task, data=data)


@pytest.fixture(scope="module")
def time_task(task):
    data = task.data.clone()
    data.time_rank = 3 * data.val_mask + 7 * data.test_mask
    return replace(task, data=data)


@pytest.mark.parametrize(
    ("method", "sampler"),
    [
        *((method, None) for method in ALL_METHODS),
        (TAR(), Neighbours(100, (3, 3))),
        (TAR(), RandomWalks(100, batches=2, coverage=2)),
    ],
    ids=[*METHODS, "neighbours", "walks"],
)
def test_hidden_test_nodes_affect_neither_training_nor_validation(task, method, sampler):
    settings = Settings(method, SMALL_GAT, epochs=2, sampler=sampler)
    perturbed = perturb_nodes(task, task.data.test_mask)
    (expected,) = run(hide_test_nodes(task), settings)["seeds"]
    (actual,) = run(hide_test_nodes(perturbed), settings)["seeds"]
    for key in ("loss", "train", "id_val", "val"):
        assert actual["history"][key] == expected["history"][key]


def test_transductive_training_depends_on_test_nodes(task):
    settings = Settings(TAR(), SMALL_GCN, epochs=1)
    (original,) = run(task, settings)["seeds"]
    (perturbed,) = run(perturb_nodes(task, task.data.test_mask), settings)["seeds"]
    assert perturbed["history"]["loss"] != original["history"]["loss"]


def test_time_split_trains_without_validation_nodes(time_task):
    settings = Settings(TAR(), SMALL_GCN, epochs=3)
    (expected,) = run(time_task, settings)["seeds"]
    (actual,) = run(perturb_nodes(time_task, time_task.data.val_mask), settings)["seeds"]
    assert actual["history"]["loss"] == expected["history"]["loss"]


def test_degree_features_of_time_split_omit_later_edges(tmp_path):
    def compute_losses(later_edges):
        columns = {"year": [2000 + node // 24 for node in NODES], "score": None}
        edges = [("source", "target"), *EDGES, *later_edges]
        task = load_sample(tmp_path, columns, edges, domain_column="year")
        return run(task, Settings(model=SMALL_GCN, epochs=2))["seeds"][0]["history"]["loss"]

    assert compute_losses([(node, 119) for node in range(30)]) == compute_losses([])


def test_time_split_scores_each_split_on_its_own_snapshot(time_task, tmp_path):
    run(time_task, Settings(TAR(), SMALL_GCN, epochs=3), folder=tmp_path)

    data = time_task.data
    model = load_model(tmp_path)
    checkpoint = torch.load(tmp_path / "seed-0/best.pt")
    for mask_name, end in (("train_mask", 0), ("val_mask", 3), ("test_mask", 7)):
        snapshot = data.subgraph(data.time_rank <= end)
        expected = model(snapshot.x, snapshot.edge_index)[snapshot[mask_name]]
        assert_close(checkpoint["logits"][data[mask_name]], expected)
    assert torch.equal(checkpoint["weights"] > 0, data.train_mask)


def test_inductive_run_does_not_reuse_transductive_run(task, tmp_path):
    settings = Settings(TAR(), SMALL_GCN, epochs=1)
    run(task, settings, folder=tmp_path)
    with pytest.raises(FileExistsError, match="holds another run"):
        run(hide_test_nodes(task), settings, folder=tmp_path)


def test_hide_test_nodes_invalid_mask_raises(task):
    with pytest.raises(InputError, match=r"contains \d+ nodes of val_mask"):
        hide_test_nodes(task, task.data.val_mask)
    with pytest.raises(InputError, match="700 booleans"):
        hide_test_nodes(task, torch.arange(3))
