"""Shift-robust GNNs (Zhu et al. 2021)."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from tar_ext.methods.base import Batch, FullBatchMethod, tunable
from tar_ext.methods.baselines.memory_check import check_available_memory
from tar_ext.methods.hooks import forward_with_hidden
from tar_ext.nn import propagate

TELEPORT_PROBABILITY = 0.01
MIN_WEIGHT = 0.2
SOLVER_ITERATIONS = 500
MAX_MOMENT_ORDER = 5


@dataclass
class SRGNN(FullBatchMethod):
    """Matches the training nodes to a reference set that is sampled uniformly from all nodes.

    Fixed node weights match the kernel means of the two sets' personalized PageRank vectors, and a
    penalty matches the moments of their hidden states. The reference set needs no labels.

    Args:
        strength: the coefficient of the central moment discrepancy of the hidden states.
    """

    name = "srgnn"
    reads_unlabeled_nodes = True

    strength: float = tunable(0.001, (0.0, 1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1.0))

    def start(self, full_batch: Batch, sampled: bool = False) -> None:
        super().start(full_batch, sampled)
        mask = full_batch.mask
        num_nodes = len(mask)
        check_available_memory(self.name, 6 * num_nodes**2, mask.device)
        reference_index = torch.randperm(num_nodes, device=mask.device)[: int(mask.sum())]
        identity = torch.eye(num_nodes, device=mask.device)
        system = identity - (1 - TELEPORT_PROBABILITY) * propagate(identity, full_batch.graph)
        pagerank = TELEPORT_PROBABILITY * system.inverse()
        weights = match_kernel_means(pagerank[mask], pagerank[reference_index], full_batch.y[mask])
        node_weights = full_batch.shares().masked_scatter(mask, weights / len(weights))
        self.state.register_buffer("reference_index", reference_index, persistent=False)
        self.state.register_buffer("node_weights", node_weights, persistent=False)

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        output = forward_with_hidden(model, batch.x, batch.graph)
        losses = batch.cross_entropy(output.logits)
        self.node_losses = losses.detach()
        self.weights = self.state.get_buffer("node_weights")
        discrepancy = compute_moment_discrepancy(
            output.hidden[batch.mask], output.hidden[self.state.get_buffer("reference_index")]
        )
        yield self.weights @ losses + self.strength * discrepancy


def compute_moment_discrepancy(first: Tensor, second: Tensor) -> Tensor:
    """Sums the Euclidean distances between the means and central moments 2 to 5 of two samples.

    Args:
        first: [n, C].
        second: [m, C].
    """
    difference = _compute_moments(first) - _compute_moments(second)
    return torch.linalg.vector_norm(difference, dim=1).sum()


def match_kernel_means(train: Tensor, reference: Tensor, y: Tensor) -> Tensor:
    """Solves kernel mean matching by accelerated projected gradient descent.

    Args:
        train: [n, C] features of the training nodes.
        reference: [m, C] features of the reference nodes.
        y: [n] labels of the training nodes.

    Returns:
        [n] weights of at least `MIN_WEIGHT`, with a mean of 1 within each class.
    """
    train = train.double()
    _, class_index = y.unique(return_inverse=True)
    one_hot = functional.one_hot(class_index).double()
    class_counts = one_hot.sum(dim=0)
    # The objective is weights @ gram @ weights / 2 - linear_term @ weights.
    gram = _compute_kernel(train, train)
    linear_term = len(train) * _compute_kernel(train, reference.double()).mean(dim=1)
    # Only the curvature along directions that preserve the class totals limits the step size.
    projector = torch.eye(len(train)).to(train) - (one_hot / class_counts) @ one_hot.t()
    step_size = 1 / torch.linalg.matrix_norm(projector @ gram @ projector).clamp(min=1e-12)

    weights = torch.ones_like(linear_term)
    lookahead = weights
    for iteration in range(SOLVER_ITERATIONS):
        previous_weights = weights
        gradient = gram @ lookahead - linear_term
        weights = _project_weights(lookahead - step_size * gradient, one_hot, class_counts)
        lookahead = weights + iteration / (iteration + 3) * (weights - previous_weights)
    return weights.float()


def _compute_moments(values: Tensor) -> Tensor:
    mean = values.mean(dim=0)
    centered = values - mean
    central_moments = [centered.pow(order).mean(dim=0) for order in range(2, MAX_MOMENT_ORDER + 1)]
    return torch.stack([mean, *central_moments])


def _compute_kernel(first: Tensor, second: Tensor) -> Tensor:
    """Returns the [n, m] mean of three Gaussian kernels between rows of [n, C] and [m, C]."""
    squared_distance = torch.cdist(first, second).square()
    return (
        (-squared_distance).exp()
        + (-0.1 * squared_distance).exp()
        + (-0.001 * squared_distance).exp()
    ) / 3


def _project_weights(weights: Tensor, one_hot: Tensor, class_counts: Tensor) -> Tensor:
    """Returns the nearest weights of at least `MIN_WEIGHT` that sum to `class_counts` per class."""
    is_free = torch.ones_like(weights, dtype=torch.bool)
    while True:  # each iteration fixes at least one more weight at the lower bound
        excess = torch.where(is_free, weights, MIN_WEIGHT) @ one_hot - class_counts
        shifted = weights - one_hot @ (excess / (is_free.double() @ one_hot))
        if not (is_free & (shifted < MIN_WEIGHT)).any():
            return torch.where(is_free, shifted, MIN_WEIGHT)
        is_free &= shifted >= MIN_WEIGHT
