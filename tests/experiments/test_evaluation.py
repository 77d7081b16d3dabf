import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn.functional import one_hot
from torch_geometric.data import Data

from experiment_cases import SMALL_GCN
from tar_ext import datasets
from tar_ext.errors import InputError
from tar_ext.experiments import Settings, describe_splits, evaluate, run
from tar_ext.experiments.evaluation.intervals import estimate_proportion
from tar_ext.experiments.evaluation.scoring import Evaluator
from tar_ext.experiments.evaluation.text import format_method_evaluations
from tar_ext.experiments.split_summary import format_splits

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"


def create_task(test_labels, train_labels=(0, 0, 1), edges=((0, 1),), **attributes):
    """The test nodes come first, then the training nodes, then one validation node."""
    y = torch.tensor([*test_labels, *train_labels, 0])
    index = torch.arange(len(y))
    data = Data(
        x=torch.ones(len(y), 1),
        edge_index=torch.tensor(edges).T,
        y=y,
        test_mask=index < len(test_labels),
        train_mask=(index >= len(test_labels)) & (index < len(y) - 1),
        val_mask=index == len(y) - 1,
    )
    return replace(datasets.convert_data(data), **attributes)


def create_logits(task, test_predictions):
    predictions = task.data.y.clone()
    predictions[task.data.test_mask] = torch.as_tensor(test_predictions)
    return one_hot(predictions, task.num_classes).float()


def test_evaluate_matches_hand_computed_scores():
    task = create_task([0, 0, 0, 0, 1, 1, 2, 2], class_names=["a", "b", "c"])
    report = evaluate(task, create_logits(task, [0, 0, 0, 1, 1, 0, 1, 1]))

    values = {name: estimate.value for name, estimate in report.scores.items()}
    expected_f1 = [3 / 4, 1 / 3, 0]
    assert values == pytest.approx(
        {"accuracy": 1 / 2, "balanced_accuracy": 5 / 12, "macro_f1": sum(expected_f1) / 3}
    )
    assert report.majority.prediction == "a"
    assert report.majority.scores == pytest.approx(
        {"accuracy": 1 / 2, "balanced_accuracy": 1 / 3, "macro_f1": 2 / 9}
    )
    assert [scores.f1.value for scores in report.classes] == pytest.approx(expected_f1)
    assert [scores.recall.value for scores in report.classes] == [3 / 4, 1 / 2, 0]
    assert [scores.mistaken_for for scores in report.classes] == ["b", "a", "b"]
    assert report.classes[1].precision.value == 1 / 4
    assert report.classes[2].precision is None


@pytest.mark.parametrize(("count", "total"), [(0, 1), (1, 1), (0, 30), (7, 19), (5000, 5000)])
def test_estimate_proportion_matches_scipy(count, total):
    expected = stats.binomtest(count, total).proportion_ci(method="wilson")
    actual = estimate_proportion(count / total, total)
    assert (actual.lower, actual.upper) == pytest.approx(tuple(expected), abs=1e-12)


@pytest.mark.parametrize(
    ("class_counts", "recalls"), [((90, 10), (0.95, 0.3)), ((60, 30, 10), (0.8, 0.6, 0.5))]
)
def test_intervals_cover_true_scores(class_counts, recalls):
    num_classes = len(class_counts)
    y = np.repeat(np.arange(num_classes), class_counts)
    task = create_task(y.tolist())
    # A wrong prediction is the next class.
    true_positives = np.multiply(class_counts, recalls)
    predicted_counts = true_positives + np.roll(class_counts - true_positives, 1)
    expected = {
        "accuracy": true_positives.sum() / len(y),
        "balanced_accuracy": np.mean(recalls),
        "macro_f1": np.mean(2 * true_positives / (predicted_counts + class_counts)),
    }
    rng = np.random.default_rng(0)
    evaluator = Evaluator(task)
    reports = []
    for _ in range(200):
        predictions = (y + (rng.random(len(y)) > np.take(recalls, y))) % num_classes
        reports.append(evaluator.create_report([create_logits(task, predictions)]))

    for name, true_score in expected.items():
        estimates = [report.scores[name] for report in reports]
        assert np.mean([x.lower <= true_score <= x.upper for x in estimates]) >= 0.92
        exact_width = 2 * 1.96 * np.std([x.value for x in estimates])
        assert np.mean([x.upper - x.lower for x in estimates]) < 1.6 * exact_width


@pytest.mark.parametrize(
    ("test_labels", "predictions", "expected"),
    [
        ([0] * 8 + [1] * 2, [0] * 7 + [1, 0, 0], "is BELOW the majority baseline: accuracy 70.0 a"),
        ([0] * 8 + [1] * 2, [0] * 9 + [1], "is NOT SIGNIFICANTLY ABOVE"),
        ([0] * 20 + [1] * 20, [0] * 20 + [1] * 20, "is above"),
        ([0] * 4 + [1] * 36, [0] * 10 + [1] * 30, "BELOW the 90.0 of always predicting '1'"),
    ],
)
def test_report_compares_with_majority_baseline(test_labels, predictions, expected):
    task = create_task(test_labels)
    report = evaluate(task, create_logits(task, predictions))
    assert expected in str(report)
    has_verdict = "majority baseline" in format_method_evaluations({"erm": report})
    assert has_verdict == (expected != "is above")


