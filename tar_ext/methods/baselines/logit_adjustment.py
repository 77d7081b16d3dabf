"""Logit adjustment for imbalanced training labels."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from tar_ext.methods.base import Batch, Method, tunable


@dataclass
class LogitAdjustment(Method):
    """Menon et al. 2021: trains on `logits + temperature * log(prior)`, and predicts from `logits`.

    The prior is the class distribution of the training nodes. A class without a training node
    counts as having one, so that its logit still receives a gradient.

    Args:
        temperature: the coefficient of the log prior. 1 targets balanced accuracy, and 0 is ERM.
    """

    name = "logit-adjustment"

    temperature: float = tunable(1.0, (0.0, 0.25, 0.5, 1.0, 1.5, 2.0))

    def start(self, full_batch: Batch, sampled: bool = False) -> None:
        labels = full_batch.y[full_batch.mask]
        class_counts = labels.bincount(minlength=full_batch.num_classes).clamp(min=1)
        log_prior = (class_counts / class_counts.sum()).log()
        self.state.register_buffer("log_prior", log_prior, persistent=False)

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        logits = model(batch.x, batch.graph)
        offsets = self.temperature * self.state.get_buffer("log_prior").to(logits.device)
        yield (batch.shares() * batch.cross_entropy(logits + offsets)).sum()
