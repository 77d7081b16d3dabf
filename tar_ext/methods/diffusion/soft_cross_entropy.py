"""Cross-entropy against soft targets, from a softmax that its caller also uses."""

from typing import Any

import torch
from torch import Tensor

from tar_ext.native.huge_pages import allocate_out


class Softmax:
    """The softmax of `logits` [n, C], computed once and outside autograd.

    Autograd's formulas would allocate twice as many [n, C] tensors, which on a CPU costs more than
    the arithmetic.

    Attributes:
        probabilities: [n, C]. `sum_cross_entropy` overwrites it.
    """

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits
        self._log_probabilities = torch.log_softmax(logits.detach(), 1, out=allocate_out(logits))
        self.probabilities = torch.exp(self._log_probabilities, out=allocate_out(logits))

    def sum_cross_entropy(self, targets: Tensor) -> Tensor:
        """Returns the differentiable sum of `-targets * log(probabilities)`. Call it only once.

        A logit of minus infinity excludes its class from that row, so its target is ignored.

        Args:
            targets: [n, K] for the first K classes. They may change before the backward pass.
        """
        num_classes = targets.shape[1]
        log_probabilities = self._log_probabilities[:, :num_classes]
        value = -torch.dot(targets.flatten(), log_probabilities.flatten())
        # Where reading `value` needs no host sync, a finite one saves three passes over [n, K].
        if not value.is_cpu or torch.compiler.is_compiling() or not value.isfinite():
            is_excluded = log_probabilities.isneginf()
            targets = targets.masked_fill(is_excluded, 0)
            log_probabilities = log_probabilities.masked_fill(is_excluded, 0)
            value = -torch.dot(targets.flatten(), log_probabilities.flatten())
        target_mass = targets.sum(dim=1, keepdim=True)
        gradient = self.probabilities.mul_(target_mass)
        gradient[:, :num_classes] -= targets
        return _AttachGradient.apply(self._logits, value, gradient, target_mass)


class _AttachGradient(torch.autograd.Function):
    """Returns `value`, whose derivative is `gradient = softmax(logits) * target_mass - targets`."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, value: Tensor, gradient: Tensor, target_mass: Tensor
    ) -> Tensor:
        ctx.save_for_backward(logits, gradient, target_mass)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None, None]:
        logits, gradient, target_mass = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return torch.mul(gradient, grad_out, out=allocate_out(gradient)), None, None, None
        # For create_graph=True, a term of value 0 adds the dependence on the logits.
        probabilities = logits.softmax(dim=1)
        gradient = gradient + target_mass * (probabilities - probabilities.detach())
        return gradient * grad_out, None, None, None
