"""Mini-batches of triples for Bayesian personalized ranking (BPR)."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class TripleBatch:
    """The input of one training step of a recommender.

    Attributes:
        triples: [3, B], the indices of the users, their positive items and their negative items.
    """

    triples: Tensor

    @property
    def users(self) -> Tensor:
        """[B], the user of each triple."""
        return self.triples[0]

    def create_uniform_weights(self) -> Tensor:
        """Returns [B] equal weights that sum to 1."""
        return torch.ones(len(self.users), device=self.users.device) / len(self.users)


def sample_epoch_batches(
    sample_triples: Callable[[int], Tensor], num_triples: int, batch_size: int
) -> Iterator[TripleBatch]:
    """Samples an epoch's triples in one call, and splits them into batches of nearly equal size.

    Args:
        sample_triples: the result of `tar_ext.ranking.triple_sampler`.
        num_triples: the number of triples in the epoch.
        batch_size: the maximum number of triples in a batch.
    """
    num_batches = math.ceil(num_triples / batch_size)
    for triples in sample_triples(num_triples).tensor_split(num_batches, dim=1):
        yield TripleBatch(triples)
