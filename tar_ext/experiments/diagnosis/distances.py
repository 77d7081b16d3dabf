"""Two-sample effect sizes on one scale, from 0 for equal samples to 1 for disjoint ones.

Each function takes a training sample [n] and a target sample [m], and returns the distance with
the p-value of the hypothesis that both samples have one distribution.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

NUM_PERMUTATIONS = 999


class Distance(NamedTuple):
    value: float
    p_value: float


def compute_ks_distance(training: np.ndarray, target: np.ndarray) -> Distance:
    """Returns the Kolmogorov-Smirnov statistic. Its asymptotic p-value is too high with ties."""
    training = np.sort(training)
    target = np.sort(target)
    values = np.concatenate([_get_distinct_values(training), _get_distinct_values(target)])
    training_cdf = np.searchsorted(training, values, side="right") / len(training)
    target_cdf = np.searchsorted(target, values, side="right") / len(target)
    distance = float(np.abs(training_cdf - target_cdf).max())
    effective_size = len(training) * len(target) / (len(training) + len(target))
    return Distance(distance, float(special.kolmogorov(distance * math.sqrt(effective_size))))


def compute_total_variation(training: np.ndarray, target: np.ndarray) -> Distance:
    """Compares two samples of class indices. The p-value is that of a permutation test."""
    pooled_counts = np.bincount(np.concatenate([training, target]))

    def compute_distance(training_counts: np.ndarray) -> np.ndarray:
        target_counts = pooled_counts - training_counts
        # Integer arithmetic keeps equal distances equal.
        return np.abs(training_counts * len(target) - target_counts * len(training)).sum(axis=-1)

    observed = compute_distance(np.bincount(training, minlength=len(pooled_counts)))
    permuted_counts = np.random.default_rng(0).multivariate_hypergeometric(
        pooled_counts, len(training), size=NUM_PERMUTATIONS
    )
    extreme_count = int((compute_distance(permuted_counts) >= observed).sum())
    distance = int(observed) / (2 * len(training) * len(target))
    return Distance(distance, (extreme_count + 1) / (NUM_PERMUTATIONS + 1))


def compute_mean_distance(training: np.ndarray, target: np.ndarray) -> Distance:
    """Returns the absolute difference of the means of values in [0, 1], with a pooled z-test."""
    distance = abs(float(training.mean() - target.mean()))
    variance = float(np.concatenate([training, target]).var())
    standard_error = math.sqrt(variance * (1 / len(training) + 1 / len(target)))
    if standard_error == 0:
        return Distance(distance, 1.0)
    return Distance(distance, math.erfc(distance / standard_error / math.sqrt(2)))


def _get_distinct_values(sorted_values: np.ndarray) -> np.ndarray:
    return sorted_values[np.append(sorted_values[1:] != sorted_values[:-1], True)]
