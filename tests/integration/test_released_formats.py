"""Files written by release 0.1.0 open and resume. Never regenerate tests/fixtures/format_1."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tar_ext import Graph, geometric_reweight
from tar_ext.datasets import load_interactions, load_tables, read_table
from tar_ext.experiments import (
    Neighbours,
    RankingSettings,
    Settings,
    load_model,
    load_recommendations,
    run,
)
from tar_ext.methods import DANN, GATDVD, TAR, PaperTAR, Stable
from tar_ext.models import Backbone, RecommenderBackbone
from tar_ext.nn import attention_compute

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
GCN = Backbone(hidden=4, layers=2)
GAT = Backbone("gat", hidden=4, layers=2)
RECOMMENDER = RecommenderBackbone("stable", hidden=4, layers=2)
SETTINGS = {
    "node_tar": Settings(TAR(), GCN, epochs=4),
    "node_sampled": Settings(PaperTAR(refresh=1), GCN, epochs=4, sampler=Neighbours(16, (3, 3))),
    "node_dann": Settings(DANN(), GCN, epochs=4),
    "node_gat_dvd": Settings(GATDVD(), GAT, epochs=4),
    "recommender_stable": RankingSettings(Stable(), RECOMMENDER, epochs=4, top_k=3),
}


def load_task(name):
    if name.startswith("recommender"):
        return load_interactions(FIXTURES / "interactions.csv")
    return load_tables(FIXTURES / "edges.csv", FIXTURES / "nodes.csv", domain_column="year")


@pytest.mark.parametrize("name", SETTINGS)
def test_interrupted_run_resumes_to_uninterrupted_result(name, tmp_path, monkeypatch):
    # A bias before batch norm has the gradient 0. Adam would scale its rounding error to a full
    # step, and the validation scores would then depend on the kernels' order of summation.
    monkeypatch.setattr(attention_compute, "add_bias", lambda x, bias: x + bias.detach())
    directory = shutil.copytree(FIXTURES / f"{name}_interrupted", tmp_path / "run")
    checkpoint = torch.load(directory / "seed-0" / "progress.pt", weights_only=True)
    expected = json.loads((FIXTURES / "uninterrupted_results.json").read_text())[name]

    (actual,) = run(load_task(name), SETTINGS[name], folder=directory)["seeds"]

    # The stored durations prove that the first two epochs were not trained again.
    assert actual["history"]["seconds"][:2] == [epoch["seconds"] for epoch in checkpoint["history"]]
    assert actual["history"]["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    assert actual["epoch"] == expected["epoch"]
    assert actual["scores"]["test"] == pytest.approx(expected["test"])


@pytest.mark.parametrize("name", ["node_tar", "recommender_stable"])
def test_finished_run_returns_stored_results_and_accepts_more_seeds(name, tmp_path):
    directory = shutil.copytree(FIXTURES / f"{name}_finished", tmp_path / "run")
    (expected,) = json.loads((directory / "results.json").read_text())["seeds"]

    stored, added = run(load_task(name), SETTINGS[name], seeds=2, folder=directory)["seeds"]

    assert {key: stored[key] for key in expected} == expected
    assert added["seed"] == 1
    for table_path in (FIXTURES / f"{name}_finished").glob("seed-0/*.csv"):
        assert (directory / "seed-0" / table_path.name).read_bytes() == table_path.read_bytes()


def test_load_model_reproduces_stored_logits():
    directory = FIXTURES / "node_tar_finished"
    data = load_task("node_tar").data
    expected = torch.load(directory / "seed-0" / "best.pt", weights_only=True)["logits"]
    torch.testing.assert_close(load_model(directory)(data.x, data.edge_index), expected)


def test_load_recommendations_reproduces_stored_table():
    directory = FIXTURES / "recommender_stable_finished"
    expected = read_table(directory / "seed-0" / "recommendations.csv").frame
    actual = load_recommendations(directory).top(3)
    assert actual["user"] == expected["user"].to_list()
    assert actual["item"] == expected["item"].to_list()


def test_pickled_graph_keeps_edges_and_weights():
    graph = torch.load(FIXTURES / "graph.pt", weights_only=True)
    edge_index = torch.tensor([[0, 1, 2, 2], [1, 2, 3, 2]])
    edge_weight = torch.tensor([0.5, 1.0, 2.0, 3.0])
    loss = torch.arange(5.0)
    assert isinstance(graph, Graph)
    assert graph.num_nodes == 5
    assert torch.equal(graph.edge_weight, edge_weight)
    expected = geometric_reweight(loss, edge_index, edge_weight=edge_weight)
    assert torch.equal(geometric_reweight(loss, graph), expected)
