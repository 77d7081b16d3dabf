"""Self-training on confident pseudo-labels."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from tar_ext import checks
from tar_ext.methods.base import Batch, FullBatchMethod, tunable

REFRESH_EPOCHS = 10


@dataclass
class SelfTraining(FullBatchMethod):
    """Adds the cross-entropy of confident predictions outside the training mask (Lee 2013).

    After the warm-up, the model predicts the pseudo-labels in evaluation mode, and replaces all of
    them every `REFRESH_EPOCHS` epochs.

    Args:
        threshold: the minimum softmax probability of a pseudo-label, from 0 to 1.
        weight: the coefficient of the pseudo-labels' mean loss. 0 is ERM.
        warmup_epochs: the number of initial epochs without pseudo-labels.
        balance: whether each predicted class has the same total weight in that mean.
    """

    name = "self-training"
    reads_unlabeled_nodes = True

    threshold: float = tunable(0.9, (0.5, 0.7, 0.9, 0.99))
    weight: float = tunable(1.0, (0.0, 0.3, 1.0, 3.0))
    warmup_epochs: int = tunable(30, (10, 30, 60))
    balance: bool = tunable(False, (False, True))

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_float("threshold", self.threshold, 1)

    def start(self, full_batch: Batch, sampled: bool = False) -> None:
        super().start(full_batch, sampled)
        self.state.register_buffer("pseudo_labels", torch.zeros_like(full_batch.y))
        self.state.register_buffer("pseudo_weights", torch.zeros_like(full_batch.shares()))

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        epochs_after_warmup = batch.epoch - 1 - self.warmup_epochs
        if epochs_after_warmup >= 0 and epochs_after_warmup % REFRESH_EPOCHS == 0:
            self._update_pseudo_labels(model, batch)
        labels = torch.where(batch.mask, batch.y, self.state.get_buffer("pseudo_labels"))
        losses = functional.cross_entropy(model(batch.x, batch.graph), labels, reduction="none")
        weights = batch.shares() + self.weight * self.state.get_buffer("pseudo_weights")
        yield (weights * losses).sum()

    @torch.no_grad()
    def _update_pseudo_labels(self, model: nn.Module, batch: Batch) -> None:
        was_training = model.training
        confidence, labels = model.eval()(batch.x, batch.graph).softmax(dim=1).max(dim=1)
        model.train(was_training)
        weights = ((confidence >= self.threshold) & ~batch.mask).float()
        if self.balance:
            class_counts = weights.new_zeros(batch.num_classes).index_add_(0, labels, weights)
            weights /= class_counts[labels].clamp(min=1)
        self.state.get_buffer("pseudo_labels").copy_(labels)
        self.state.get_buffer("pseudo_weights").copy_(functional.normalize(weights, p=1, dim=0))
