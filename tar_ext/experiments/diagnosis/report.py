"""The result of `diagnose`. Its field names are the JSON keys in docs/diagnosis.md."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from tar_ext.experiments.diagnosis.distances import Distance
from tar_ext.experiments.diagnosis.recommendation import Recommendation
from tar_ext.experiments.results import JsonObject
from tar_ext.io.files import StrPath

SIGNIFICANCE_LEVEL = 0.05
# Two normal distributions have about these distances at Cohen's d of 0.8, 0.5 and 0.2.
LARGE_DISTANCE = 0.31
MEDIUM_DISTANCE = 0.2
SMALL_DISTANCE = 0.08

ShiftSize = Literal["large", "medium", "small", "negligible", "not significant"]


@dataclass(frozen=True)
class Shift:
    """How one quantity differs between the training and the target nodes.

    Attributes:
        training: its mean over the training nodes, or None if it is not one number per node.
        target: its mean over the target nodes, or None.
        distance: the effect size, from 0 for equal distributions to 1 for disjoint ones.
        p_value: the probability of at least that distance if the distributions are equal.
        size: the rating of `distance` and `p_value`.
    """

    training: float | None
    target: float | None
    distance: float
    p_value: float
    size: ShiftSize

    @property
    def is_detected(self) -> bool:
        return self.size not in ("negligible", "not significant")


@dataclass(frozen=True)
class ClassFractions:
    """The fractions of the training nodes and of the labeled target nodes that have a class."""

    training: float
    target: float


@dataclass(frozen=True)
class DiagnosisReport:
    """How the target nodes differ from the training nodes. `print` shows a summary.

    Attributes:
        target: the name of the target nodes.
        shifts: for "features", "degree", "coverage", "classes" and "homophily". A quantity that
            cannot be measured, such as the classes of unlabeled nodes, is None.
        features: the shift of each feature, by name, from the largest distance.
        classes: by name, and empty if no target node has a label.
        samples: the training and target values that the plot shows, which JSON omits.
    """

    target: str
    training_nodes: int
    target_nodes: int
    shifts: dict[str, Shift | None]
    features: dict[str, Shift]
    classes: dict[str, ClassFractions]
    recommendation: Recommendation
    samples: dict[str, tuple[np.ndarray, np.ndarray]] = field(repr=False, compare=False)

    def to_json(self) -> JsonObject:
        """Returns a dictionary that `json.dumps` accepts."""
        content = asdict(replace(self, samples={}))
        del content["samples"]
        return content

    def format(self, details: bool = False) -> str:
        """Returns text with tables, which list every feature and setting if `details` is True."""
        from tar_ext.experiments.diagnosis.text import format_diagnosis

        return format_diagnosis(self, details)

    def save_plot(self, path: StrPath) -> Path:
        """Writes a PNG file of the training and target distributions, and returns its path."""
        from tar_ext.experiments.plots import plot_diagnosis, save_figure

        return save_figure(plot_diagnosis(self), Path(path).expanduser())

    def __str__(self) -> str:
        return self.format()


def create_shift(distance: Distance, samples: tuple[np.ndarray, np.ndarray] | None = None) -> Shift:
    """Rates `distance`, and records the means of the training and target `samples`."""
    means = [None, None] if samples is None else [float(x.mean(dtype=float)) for x in samples]
    return Shift(means[0], means[1], distance.value, distance.p_value, _rate_distance(distance))


def _rate_distance(distance: Distance) -> ShiftSize:
    if distance.value < SMALL_DISTANCE:
        return "negligible"
    if distance.p_value >= SIGNIFICANCE_LEVEL:
        return "not significant"
    if distance.value < MEDIUM_DISTANCE:
        return "small"
    return "medium" if distance.value < LARGE_DISTANCE else "large"
