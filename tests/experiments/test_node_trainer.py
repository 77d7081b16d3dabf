import csv
from dataclasses import replace

import pytest
import torch
from torch_geometric.nn.models import GraphSAGE

from experiment_cases import ALL_METHODS, SMALL_GAT, SMALL_GCN
from tar_ext.datasets import load_biased
from tar_ext.errors import InputError
from tar_ext.experiments import Neighbours, RandomWalks, RankingSettings, Settings, load_model, run
from tar_ext.experiments.batches import make_full_batch
from tar_ext.experiments.node_trainer import NodeTrainer
from tar_ext.experiments.trainer import DivergenceError
from tar_ext.methods import ERM, METHODS, TAR, Flood, Stable
from tar_ext.methods.base import FullBatchMethod
from tar_ext.metrics import compute_accuracy
from tar_ext.models import MODELS

REWEIGHTING_METHODS = (
    "diffusion",
    "tar",
    "tar-paper",
    "stable+tar",
    "kl-dro",
    "srgnn",
    "gnm",
    "gat-dvd",
)
MIN_TRAIN_ACCURACY = 0.6  # the majority class of CBAS has 43 % of the nodes


@pytest.mark.parametrize(
    ("method", "model_name"),
    [
        *((method, method.default_model) for method in ALL_METHODS),
        (Flood(test_steps=1), "gcn"),
        *((TAR(edge_drop=0.1), model_name) for model_name in MODELS),
        (TAR(neighbours=3), "gcn"),
        (Stable(by="given"), "gat"),
        (Stable(by="domain", redraw=True), "polynormer"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_run_learns_and_stores_best_epoch(task, device, tmp_path, has_polars, method, model_name):
    model = replace(SMALL_GCN, name=model_name, heads=2, dropout=0.1)
    # Models that average over more hops converge more slowly on CBAS.
    epochs = 120 if model_name in ("sgc", "appnp") else 40
    settings = Settings(method, model, epochs=epochs, lr=0.02)

    (result,) = run(task, settings, device=device, folder=tmp_path)["seeds"]

    assert result["scores"]["train"] > MIN_TRAIN_ACCURACY
    val_scores = result["history"]["val"]
    assert result["epoch"] == val_scores.index(max(val_scores)) + 1
    data = task.data
    logits = load_model(tmp_path)(data.x, data.edge_index)
    full_batch = make_full_batch(task, torch.device("cpu"), allow_sparse=False)
    logits = method.postprocess_logits(logits, full_batch)
    test_accuracy = compute_accuracy(logits[data.test_mask], data.y[data.test_mask])
    assert test_accuracy == result["scores"]["test"]
    if has_polars:
        rows = list(csv.DictReader((tmp_path / "seed-0/nodes.csv").read_text().splitlines()))
        expected_predictions = [task.class_names[label] for label in logits.argmax(dim=1)]
        assert [row["prediction"] for row in rows] == expected_predictions
        assert ("weight" in rows[0]) == (method.name in REWEIGHTING_METHODS)


@pytest.mark.parametrize("method", ALL_METHODS, ids=METHODS)
def test_run_ignores_labels_outside_train_mask(task, method):
    data = task.data.clone()
    data.y[~data.train_mask] = (data.y[~data.train_mask] + 1) % task.num_classes
    settings = Settings(method, SMALL_GAT, epochs=3)
    (expected,) = run(task, settings)["seeds"]
    (actual,) = run(replace(task, data=data), settings)["seeds"]
    assert actual["history"]["loss"] == expected["history"]["loss"]


def test_run_stops_early_after_patience_epochs(task):
    (result,) = run(task, Settings(ERM(), SMALL_GCN, epochs=200, patience=4))["seeds"]
    assert len(result["history"]["val"]) == result["epoch"] + 4 < 200


def test_run_selects_epoch_on_id_val(task):
    (result,) = run(task, Settings(ERM(), SMALL_GCN, epochs=30, select="id_val"))["seeds"]
    assert result["scores"]["id_val"] == max(result["history"]["id_val"])


def test_custom_module_receives_edge_index_without_dropped_edges(task, tmp_path):
    edge_counts = {"train": [], "eval": []}

    class RecordingGraphSAGE(GraphSAGE):
        def forward(self, x, edge_index):
            edge_counts["train" if self.training else "eval"].append(edge_index.shape[1])
            return super().forward(x, edge_index)

    settings = Settings(TAR(edge_drop=0.5), lambda: RecordingGraphSAGE(-1, 8, 2, 4), epochs=2)
    run(task, settings, folder=tmp_path)

    assert set(edge_counts["eval"]) == {3962}
    assert max(edge_counts["train"]) < 2500
    model = load_model(tmp_path, module=GraphSAGE(4, 8, 2, 4))
    assert model(task.data.x, task.data.edge_index).shape == (700, 4)
    with pytest.raises(InputError, match=r"custom module.*module="):
        load_model(tmp_path)


def test_custom_module_trains_on_minibatches_of_one_node(task):
    sampler = RandomWalks(1, length=1, batches=20, coverage=1)
    settings = Settings(TAR(), lambda: GraphSAGE(-1, 8, 2, 4), epochs=2, sampler=sampler)
    (result,) = run(task, settings)["seeds"]
    assert min(result["history"]["loss"]) > 0


SAMPLERS = [Neighbours(100, (3, 3)), RandomWalks(100, batches=3)]
FULL_BATCH_METHODS = [name for name in METHODS if issubclass(METHODS[name], FullBatchMethod)]
MINIBATCH_METHODS = [name for name in METHODS if name not in FULL_BATCH_METHODS]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: sampler.name)
@pytest.mark.parametrize("method_name", MINIBATCH_METHODS)
def test_run_learns_from_minibatches(task, device, method_name, sampler):
    method = METHODS[method_name]()
    model = replace(SMALL_GAT, name=method.default_model, dropout=0.1)
    settings = Settings(method, model, epochs=15, lr=0.02, sampler=sampler)
    (result,) = run(task, settings, device=device)["seeds"]
    assert result["scores"]["train"] > MIN_TRAIN_ACCURACY


@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: sampler.name)
@pytest.mark.parametrize("method_name", FULL_BATCH_METHODS)
def test_full_batch_method_with_sampler_raises(task, method_name, sampler):
    with pytest.raises(InputError, match=rf"{method_name}.*a sampler is set"):
        run(task, Settings(METHODS[method_name](), sampler=sampler))


def test_invalid_settings_raise_before_directory_is_written(task, tmp_path):
    with pytest.raises(ValueError, match="attention"):
        run(task, Settings(Stable(), SMALL_GCN), folder=tmp_path)
    with pytest.raises(TypeError, match=r"Settings .* NodeTask, but got RankingSettings"):
        run(task, RankingSettings(), folder=tmp_path)
    with pytest.raises(TypeError, match=r"data is a list; expected .* dataset\[0\]"):
        run([task.data], Settings(), folder=tmp_path)
    data = task.data.clone()
    data.id_val_mask[:] = False
    with pytest.raises(InputError, match="'id_val' cannot select an epoch"):
        run(replace(task, data=data), Settings(select="id_val"), folder=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_non_finite_outputs_raise(task):
    data = task.data.clone()
    data.x[0] = torch.inf
    with pytest.raises(DivergenceError, match="not finite after epoch 1"):
        run(replace(task, data=data), Settings(ERM(), SMALL_GCN))


def test_node_training_does_not_import_polars(run_python):
    script = """
import sys
sys.modules["polars"] = None  # makes every import of it raise

from tar_ext.cli.data import load_task
from tar_ext.cli.options import DataOptions
from tar_ext.experiments import Settings, compare
from tar_ext.methods import TAR
from tar_ext.models import Backbone

task = load_task(DataOptions(dataset="cbas"))
print(*compare(task, [Settings(TAR(), Backbone(hidden=4), epochs=1)], trials=2, seeds=1)["methods"])
"""
    assert run_python("-c", script).stdout.split() == ["tar"]


def test_citeseer_follows_biased_selection_protocol():
    try:
        task = load_biased("citeseer", 0.9, download=False)
    except FileNotFoundError:
        pytest.skip("requires CiteSeer in TAR_EXT_DATA")
    data = task.data
    is_favored = data.y >= 3
    assert data.val_mask.sum() == 100
    assert data.test_mask.sum() == 1000
    assert not (data.train_mask & (data.val_mask | data.test_mask)).any()
    assert 230 < data.train_mask.sum() < 290
    assert float(is_favored[data.train_mask].float().mean()) == pytest.approx(0.9, abs=0.05)
    assert torch.equal(task.test_environments["0.0"], data.test_mask & ~is_favored)
    assert torch.equal(task.test_environments["1.0"], data.test_mask & is_favored)

    trainer = NodeTrainer(task, Settings(), seed=0, device=torch.device("cpu"))
    assert trainer.full_batch.x.layout == torch.sparse_csr

    (result,) = run(task, Settings(ERM(), SMALL_GCN, epochs=5))["seeds"]
    environment_scores = result["test_environments"].values()
    assert len(environment_scores) == 11
    assert result["scores"]["average_score"] == pytest.approx(sum(environment_scores) / 11)
