"""Estimates from the training labels how well a node's neighbors predict its class."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tar_ext.graph import Graph
from tar_ext.ops.diffusion import diffuse

NUM_FOLDS = 4
HOP_COUNTS = (4, 2, 1)
# The overall kappa is shrunk towards 0, and a class's towards the previous estimate, as if by this
# many nodes.
OVERALL_PRIOR_COUNT = 10
CLASS_PRIOR_COUNT = 5


def estimate_homophily(graph: Graph, train_index: Tensor, labels: Tensor) -> float:
    """Returns the mean Cohen's kappa of the less homophilous half of the training nodes.

    A node has the kappa of its class, which compares held-out labels with the diffusion of the
    other labels. Adjacent training nodes decide it, and more distant ones count where few are
    adjacent. The mean over all nodes would let one large homophilous class hide the others.

    Args:
        graph: the full graph.
        train_index: [L], the training nodes.
        labels: [L], their classes.

    Returns:
        1 if neighbors always have the same class, and 0 or less if they agree no more often than
        random nodes do. It is 0 without evidence, such as for a single class or no edges.
    """
    train_index, order = train_index.sort()
    labels = labels[order]
    one_hot = functional.one_hot(labels).float()
    class_kappa = None
    for hops in HOP_COUNTS:
        predicted = _predict_held_out(graph, train_index, one_hot, hops)
        node_count = (one_hot * predicted.sum(dim=1, keepdim=True)).sum(dim=0)
        expected_agreement = predicted.sum(dim=0) / node_count.sum().clamp(min=1)
        # The numerator and the denominator of each class's kappa, as numbers of nodes.
        excess = (one_hot * predicted).sum(dim=0) - node_count * expected_agreement
        max_excess = node_count * (1 - expected_agreement)
        if class_kappa is None:
            class_kappa = excess.sum() / (max_excess.sum() + OVERALL_PRIOR_COUNT)
        class_kappa = (excess + CLASS_PRIOR_COUNT * class_kappa) / (max_excess + CLASS_PRIOR_COUNT)
    assert class_kappa is not None
    return float(class_kappa[labels].sort().values[: math.ceil(len(labels) / 2)].mean())


def _predict_held_out(graph: Graph, train_index: Tensor, one_hot: Tensor, hops: int) -> Tensor:
    """Returns [L, C], the class distribution of the other folds' labels around each node.

    The row of a node that no such label reaches is 0.
    """
    generator = torch.Generator().manual_seed(0)
    fold = torch.randperm(len(one_hot), generator=generator, device="cpu") % NUM_FOLDS
    scores = torch.zeros_like(one_hot)
    for fold_index in range(NUM_FOLDS):
        is_held_out = (fold == fold_index).to(graph.device)
        visible_labels = one_hot.new_zeros(graph.num_nodes, one_hot.shape[1])
        visible_labels[train_index[~is_held_out]] = one_hot[~is_held_out]
        scores[is_held_out] = diffuse(visible_labels, graph, hops)[train_index[is_held_out]]
    return functional.normalize(scores, p=1, dim=1, eps=1e-30)
