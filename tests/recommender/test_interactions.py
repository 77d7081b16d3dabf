"""Recommender runs on interaction tables."""

from dataclasses import replace

import pytest
import torch

from sample_interactions import INTERACTIONS, write_rows, write_sample_tables
from tar_ext.datasets import load_interactions, read_table
from tar_ext.datasets.task import TRAIN
from tar_ext.experiments import RankingSettings, load_model, load_recommendations, run, runs
from tar_ext.experiments.trainer import Trainer
from tar_ext.methods import ERM, Stable
from tar_ext.models import RecommenderBackbone


@pytest.fixture
def table_paths(tmp_path):
    return write_sample_tables(tmp_path)


def test_recommendations_exclude_negative_interactions(table_paths, tmp_path):
    rows = [*INTERACTIONS, (99, 1, 1, 0), (99, 999, 1, 0)]
    task = load_interactions(write_rows(table_paths[0], rows), min_rating=3)
    run(task, RankingSettings(epochs=1), folder=tmp_path / "run")
    recommendations = load_recommendations(tmp_path / "run").top(40)
    recommended_pairs = set(
        zip(map(int, recommendations["user"]), map(int, recommendations["item"]), strict=True)
    )
    assert "99" in recommendations["user"]
    assert not recommended_pairs & {row[:2] for row in rows}


@pytest.mark.parametrize(
    ("method", "model"), [(ERM(), "lightgcn"), (ERM(), "ngcf"), (Stable(), "stable")]
)
def test_run_learns_item_clusters_and_stores_model(table_paths, device, tmp_path, method, model):
    task = load_interactions(*table_paths, shift="time", group_column="age")
    settings = RankingSettings(method, RecommenderBackbone(model, 16, 2), 40, 0.02, top_k=15)
    (result,) = run(task, settings, device=device, folder=tmp_path / "run")["seeds"]
    assert result["scores"]["test"] > 0.7  # a random ranking scores 0.45
    for path in table_paths:
        path.unlink()
    stored = load_recommendations(tmp_path / "run")
    recommendations = stored.top(15)
    table = read_table(tmp_path / "run/seed-0/recommendations.csv").frame
    assert all(table[name].to_list() == recommendations[name] for name in ("user", "item", "basis"))
    assert len(table) == 60 * 15
    assert not {(int(u), int(i)) for u, i in table["user", "item"].rows()} & {
        r[:2] for r in INTERACTIONS
    }
    assert set(table.filter(basis="popularity")["user"]) == {"56", "57", "58", "59", "60"}

    result_for_users = stored.top(1, ["unknown user", "7"])
    counts = torch.bincount(task.interactions[1, task.split == TRAIN])
    assert (result_for_users["user"], result_for_users["basis"]) == (
        ["unknown user", "7"],
        ["popularity", "model"],
    )
    assert (
        result_for_users["score"][0]
        == counts.max()
        == counts[task.item_ids.index(result_for_users["item"][0])]
    )
    assert result_for_users["item"][1] == table.filter(user="7")["item"][0]
    with pytest.raises(TypeError, match="ids as text"):
        stored.top(1, [7])
    with pytest.raises(ValueError, match="load_recommendations"):
        load_model(tmp_path / "run")


def test_run_scores_match_stored_model_on_unseen_items(table_paths, tmp_path):
    task = load_interactions(table_paths[0], shift="time")
    report = run(task, RankingSettings(epochs=5, top_k=5), folder=tmp_path / "run")
    users, items = load_recommendations(tmp_path / "run").model.vectors()
    recalls = []
    for user, scores in enumerate(users @ items.t()):
        user_mask = task.interactions[0] == user
        seen_items = task.interactions[1, user_mask & (task.split < 3)]
        relevant_items = task.interactions[1, user_mask & (task.split == 3)]
        ranking = [item for item in scores.argsort(descending=True) if item not in seen_items]
        if len(relevant_items) > 0:
            num_hits = sum(item in relevant_items for item in ranking[:5])
            recalls.append(num_hits / len(relevant_items))
    assert report["seeds"][0]["test_environments"]["window 2"] == pytest.approx(
        sum(recalls) / len(recalls)
    )


def test_run_does_not_train_on_held_out_interactions(table_paths):
    task = load_interactions(table_paths[0])
    changed = replace(task, interactions=task.interactions.clone())
    changed.interactions[1, task.split != TRAIN] = 0
    settings = RankingSettings(Stable(), RecommenderBackbone("stable", 8), epochs=3)
    first, second = (
        run(variant, settings)["seeds"][0]["history"]["loss"] for variant in (task, changed)
    )
    assert first == second


def test_run_resumes_interrupted_recommender(table_paths, device, tmp_path, monkeypatch):
    task = load_interactions(table_paths[0])
    run_epoch = Trainer.run_epoch
    settings = RankingSettings(Stable(), RecommenderBackbone("stable", 8), 6, batch_size=200)

    def interrupt(trainer):
        if len(trainer.history) == 3:
            raise KeyboardInterrupt
        return run_epoch(trainer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs, "CHECKPOINT_SECONDS", 0)
        patch.setattr(Trainer, "run_epoch", interrupt)
        run(task, settings, device=device, folder=tmp_path / "run")
    resumed, uninterrupted = (
        run(task, settings, device=device, folder=path) for path in (tmp_path / "run", None)
    )
    losses = [report["seeds"][0]["history"]["loss"] for report in (resumed, uninterrupted)]
    if device.type == "cpu":
        assert (resumed["summary"], losses[0]) == (uninterrupted["summary"], losses[1])
    else:  # torch sums the embeddings' gradients in nondeterministic order on a GPU
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)
