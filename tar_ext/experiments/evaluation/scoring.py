"""Computes an `EvaluationReport` from the logits of several seeds."""

from collections.abc import Iterable
from statistics import fmean

import torch
from torch import Tensor

from tar_ext.datasets import NodeTask
from tar_ext.experiments.evaluation.groups import create_groups
from tar_ext.experiments.evaluation.intervals import (
    Estimate,
    estimate_f1,
    estimate_mean,
    estimate_proportion,
)
from tar_ext.experiments.evaluation.report import (
    ClassScores,
    EvaluationReport,
    GroupScore,
    MajorityBaseline,
)
from tar_ext.experiments.node_statistics import get_class_names, get_split_mask, group_nodes
from tar_ext.metrics import compute_accuracy, compute_balanced_accuracy, compute_macro_f1, roc_auc

_SCORE_FUNCTIONS = {
    "roc_auc": roc_auc,
    "accuracy": compute_accuracy,
    "balanced_accuracy": compute_balanced_accuracy,
    "macro_f1": compute_macro_f1,
}
# An error lowers the F1 score of two classes, and (a + b)^2 <= 2 (a^2 + b^2).
_MACRO_F1_VARIANCE_FACTOR = 2


class Evaluator:
    """Scores models on one split of a task. The groups are computed once, for all models."""

    def __init__(self, task: NodeTask, split: str = "test") -> None:
        self._task = task
        self._split = split
        self._mask = get_split_mask(task, split)
        self._groups = create_groups(task, self._mask, split)
        self._class_names = get_class_names(task)
        self._majority_class = int(task.data.y[task.data.train_mask].bincount().argmax())
        self._score_names = [
            name for name in _SCORE_FUNCTIONS if name != "roc_auc" or task.metric == "roc_auc"
        ]

    def create_report(self, seed_logits: Iterable[Tensor]) -> EvaluationReport:
        """Reduces each of `seed_logits` [N, num_classes] before it reads the next."""
        predictions = []
        seed_scores = []
        seed_group_scores = []
        for logits in seed_logits:
            predictions.append(logits[self._mask].argmax(dim=1))
            seed_scores.append(self._score_split(logits))
            seed_group_scores.append(self._score_groups(logits))

        majority_logits = torch.zeros(self._task.num_classes)
        majority_logits[self._majority_class] = 1
        majority_logits = majority_logits.expand(len(self._mask), -1)
        classes = self._score_classes(torch.stack(predictions))
        return EvaluationReport(
            split=self._split,
            metric=self._task.metric,
            nodes=int(self._mask.sum()),
            seeds=len(predictions),
            scores=self._estimate_scores(seed_scores, classes),
            majority=self._describe_majority(majority_logits),
            classes=classes,
            groups=self._estimate_groups(seed_group_scores, self._score_groups(majority_logits)),
        )

    def _score_split(self, logits: Tensor) -> dict[str, float | None]:
        logits = logits[self._mask]
        y = self._task.data.y[self._mask]
        return {name: _SCORE_FUNCTIONS[name](logits, y) for name in self._score_names}

    def _score_groups(self, logits: Tensor) -> dict[str, list[float | None]]:
        compute_score = _SCORE_FUNCTIONS[self._task.metric]
        y = self._task.data.y
        return {
            attribute: [compute_score(logits[nodes], y[nodes]) for _, nodes in groups]
            for attribute, groups in self._groups.items()
        }

    def _describe_majority(self, majority_logits: Tensor) -> MajorityBaseline:
        class_counts = self._task.data.y[self._mask].bincount()
        return MajorityBaseline(
            prediction=self._class_names[self._majority_class],
            scores=self._score_split(majority_logits),
            largest_class=self._class_names[int(class_counts.argmax())],
            largest_class_fraction=int(class_counts.max()) / int(class_counts.sum()),
        )

    def _estimate_scores(
        self, seed_scores: list[dict[str, float | None]], classes: list[ClassScores]
    ) -> dict[str, Estimate | None]:
        means = {name: _average([seed[name] for seed in seed_scores]) for name in self._score_names}
        y = self._task.data.y[self._mask]
        estimates = {
            name: _estimate_metric(name, mean, y)
            for name, mean in means.items()
            if name in ("roc_auc", "accuracy")
        }
        recalls = [scores.recall for scores in classes if scores.recall is not None]
        estimates["balanced_accuracy"] = estimate_mean(recalls)
        estimates["macro_f1"] = estimate_mean(
            [scores.f1 for scores in classes], means["macro_f1"], _MACRO_F1_VARIANCE_FACTOR
        )
        return estimates

    def _estimate_groups(
        self,
        seed_scores: list[dict[str, list[float | None]]],
        baseline_scores: dict[str, list[float | None]],
    ) -> dict[str, list[GroupScore]]:
        group_scores: dict[str, list[GroupScore]] = {}
        for attribute, groups in self._groups.items():
            group_scores[attribute] = []
            for index, (name, nodes) in enumerate(groups):
                mean = _average([seed[attribute][index] for seed in seed_scores])
                score = _estimate_metric(self._task.metric, mean, self._task.data.y[nodes])
                baseline = baseline_scores[attribute][index]
                group_scores[attribute].append(GroupScore(name, len(nodes), score, baseline))
        return group_scores

    def _score_classes(self, predictions: Tensor) -> list[ClassScores]:
        """Scores the counts of `predictions` [num_seeds, n], averaged over the seeds."""
        y = self._task.data.y[self._mask]
        num_seeds = len(predictions)
        predicted_counts = predictions.flatten().bincount(minlength=self._task.num_classes).tolist()
        nodes_by_class = group_nodes(y, torch.ones_like(y, dtype=torch.bool), names=None)
        classes = []
        for label, name in enumerate(self._class_names):
            nodes = nodes_by_class.get(str(label), y[:0])
            node_count = len(nodes)
            predicted_count = predicted_counts[label] / num_seeds
            if node_count == 0 and predicted_count == 0:
                continue
            class_predictions = predictions[:, nodes].flatten()
            errors = class_predictions[class_predictions != label]
            correct_count = (len(class_predictions) - len(errors)) / num_seeds
            mistaken_for = None
            if len(errors) > 0:
                mistaken_for = self._class_names[int(errors.bincount().argmax())]
            scores = ClassScores(
                name=name,
                nodes=node_count,
                recall=_estimate_ratio(correct_count, node_count),
                precision=_estimate_ratio(correct_count, predicted_count),
                f1=estimate_f1(correct_count, node_count + predicted_count - 2 * correct_count),
                mistaken_for=mistaken_for,
            )
            classes.append(scores)
        return classes


def _average(scores: list[float | None]) -> float | None:
    """The labels decide whether a score is defined, so it is None for all seeds or for none."""
    defined_scores = [score for score in scores if score is not None]
    return fmean(defined_scores) if defined_scores else None


def _estimate_metric(metric: str, score: float | None, y: Tensor) -> Estimate | None:
    if score is None:
        return None
    # The variance of a ROC-AUC is at most that of a proportion of the smaller class's nodes.
    sample_size = int(y.bincount().min()) if metric == "roc_auc" else len(y)
    return estimate_proportion(score, sample_size)


def _estimate_ratio(count: float, total_count: float) -> Estimate | None:
    return estimate_proportion(count / total_count, total_count) if total_count > 0 else None
