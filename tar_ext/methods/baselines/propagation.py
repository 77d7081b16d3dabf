"""Label propagation at inference."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tar_ext import checks
from tar_ext.methods.base import ERM, Batch, tunable
from tar_ext.ops.diffusion import MAX_HOPS, diffuse


@dataclass
class Propagation(ERM):
    """ERM with smoothed predictions: the second step of Correct and Smooth (Huang et al. 2021).

    `p0` is the model's softmax, with each training node set to its label. Each hop computes
    `p = (1 - teleport) * P @ p + teleport * p0`, where `P` is the random walk with self loops.

    Args:
        hops: the number of hops. 0 is ERM.
        teleport: the weight of `p0` in each hop, from 0 to 1.
    """

    name = "propagation"
    reads_unlabeled_nodes = True

    hops: int = tunable(4, (0, 2, 4, 10, 30))
    teleport: float = tunable(0.3, (0.1, 0.2, 0.3, 0.5))

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_int("hops", self.hops, MAX_HOPS)
        checks.check_float("teleport", self.teleport, 1)

    def postprocess_logits(self, logits: Tensor, full_batch: Batch) -> Tensor:
        if self.hops == 0:
            return logits
        labels = functional.one_hot(full_batch.y.clamp(min=0), logits.shape[1])
        softmax = logits.to(labels.device).softmax(dim=1)
        initial = torch.where(full_batch.mask.unsqueeze(1), labels, softmax)
        smoothed = diffuse(initial, full_batch.graph, self.hops, self.teleport)
        return smoothed.clamp(min=torch.finfo(smoothed.dtype).tiny).log().to(logits.device)