def test_evaluate_finds_failing_group_of_each_attribute():
    # A clique of 30 that contains the training nodes, and a separate star of 15 leaves.
    clique = [*range(30), 46, 47, 48]
    edges = [(i, j) for i in clique for j in clique if i < j] + [(45, i) for i in range(30, 45)]
    node_ids = [f"n{index}" for index in range(50)]
    task = create_task([0] * 46, edges=edges, node_ids=node_ids, domain_names=["old", "new"])
    task.data.domain_id = (torch.arange(50) >= 30).long()

    report = evaluate(task, create_logits(task, [0] * 30 + [1] * 16))

    actual = {
        attribute: [(group.name, group.nodes, group.score.value) for group in groups]
        for attribute, groups in report.groups.items()
    }
    assert actual["domain"] == [("old", 30, 1), ("new", 16, 0)]
    assert actual["degree"] == [("1", 15, 0), ("15 to 32", 31, 30 / 31)]
    assert actual["coverage"] == [("0 %", 16, 0), ("9.09 %", 30, 1)]
    assert actual["community"] == [("around n0", 30, 1), ("around n45", 16, 0)]
    assert "'around n45'" in str(report)
    assert "'around n0'" not in str(report)
    assert "'around n0'" in report.format(details=True)


def test_evaluate_scores_groups_by_roc_auc(tmp_path):
    task = create_task([0, 0, 1, 1, 0, 0], metric="roc_auc")
    task.data.domain_id[4:] = 1
    logits = torch.zeros(10, 2)
    logits[:6, 1] = torch.tensor([1.0, 3, 2, 4, 0, 0])

    report = evaluate(task, logits)

    assert report.scores["roc_auc"].value == 7 / 8
    assert report.majority.scores["roc_auc"] == 0.5
    first_domain, second_domain = report.groups["domain"]
    assert (first_domain.score.value, second_domain.score) == (3 / 4, None)
    assert "undefined" in report.format(details=True)
    assert report.save_plot(tmp_path / "plot.png").stat().st_size > 0


def test_evaluate_reproduces_scores_of_stored_run(task, tmp_path):
    summary = run(task, Settings(model=SMALL_GCN, epochs=3), seeds=2, folder=tmp_path)["summary"]

    report = json.loads(json.dumps(evaluate(task, tmp_path).to_json(), allow_nan=False))

    assert report["seeds"] == 2
    for name, stored_name in (("accuracy", "test"), ("balanced_accuracy", "balanced_accuracy")):
        expected = summary["scores"][stored_name]["mean"]
        assert report["scores"][name]["value"] == pytest.approx(expected)
    actual = {group["name"]: group["score"]["value"] for group in report["groups"]["domain"]}
    assert actual == pytest.approx({k: v["mean"] for k, v in summary["test_environments"].items()})
    for groups in report["groups"].values():
        assert sum(group["nodes"] for group in groups) == report["nodes"]
    validation_score = evaluate(task, tmp_path, split="val").scores["accuracy"].value
    assert validation_score == pytest.approx(summary["scores"]["val"]["mean"])
    with pytest.raises(InputError, match="other data or another split"):
        evaluate(datasets.load_benchmark("cbas", "covariate"), tmp_path)


def test_evaluate_reads_format_1_run():
    pytest.importorskip("polars")
    task = datasets.load_tables(
        FIXTURES / "edges.csv", FIXTURES / "nodes.csv", domain_column="year"
    )
    directory = FIXTURES / "node_tar_finished"
    expected = json.loads((directory / "results.json").read_text())["summary"]["scores"]["test"]
    assert evaluate(task, directory).scores["accuracy"].value == pytest.approx(expected["mean"])
    with pytest.raises(InputError, match="no finished seed"):
        evaluate(task, FIXTURES / "node_tar_interrupted")


@pytest.mark.parametrize(
    ("logits", "split", "message"),
    [
        (torch.zeros(6), "test", r"shape \[6\]; expected \[6, 2\]"),
        (torch.zeros(0, 6, 2), "test", "shape"),
        (torch.full((6, 2), torch.nan), "test", "NaN"),
        (torch.zeros(6, 2), "tests", "unknown split"),
    ],
)
def test_evaluate_rejects_invalid_arguments(logits, split, message):
    with pytest.raises(InputError, match=message):
        evaluate(create_task([0, 1]), logits, split=split)


def test_describe_splits_counts_by_name():
    task = create_task([1, 1, 0, 1], class_names=["ham", "spam"], domain_names=["2023", "2024"])
    task.data.domain_id[:3] = 1
    splits = describe_splits(task)
    assert splits == {
        "train": {"nodes": 3, "classes": {"ham": 2, "spam": 1}, "domains": {"2023": 3}},
        "val": {"nodes": 1, "classes": {"ham": 1}, "domains": {"2023": 1}},
        "test": {"nodes": 4, "classes": {"ham": 1, "spam": 3}, "domains": {"2023": 1, "2024": 3}},
    }
    assert "| 'spam' 75.0 %, 'ham' 25.0 % | '2023', '2024' |" in format_splits(splits)
