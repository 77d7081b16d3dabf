"""Reweighters, which compute the loss weights of a `Batch` on behalf of a method.

A method selects its reweighter in `start`, so its `losses` is the same for full batches and for
mini-batches.
"""

from abc import ABC, abstractmethod
from typing import Protocol

import torch
from torch import Tensor

from tar_ext.graph import Graph
from tar_ext.methods.base import Batch
from tar_ext.methods.loss_memory import LossMemory

OBSERVED_ENV = 0


class GraphReweight(Protocol):
    """Maps the [N] losses of a graph's nodes to [N] weights that sum to 1 over `mask`."""

    def __call__(self, losses: Tensor, graph: Graph, mask: Tensor | None) -> Tensor: ...


class EnvReweight(Protocol):
    """Maps the [M] losses of environment `env` to [M] weights that sum to 1 over its `mask`."""

    def __call__(self, losses: Tensor, mask: Tensor, env: int) -> Tensor: ...


class Reweighter(ABC):
    """Computes detached loss weights for batches.

    Attributes:
        node_losses: the latest loss of each node of the full graph, or None.
        weights: the latest weight of each node of the full graph, or None.
    """

    def __init__(self) -> None:
        self.node_losses: Tensor | None = None
        self.weights: Tensor | None = None

    @abstractmethod
    def compute_weights(self, losses: Tensor, batch: Batch) -> Tensor:
        """Returns the [M] weights of the [M] `losses`, and records the losses."""

    @abstractmethod
    def create_env_reweight(self, batch: Batch) -> EnvReweight:
        """Returns the weight function for one stable learning iteration on `batch`.

        The function records only the losses of `OBSERVED_ENV`.
        """


class UniformReweighter(Reweighter):
    """Gives every training node the same weight, corrected for the sampler's bias."""

    def compute_weights(self, losses: Tensor, batch: Batch) -> Tensor:
        return batch.shares()

    def create_env_reweight(self, batch: Batch) -> EnvReweight:
        weights = batch.shares()
        return lambda losses, mask, env: _normalize_over_mask(weights, mask)


class FullBatchReweighter(Reweighter):
    """Computes the weights from the current losses, on the batch's graph.

    Args:
        reweight: the weight function, such as the flow.
    """

    def __init__(self, reweight: GraphReweight) -> None:
        super().__init__()
        self.reweight = reweight

    def compute_weights(self, losses: Tensor, batch: Batch) -> Tensor:
        self.weights = self.reweight(losses, batch.graph, batch.mask)
        self.node_losses = losses.detach()
        return self.weights

    def create_env_reweight(self, batch: Batch) -> EnvReweight:
        def reweight_env(losses: Tensor, mask: Tensor, env: int) -> Tensor:
            if env == OBSERVED_ENV:
                return self.compute_weights(losses, batch)
            return self.reweight(losses, batch.graph, mask)

        return reweight_env


class CachedReweighter(Reweighter):
    """Looks up a mini-batch's weights in a `LossMemory`, before it records the batch's losses.

    In stable learning, all environments use the weights of the observed environment's losses.

    Args:
        memory: the loss memory. Register it in the method's `state`, so that checkpoints store it.
    """

    def __init__(self, memory: LossMemory) -> None:
        super().__init__()
        self.memory = memory

    def compute_weights(self, losses: Tensor, batch: Batch) -> Tensor:
        weights = self._lookup_weights(batch)
        self._record_losses(losses, batch)
        return weights

    def create_env_reweight(self, batch: Batch) -> EnvReweight:
        # One lookup serves the iteration, since recording may refresh the weights midway.
        weights = self._lookup_weights(batch)

        def reweight_env(losses: Tensor, mask: Tensor, env: int) -> Tensor:
            if env == OBSERVED_ENV:
                self._record_losses(losses, batch)
            return _normalize_over_mask(weights, mask)

        return reweight_env

    def _lookup_weights(self, batch: Batch) -> Tensor:
        assert batch.n_id is not None
        return batch.shares() * self.memory.lookup(batch.n_id)

    def _record_losses(self, losses: Tensor, batch: Batch) -> None:
        assert batch.n_id is not None
        self.memory.record(losses, batch.n_id)
        self.node_losses = self.memory.losses
        self.weights = self.memory.weights


def compute_weighted_sum(weights: Tensor, node_losses: Tensor) -> Tensor:
    """Returns the sum of `weights * node_losses`. A NaN loss with weight 0 contributes 0."""
    return (weights * torch.where(weights == 0, 0, node_losses)).sum()


def _normalize_over_mask(weights: Tensor, mask: Tensor) -> Tensor:
    masked_weights = weights * mask
    return masked_weights / masked_weights.sum()
