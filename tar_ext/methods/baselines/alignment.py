"""Methods that align the distributions of the environments' hidden states."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from tar_ext.methods.base import Batch, tunable
from tar_ext.methods.baselines.risks import MultiEnvMethod
from tar_ext.methods.hooks import forward_with_hidden, infer_hidden_channels


@dataclass
class Coral(MultiEnvMethod):
    """Deep CORAL (Sun and Saenko 2016): aligns the covariances of the hidden states.

    Args:
        strength: the coefficient of the penalty `|C_a - C_b|^2 / (4 d^2)`, averaged over pairs of
            environments, where `C` is the [d, d] covariance of an environment's hidden states.
    """

    name = "coral"

    strength: float = tunable(0.1, (0.0, 0.001, 0.01, 0.1, 1.0))

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        output = forward_with_hidden(model, batch.x, batch.graph)
        hidden = batch.collect(output.hidden)
        loss = batch.shares() @ batch.cross_entropy(output.logits)
        _, env_weights = self._get_env_weights(batch)
        covariances = []
        for weights in env_weights:
            env_hidden = hidden[weights > 0]
            if len(env_hidden) > 1:
                covariances.append(env_hidden.t().cov())
        if len(covariances) > 1:
            # The mean squared difference over all pairs is twice the variance.
            loss = loss + self.strength * torch.stack(covariances).var(dim=0).mean() / 2
        yield loss


@dataclass
class DANN(MultiEnvMethod):
    """Domain-adversarial training (Ganin et al. 2016).

    A linear critic predicts the environment from the hidden states. The model receives the
    critic's gradient reversed and scaled by `tanh(5 * progress)`.

    Args:
        strength: the coefficient of the critic's cross-entropy.
    """

    name = "dann"

    strength: float = tunable(0.1, (0.0, 0.001, 0.01, 0.1, 1.0))

    def attach(self, model: nn.Module, batch: Batch) -> None:
        critic = nn.Linear(infer_hidden_channels(model, batch), self._num_train_envs)
        self.state["critic"] = critic.to(batch.mask.device)

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        output = forward_with_hidden(model, batch.x, batch.graph)
        hidden = _reverse_gradient(batch.collect(output.hidden), math.tanh(5 * batch.progress))
        critic_losses = functional.cross_entropy(
            self.state["critic"](hidden), batch.env_id, reduction="none", ignore_index=-1
        )
        yield batch.shares() @ (batch.cross_entropy(output.logits) + self.strength * critic_losses)


def _reverse_gradient(values: Tensor, scale: float) -> Tensor:
    """Returns `values`, with a gradient that is multiplied by `-scale`."""
    return values.detach() - scale * (values - values.detach())
