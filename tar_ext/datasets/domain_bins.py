"""Merging of many small domains into intervals."""

from typing import NamedTuple

import numpy as np
from torch_geometric.data import Data

# Domains are merged into about NUM_BINS intervals if there are more than MAX_DOMAINS, or more than
# NUM_BINS with a mean of fewer than MIN_DOMAIN_SIZE labeled nodes.
NUM_BINS = 20
MAX_DOMAINS = 100
MIN_DOMAIN_SIZE = 10


class Ranking(NamedTuple):
    """The domains of the nodes.

    Attributes:
        ranks: int64 [num_rows], the dense rank of each row's value, or -1 if it is missing.
        names: The text of each rank.
        is_time: True if the values are times.
    """

    ranks: np.ndarray
    names: list[str]
    is_time: bool


def bin_domains(data: Data, ranking: Ranking) -> Ranking:
    """Merges many small domains, such as timestamps, into intervals with equally many nodes.

    If the splits are consecutive ranges of domains, each interval is within one split.
    """
    ranks = ranking.ranks
    sizes = np.bincount(ranks[data.y.numpy() >= 0], minlength=len(ranking.names))
    num_domains = np.count_nonzero(sizes)
    if num_domains <= max(NUM_BINS, min(MAX_DOMAINS, sizes.sum() / MIN_DOMAIN_SIZE)):
        return ranking

    split_by_rank = np.zeros_like(sizes)
    split_by_rank[ranks[data.val_mask.numpy()]] = 1
    split_by_rank[ranks[data.test_mask.numpy()]] = 2
    split_starts = np.flatnonzero(sizes)[1:][np.diff(split_by_rank[sizes > 0]) != 0]
    bin_starts: list[int] = []
    for segment in np.split(np.arange(len(sizes)), split_starts if len(split_starts) <= 2 else []):
        num_nodes = sizes[segment].sum()
        num_bins = max(1, round(NUM_BINS * num_nodes / sizes.sum()))
        num_preceding = np.cumsum(sizes[segment]) - sizes[segment]
        bin_index = np.minimum(num_preceding * num_bins // num_nodes, num_bins - 1)
        bin_starts += segment[np.diff(bin_index, prepend=-1) != 0].tolist()

    names = [
        " to ".join(dict.fromkeys([ranking.names[start], ranking.names[end - 1]]))
        for start, end in zip(bin_starts, [*bin_starts[1:], len(sizes)], strict=True)
    ]
    return Ranking(np.searchsorted(bin_starts, ranks, side="right") - 1, names, ranking.is_time)
