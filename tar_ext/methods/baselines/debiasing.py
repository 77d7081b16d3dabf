"""Methods that weight the training nodes to correct a selection bias."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tar_ext.methods.base import Batch, FullBatchMethod, tunable
from tar_ext.methods.hooks import forward_with_hidden

GNM_FIRST_ROUND_LR = 0.01
GNM_LATER_ROUND_LR = 0.005
GNM_WEIGHT_DECAY = 5e-4
GNM_TOLERANCE = 0.05  # the fraction of imputed labels that may change in the last round
DVD_LR = 0.005


@dataclass
class GNM(FullBatchMethod):
    """Zhou et al. 2019: weights each class by the inverse of its probability of being labeled.

    That probability depends on the classes of all nodes. Before training, each round trains a copy
    of the untrained model with the current weights, imputes the missing labels, and recomputes the
    weights.

    Args:
        rounds: the maximum number of rounds. Imputation stops early when a round changes at most
            5 % of the labels.
        round_epochs: the number of training epochs in a round.
    """

    name = "gnm"
    reads_unlabeled_nodes = True

    rounds: int = tunable(5, (0, 1, 3, 5))
    round_epochs: int = tunable(100, (30, 100, 200))

    def attach(self, model: nn.Module, batch: Batch) -> None:
        weights = batch.shares()
        previous_labels = None
        for _ in range(self.rounds):
            if previous_labels is None:
                logits = self._train_copy(model, batch, weights, GNM_FIRST_ROUND_LR)
                predictions = logits.softmax(dim=1).multinomial(1).squeeze(1)
            else:
                logits = self._train_copy(model, batch, weights, GNM_LATER_ROUND_LR)
                predictions = logits.argmax(dim=1)
            labels = torch.where(batch.mask, batch.y, predictions)
            weights = compute_inverse_propensity_weights(labels, batch.mask)
            if previous_labels is not None:
                changed_fraction = (labels != previous_labels).float().mean()
                if changed_fraction <= GNM_TOLERANCE:
                    break
            previous_labels = labels
        self.state.register_buffer("node_weights", weights, persistent=False)

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        losses = batch.node_losses(model)
        self.node_losses = losses.detach()
        self.weights = self.state.get_buffer("node_weights")
        yield self.weights @ losses

    def _train_copy(self, model: nn.Module, batch: Batch, weights: Tensor, lr: float) -> Tensor:
        """Trains a copy of `model` for `round_epochs`, and returns its [N, num_classes] logits."""
        model = copy.deepcopy(model).train()
        optimizer = torch.optim.Adam(
            model.parameters(), lr, weight_decay=GNM_WEIGHT_DECAY, fused=True
        )
        for _ in range(self.round_epochs):
            optimizer.zero_grad()
            (weights @ batch.node_losses(model)).backward()
            optimizer.step()
        return model.eval()(batch.x, batch.graph).detach()


def compute_inverse_propensity_weights(labels: Tensor, mask: Tensor) -> Tensor:
    """Weights the labeled nodes so that each class has its frequency among all nodes.

    Args:
        labels: [N], the true or imputed class of every node.
        mask: [N] booleans, the labeled nodes.

    Returns:
        [N] weights that sum to 1 over `mask`, and are 0 elsewhere.
    """
    class_counts = torch.bincount(labels)
    labeled_counts = torch.bincount(labels[mask], minlength=len(class_counts)).clamp(min=1)
    weights = (class_counts / labeled_counts)[labels] * mask
    return weights / weights.sum()


@dataclass
class GATDVD(FullBatchMethod):
    """Fan et al. 2022: learns node weights under which the hidden channels are uncorrelated.

    Each step updates the model with fixed weights, and then the weights with a fixed model.

    Args:
        size_weight: the coefficient of the mean squared node weight.
        mean_weight: the coefficient of the squared difference between the mean weight and 1.
    """

    name = "gat-dvd"
    default_model = "gat"

    size_weight: float = tunable(1.0, (0.0, 0.01, 0.1, 1.0, 10.0, 100.0))
    mean_weight: float = tunable(1.0, (0.0, 0.01, 0.1, 1.0, 10.0, 100.0))

    def start(self, full_batch: Batch, sampled: bool = False) -> None:
        super().start(full_batch, sampled)
        # Optimizing the square roots keeps the weights non-negative.
        roots = torch.ones(int(full_batch.mask.sum()), device=full_batch.mask.device)
        self.state.register_parameter("roots", nn.Parameter(roots))

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": self.state.parameters(), "lr": DVD_LR, "weight_decay": 0}]

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        weights = self.state.get_parameter("roots").square()
        losses = batch.node_losses(model)
        loss_weights = torch.zeros_like(losses).masked_scatter(
            batch.mask, weights.detach() / len(weights)
        )
        self.node_losses = losses.detach()
        self.weights = loss_weights / loss_weights.sum()
        yield loss_weights @ losses

        with torch.no_grad():
            output = forward_with_hidden(model, batch.x, batch.graph)
        importance = output.output_weight.detach().var(dim=0)
        yield (
            compute_decorrelation_loss(weights, output.hidden[batch.mask], importance)
            + self.size_weight * weights.square().mean()
            + self.mean_weight * (weights.mean() - 1).square()
        )


def compute_decorrelation_loss(weights: Tensor, hidden: Tensor, importance: Tensor) -> Tensor:
    """Returns the squared norm of `|off-diagonal weighted covariance| @ normalized importance`.

    Args:
        weights: [n] node weights, with a mean near 1.
        hidden: [n, C] hidden states.
        importance: [C], the non-negative importance of each channel.
    """
    weighted_hidden = hidden * (weights / len(weights)).unsqueeze(1)
    second_moment = weighted_hidden.t() @ hidden
    mean = weighted_hidden.sum(dim=0)
    covariance = second_moment - torch.outer(mean, mean)
    off_diagonal = (covariance - covariance.diag().diag()).abs()
    return (off_diagonal @ (importance / importance.sum())).square().sum()
