"""Measures quantities of the training nodes and of the target nodes in comparable ways."""

import numpy as np
import torch
from scipy.sparse.linalg import lsqr
from torch import Tensor

from tar_ext.experiments.node_statistics import COVERAGE_HOPS
from tar_ext.graph import Graph
from tar_ext.ops.diffusion import diffuse

# The values of the training nodes, and those of the target nodes.
type Samples = tuple[np.ndarray, np.ndarray]

# With this many nodes per side, the sampling error of a distance is about 0.01.
MAX_FEATURE_ROWS = 20_000
# Wide feature matrices get fewer rows, but not fewer than the minimum.
MAX_FEATURE_VALUES = 20_000_000
MIN_FEATURE_ROWS = 2_000
NUM_CLASSIFIER_ITERATIONS = 20
NUM_COVERAGE_FOLDS = 10


def sample_features(x: Tensor, train_mask: Tensor, target_mask: Tensor) -> Samples:
    """Returns random rows of `x` [N, F] for each mask, in random order."""
    rng = np.random.default_rng(0)
    row_count = min(max(MAX_FEATURE_VALUES // x.shape[1], MIN_FEATURE_ROWS), MAX_FEATURE_ROWS)

    def sample_rows(mask: Tensor) -> np.ndarray:
        return x.numpy()[rng.permutation(np.flatnonzero(mask.numpy()))[:row_count]]

    return sample_rows(train_mask), sample_rows(target_mask)


def compute_domain_scores(training: np.ndarray, target: np.ndarray) -> Samples | None:
    """Fits a linear classifier to tell the samples apart, and scores the rows it has not seen.

    It detects a shift that is spread over many features.

    Args:
        training: [n, F] in random order. The first half is used for fitting.
        target: [m, F], likewise.

    Returns:
        The scores of the second halves, or None if a sample has only one row.
    """
    training_count = len(training) // 2
    target_count = len(target) // 2
    if training_count == 0 or target_count == 0:
        return None
    fitted_rows = np.concatenate([training[:training_count], target[:target_count]], dtype=float)
    center = fitted_rows.mean(axis=0)
    fitted_rows -= center
    scale = fitted_rows.std(axis=0)
    scale[scale == 0] = 1
    fitted_rows /= scale
    is_target = np.arange(len(fitted_rows)) >= training_count
    # Ridge regression. With this penalty, the fit is also stable with more features than rows.
    coefficients = lsqr(
        fitted_rows,
        is_target - is_target.mean(),
        damp=np.sqrt(len(center)),
        iter_lim=NUM_CLASSIFIER_ITERATIONS,
    )[0]

    def score_rows(rows: np.ndarray) -> np.ndarray:
        # Unlike a BLAS product, einsum gives equal rows equal scores at any position.
        return np.einsum("ij,j->i", rows - center, coefficients / scale)

    return score_rows(training[training_count:]), score_rows(target[target_count:])


def compute_coverage(graph: Graph, train_mask: Tensor, target_mask: Tensor) -> Samples:
    """Returns the label coverage of each node without the training nodes of its random fold.

    A training node would otherwise cover itself, and differ from a target node without any shift.
    """
    generator = torch.Generator().manual_seed(0)
    fold = torch.randint(NUM_COVERAGE_FOLDS, (graph.num_nodes, 1), generator=generator)
    is_visible = train_mask.unsqueeze(1) & (fold != torch.arange(NUM_COVERAGE_FOLDS))
    coverage = diffuse(is_visible.float(), graph, COVERAGE_HOPS).gather(1, fold).squeeze(1)
    coverage = (coverage * NUM_COVERAGE_FOLDS / (NUM_COVERAGE_FOLDS - 1)).clamp(max=1)
    return coverage[train_mask].numpy(), coverage[target_mask].numpy()


def compute_homophily(
    graph: Graph, y: Tensor, train_mask: Tensor, target_mask: Tensor
) -> Samples | None:
    """Returns the fraction of each node's labeled neighbors that have its class.

    Unlabeled nodes and nodes without labeled neighbors are omitted. The result is None if that
    leaves no training node or no target node.
    """
    edge_index = graph.undirected_edges.edge_index
    labels = y[edge_index]
    is_labeled = (labels >= 0).all(dim=0)
    is_matching = is_labeled & (labels[0] == labels[1])
    neighbor_count = edge_index[:, is_labeled].flatten().bincount(minlength=len(y))
    matching_count = edge_index[:, is_matching].flatten().bincount(minlength=len(y))
    homophily = matching_count.double() / neighbor_count
    training = homophily[train_mask & (neighbor_count > 0)].numpy()
    target = homophily[target_mask & (neighbor_count > 0)].numpy()
    return (training, target) if len(training) > 0 and len(target) > 0 else None
