"""The result of `evaluate`. Its field names are the JSON keys in docs/diagnosis.md."""

from dataclasses import asdict, dataclass
from pathlib import Path

from tar_ext.experiments.evaluation.intervals import Estimate
from tar_ext.experiments.results import JsonObject
from tar_ext.io.files import StrPath


@dataclass(frozen=True)
class ClassScores:
    """The scores of one class. A score whose denominator is 0 is None.

    Attributes:
        nodes: the number of scored nodes that have this label.
        mistaken_for: the most frequent wrong prediction for them, if there is one.
    """

    name: str
    nodes: int
    recall: Estimate | None
    precision: Estimate | None
    f1: Estimate
    mistaken_for: str | None


@dataclass(frozen=True)
class GroupScore:
    """The task's metric on a group of nodes, for the model and for the majority baseline.

    Both are None if the metric is undefined, as ROC-AUC is on one class.
    """

    name: str
    nodes: int
    score: Estimate | None
    baseline: float | None


@dataclass(frozen=True)
class MajorityBaseline:
    """The classifier that always predicts the most frequent class of the training nodes.

    Attributes:
        prediction: that class.
        scores: its value of each score in `EvaluationReport.scores`.
        largest_class: the most frequent class of the scored nodes, which a shift can change.
        largest_class_fraction: the accuracy of always predicting `largest_class`.
    """

    prediction: str
    scores: dict[str, float | None]
    largest_class: str
    largest_class_fraction: float


@dataclass(frozen=True)
class EvaluationReport:
    """The scores of a classifier on one split, averaged over seeds. `print` shows a summary.

    Attributes:
        metric: the task's metric, which is also that of `groups`.
        nodes: the number of scored nodes.
        seeds: the number of seeds.
        scores: "accuracy", "balanced_accuracy" and "macro_f1", and "roc_auc" if it is the metric.
        classes: the classes that occur in the split or are predicted.
        groups: the scores by "domain", "degree", "coverage" and "community".
    """

    split: str
    metric: str
    nodes: int
    seeds: int
    scores: dict[str, Estimate | None]
    majority: MajorityBaseline
    classes: list[ClassScores]
    groups: dict[str, list[GroupScore]]

    def to_json(self) -> JsonObject:
        """Returns a dictionary that `json.dumps` accepts."""
        return asdict(self)

    def format(self, details: bool = False) -> str:
        """Returns text with tables, which list every class and group if `details` is True."""
        from tar_ext.experiments.evaluation.text import format_evaluation

        return format_evaluation(self, details)

    def save_plot(self, path: StrPath) -> Path:
        """Writes a PNG file of the scores by class and group, and returns its path."""
        from tar_ext.experiments.plots import plot_evaluation, save_figure

        return save_figure(plot_evaluation(self), Path(path).expanduser())

    def __str__(self) -> str:
        return self.format()


def rank_groups(groups: list[GroupScore]) -> list[GroupScore]:
    """Returns the groups that have a score, from the weakest.

    They are ordered by the interval's upper bound, so a few unlucky nodes do not come first.
    """
    upper_bounds = [(group.score.upper, group) for group in groups if group.score is not None]
    return [group for _, group in sorted(upper_bounds, key=lambda pair: pair[0])]


def rank_classes(classes: list[ClassScores]) -> list[ClassScores]:
    """Returns the classes from the weakest, by the upper bound of their F1 score."""
    return sorted(classes, key=lambda scores: scores.f1.upper)
