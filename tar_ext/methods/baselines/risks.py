"""Methods that aggregate per-node or per-environment losses by a function other than the mean."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from tar_ext.errors import InputError
from tar_ext.methods.base import MAX_FLOAT_OPTION, Batch, Method, tunable


@dataclass
class MultiEnvMethod(Method):
    """Base class of methods that compare the training environments in `env_id`."""

    min_train_envs: ClassVar[int] = 2

    def start(self, full_batch: Batch, sampled: bool = False) -> None:
        self._num_train_envs = int(full_batch.env_id.max()) + 1
        if self._num_train_envs < self.min_train_envs:
            raise InputError(
                f"method {self.name!r} requires at least {self.min_train_envs} training "
                f"environments, but env_id has {self._num_train_envs} distinct value in train_mask"
            )

    def _get_env_weights(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Finds the K environments that have nodes in `batch`.

        Returns:
            env_ids: [K], their indices.
            env_weights: [K, M], rows that average the losses of each environment.
        """
        env_ids = torch.arange(self._num_train_envs, device=batch.env_id.device)
        env_weights = (batch.env_id == env_ids.unsqueeze(1)) * batch.shares()
        is_present = env_weights.any(dim=1)
        return env_ids[is_present], functional.normalize(env_weights[is_present], p=1)


@dataclass
class IRM(MultiEnvMethod):
    """IRMv1 (Arjovsky et al. 2019): rescaling the logits should reduce no environment's loss.

    Args:
        strength: the coefficient of the penalty, which is the squared derivative of an
            environment's loss with respect to the logit scale, averaged over the environments.
    """

    name = "irm"

    strength: float = tunable(1.0, (0.0, 0.1, 1.0, 10.0, 100.0))

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        logits = model(batch.x, batch.graph)
        # The derivative of cross_entropy(scale * logits) at scale = 1, in closed form.
        target_logits = logits.gather(1, batch.targets.clamp(min=0).unsqueeze(1)).squeeze(1)
        scale_gradients = batch.collect((logits.softmax(dim=1) * logits).sum(dim=1) - target_logits)
        _, env_weights = self._get_env_weights(batch)
        penalty = (env_weights @ scale_gradients).square().mean()
        yield batch.shares() @ batch.cross_entropy(logits) + self.strength * penalty


@dataclass
class VREx(MultiEnvMethod):
    """Variance risk extrapolation (Krueger et al. 2021).

    Args:
        strength: the coefficient of the variance of the environments' mean losses.
    """

    name = "vrex"

    strength: float = tunable(10.0, (0.0, 1.0, 10.0, 100.0, 1000.0))

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        losses = batch.node_losses(model)
        _, env_weights = self._get_env_weights(batch)
        risks = env_weights @ losses
        loss = batch.shares() @ losses
        if len(risks) > 1:
            loss = loss + self.strength * risks.var()
        yield loss


@dataclass
class GroupDRO(MultiEnvMethod):
    """Group distributionally robust optimization (Sagawa et al. 2020).

    Args:
        rate: the step size of the environment weights. Each step multiplies a weight by
            `exp(rate * loss)`, where `loss` is the environment's mean loss.
        memory: whether the weights accumulate over steps. If false, they depend only on the
            current losses, as in the GOOD benchmark.
    """

    name = "groupdro"

    rate: float = tunable(0.01, (0.0, 0.001, 0.01, 0.1))
    memory: bool = tunable(True, (True, False))

    def start(self, full_batch: Batch, sampled: bool = False) -> None:
        super().start(full_batch, sampled)
        self.state.register_buffer("log_weights", torch.zeros(self._num_train_envs))

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        yield self._compute_robust_loss(batch.node_losses(model), batch)

    def _compute_robust_loss(self, losses: Tensor, batch: Batch) -> Tensor:
        """Updates the environment weights, and returns the weighted mean of the [M] `losses`."""
        env_ids, env_weights = self._get_env_weights(batch)
        risks = env_weights @ losses
        log_weights = self.state.get_buffer("log_weights")
        env_ids = env_ids.to(log_weights.device)
        if not self.memory:
            log_weights.zero_()
        log_weights.index_add_(0, env_ids, risks.detach().to(log_weights), alpha=self.rate)
        return log_weights[env_ids].to(risks).softmax(dim=0) @ risks


@dataclass
class KLDRO(Method):
    """KL distributionally robust optimization (Hu and Hong 2013), in its penalized form.

    Args:
        temperature: the node weights are `softmax(loss / temperature)`, so lower values concentrate
            the weight on the largest losses.
    """

    name = "kl-dro"

    temperature: float = tunable(
        1.0, (0.1, 0.3, 1.0, 3.0, 10.0, MAX_FLOAT_OPTION), off=MAX_FLOAT_OPTION
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature == 0:
            raise InputError("temperature is 0; pass a number above 0")
        self._reports_weights = True

    def start(self, full_batch: Batch, sampled: bool = False) -> None:
        # A mini-batch's softmax does not define weights for the full graph.
        self._reports_weights = not sampled

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        losses = batch.node_losses(model)
        weights = (losses.detach() / self.temperature + batch.shares().log()).softmax(dim=0)
        if self._reports_weights:
            self.node_losses = losses.detach()
            self.weights = weights
        yield weights @ losses
