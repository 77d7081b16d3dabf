"""Diffusion as a `Method` of the trainer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

from tar_ext import checks
from tar_ext.methods.base import Batch, Method, tunable
from tar_ext.methods.diffusion.loss import DEFAULT_TARGET_WEIGHT, DiffusionLoss
from tar_ext.methods.diffusion.reweighter import DEFAULT_ASCENT_RATE, DEFAULT_COVERAGE
from tar_ext.methods.loss_memory import DEFAULT_REFRESH
from tar_ext.methods.reweighting import CachedReweighter, compute_weighted_sum


@dataclass
class Diffusion(Method):
    """Trains with `DiffusionLoss`.

    Args:
        coverage: the exponent of the inverse label density, from 0 to 1. 0 disables it.
        ascent_rate: the step size of the regional ascent, from 0 to 1. 0 disables it.
        target_weight: the coefficient of the unlabeled nodes' term. 0 disables it.
        refresh: with a sampler, the number of mini-batches per step of the ascent.
    """

    name = "diffusion"
    reads_unlabeled_nodes = True

    coverage: float = tunable(DEFAULT_COVERAGE, (0.0, 0.5, 1.0))
    ascent_rate: float = tunable(DEFAULT_ASCENT_RATE, (0.0, DEFAULT_ASCENT_RATE))
    target_weight: float = tunable(DEFAULT_TARGET_WEIGHT, (0.0, 0.5, 1.0))
    refresh: int = DEFAULT_REFRESH

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_float("coverage", self.coverage, 1)
        checks.check_float("ascent_rate", self.ascent_rate, 1)
        checks.check_int("refresh", self.refresh, checks.MAX_SIZE, min_value=1)

    def start(self, full_batch: Batch, sampled: bool = False) -> None:
        self._is_sampled = sampled
        self.state["criterion"] = DiffusionLoss(
            full_batch.graph,
            full_batch.y,
            full_batch.mask,
            coverage=self.coverage,
            ascent_rate=self.ascent_rate,
            target_weight=self.target_weight,
            refresh=self.refresh,
        )

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        criterion = cast(DiffusionLoss, self.state["criterion"])
        logits = model(batch.x, batch.graph)
        if self._is_sampled:
            # The sampler selects the training nodes and corrects for their probabilities. Every
            # unlabeled node of the subgraph has a target.
            losses = batch.cross_entropy(logits)
            weights = CachedReweighter(criterion.reweighter).compute_weights(losses, batch)
            all_logits, n_id = batch.collect_all(logits)
            loss = compute_weighted_sum(weights, losses) + criterion.target_loss(all_logits, n_id)
        else:
            loss = criterion(logits)
        self.node_losses = criterion.reweighter.losses
        self.weights = criterion.reweighter.weights
        yield loss
