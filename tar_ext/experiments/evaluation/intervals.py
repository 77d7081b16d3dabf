"""95 % confidence intervals for the scores of a sample of nodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

from tar_ext.formatting import format_percent

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    """A score from 0 to 1, and the bounds of its 95 % confidence interval."""

    value: float
    lower: float
    upper: float

    def format_percent(self) -> str:
        bounds = f"{format_percent(self.lower)}, {format_percent(self.upper)}"
        return f"{format_percent(self.value)} [{bounds}]"


def estimate_proportion(proportion: float, sample_size: float) -> Estimate:
    """Returns Wilson's interval, which has a positive width also at a `proportion` of 0 or 1."""
    shrinkage = _Z**2 / sample_size
    center = proportion + shrinkage / 2
    margin = math.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4)
    lower = (center - margin) / (1 + shrinkage)
    upper = (center + margin) / (1 + shrinkage)
    # Rounding can move a bound past the proportion, or out of [0, 1].
    return Estimate(proportion, min(max(lower, 0.0), proportion), max(min(upper, 1.0), proportion))


def estimate_f1(true_positive_count: float, error_count: float) -> Estimate:
    """Transforms the interval of the Jaccard index J, a proportion, by F1 = 2 J / (1 + J).

    `error_count` is the sum of the false positives and the false negatives.
    """
    sample_size = true_positive_count + error_count
    jaccard = estimate_proportion(true_positive_count / sample_size, sample_size)

    def convert(index: float) -> float:
        return 2 * index / (1 + index)

    return Estimate(convert(jaccard.value), convert(jaccard.lower), convert(jaccard.upper))


def estimate_mean(
    terms: Sequence[Estimate], value: float | None = None, variance_factor: float = 1
) -> Estimate:
    """Adds the margins of independent `terms` in quadrature, separately on each side.

    Args:
        terms: the estimates that are averaged.
        value: the center of the interval. The default is the mean of the terms' values.
        variance_factor: a bound on how much a dependence between the terms increases the variance.
    """
    if value is None:
        value = fmean(term.value for term in terms)
    scale = math.sqrt(variance_factor) / len(terms)
    lower_margin = scale * math.hypot(*(term.value - term.lower for term in terms))
    upper_margin = scale * math.hypot(*(term.upper - term.value for term in terms))
    return Estimate(value, max(value - lower_margin, 0.0), min(value + upper_margin, 1.0))
