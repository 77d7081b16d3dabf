"""GOOD's rules for partitioning nodes into training, validation and test sets.

Nodes are indexed from 0, and `domain_id` [num_nodes] is the rank of each node's domain. All
randomness comes from one `random.Random`; the order of its draws reproduces the published splits
and must not change.
"""

from dataclasses import dataclass
from random import Random

import numpy as np

GOOD_SEED = 123
MAX_ENVIRONMENTS = 10
# One entry per selection pass of a concept split. The passes fill environment 0, the test set,
# environment 1 and environment 2.
CONCEPT_BIAS = (0.95, 0.95, 0.9, 0.85)
CONCEPT_DIRECTIONS = (1, -1, 1, 1)
CONCEPT_SAMPLING_RATES = (0.4, 0.6, 0.5, 1.0)


@dataclass(frozen=True)
class Partition:
    """The node indices of each split, and the environment of each entry of `train`."""

    train: np.ndarray
    id_val: np.ndarray
    id_test: np.ndarray
    val: np.ndarray
    test: np.ndarray
    train_env_id: np.ndarray


def sample_permutation(size: int, rng: Random) -> np.ndarray:
    """Returns a random permutation of `range(size)`."""
    permutation = list(range(size))
    rng.shuffle(permutation)
    return np.array(permutation, dtype=np.int64)


def make_holdout_partition(
    environments: list[np.ndarray],
    val: np.ndarray,
    test: np.ndarray,
    holdout_size: int,
    rng: Random,
) -> Partition:
    """Samples `id_val` and `id_test`, of `holdout_size` nodes each, from the `environments`."""
    pool = np.concatenate(environments)
    env_id = np.repeat(np.arange(len(environments)), [len(nodes) for nodes in environments])
    train, id_val, id_test = np.split(
        sample_permutation(len(pool), rng), [len(pool) - 2 * holdout_size, len(pool) - holdout_size]
    )
    return Partition(
        train=pool[train],
        id_val=pool[id_val],
        id_test=pool[id_test],
        val=val,
        test=test,
        train_env_id=env_id[train],
    )


def make_random_partition(num_nodes: int, rng: Random) -> Partition:
    """Splits 60/20/20 at random. Without a shift, `id_val` is `val` and `id_test` is `test`."""
    boundaries = [int(num_nodes * 0.6), int(num_nodes * 0.8)]
    train, val, test = np.split(sample_permutation(num_nodes, rng), boundaries)
    return Partition(
        train=train, id_val=val, id_test=test, val=val, test=test, train_env_id=np.zeros_like(train)
    )


def make_covariate_partition(
    domain_id: np.ndarray, rng: Random, descending: bool = False, train_fraction: float = 0.6
) -> Partition:
    """Trains on the first domains, validates on the next 20 % of nodes, and tests on the rest."""
    num_nodes = len(domain_id)
    order = np.argsort(domain_id, kind="stable")
    if descending:
        order = order[::-1]
    domain_starts = np.flatnonzero(np.diff(domain_id[order])) + 1
    if len(domain_starts) == 1:
        pool, unseen = np.split(order, domain_starts)
        val, test = np.array_split(unseen[sample_permutation(len(unseen), rng)], 2)
    else:
        thresholds = [int(num_nodes * train_fraction), int(num_nodes * (train_fraction + 0.2))]
        boundaries = _find_boundaries(domain_starts, thresholds)
        if len(boundaries) < 2:
            # With few or large domains GOOD's rule leaves a split empty. The last two domains
            # then become the validation and test sets.
            boundaries = domain_starts[-2:].tolist()
        pool, val, test = np.split(order, boundaries)

    env_size = len(pool) // MAX_ENVIRONMENTS
    env_boundaries = _find_boundaries(
        domain_starts[domain_starts < len(pool)],
        [env_size * index for index in range(1, MAX_ENVIRONMENTS)],
    )
    holdout_size = min(int(num_nodes * 0.1), len(pool) // 5)
    return make_holdout_partition(np.split(pool, env_boundaries), val, test, holdout_size, rng)


def make_concept_partition(
    domain_id: np.ndarray, y: np.ndarray, rng: Random, bias: tuple[float, ...] = CONCEPT_BIAS
) -> Partition:
    """Correlates domain and class index negatively in training, and positively in the test set."""
    domain_sizes = np.bincount(domain_id)
    num_preceding_nodes = np.cumsum(domain_sizes) - domain_sizes
    domain_sign = np.where(num_preceding_nodes < len(domain_id) / 2, 1, -1)
    alignment = domain_sign[domain_id] * (y - y.mean())

    remaining = np.argsort(domain_id, kind="stable")
    selections = []
    for direction, sampling_rate, pass_bias in zip(
        CONCEPT_DIRECTIONS, CONCEPT_SAMPLING_RATES, bias, strict=True
    ):
        aligned_mask = direction * alignment[remaining] > 0
        rate_sample, bias_sample = _sample_uniform_pairs(len(remaining), rng)
        accepted_mask = np.where(aligned_mask, bias_sample < pass_bias, bias_sample > pass_bias)
        sampled_mask = (rate_sample < sampling_rate) & accepted_mask
        selected_index = _complete_selection(sampled_mask, aligned_mask, domain_id[remaining])
        selections.append(remaining[selected_index])
        remaining = np.delete(remaining, selected_index)
    # GOOD draws and discards these values, which advances `rng` before the holdout's shuffle.
    _sample_uniform_pairs(len(remaining), rng)

    env_0, test, env_1, env_2 = selections
    environments = [env_0, env_1, env_2]
    holdout_size = int(sum(len(nodes) for nodes in environments) * 0.15)
    return make_holdout_partition(environments, remaining, test, holdout_size, rng)


def _find_boundaries(domain_starts: np.ndarray, thresholds: list[int]) -> list[int]:
    """Returns, for each threshold, the first unused domain start at or after it, if one exists."""
    boundaries = []
    for threshold in thresholds:
        index = np.searchsorted(domain_starts, threshold)
        if index == len(domain_starts):
            break
        boundaries.append(int(domain_starts[index]))
        domain_starts = domain_starts[index + 1 :]
    return boundaries


def _sample_uniform_pairs(num_pairs: int, rng: Random) -> np.ndarray:
    """Returns uniform samples [2, num_pairs], drawn column by column."""
    samples = np.array([rng.random() for _ in range(2 * num_pairs)])
    return samples.reshape(num_pairs, 2).T


def _complete_selection(
    sampled_mask: np.ndarray, aligned_mask: np.ndarray, domain_id: np.ndarray
) -> np.ndarray:
    """Returns the sampled indices, with both aligned and unaligned nodes of each sampled domain.

    If only aligned nodes of a domain were sampled, its last unaligned node is appended after
    them, and vice versa.
    """
    num_groups = 2 * (domain_id.max(initial=0) + 1)
    group_id = 2 * domain_id + aligned_mask
    last_index = np.full(num_groups, -1)
    np.maximum.at(last_index, group_id, np.arange(len(group_id)))
    # [num_domains, 2]: whether any unaligned (column 0) or aligned (column 1) node was sampled.
    has_sample = np.bincount(group_id[sampled_mask], minlength=num_groups).reshape(-1, 2) > 0
    needs_sample = (has_sample[:, ::-1] & ~has_sample).ravel()
    added_index = last_index[needs_sample & (last_index >= 0)]
    selected_index = np.concatenate([np.flatnonzero(sampled_mask), added_index])
    return selected_index[np.argsort(domain_id[selected_index], kind="stable")]
