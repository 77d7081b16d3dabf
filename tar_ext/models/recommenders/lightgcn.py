"""LightGCN (He et al. 2020)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tar_ext.models.recommenders.base import Recommender


class LightGCN(Recommender):
    """The output is the mean of the embeddings propagated 0 to `layers` times.

    The L2 term applies to the embeddings. The arguments are those of `Recommender`.
    """

    default_penalty = 1e-4

    def __init__(
        self,
        interactions: Tensor,
        num_users: int,
        num_items: int,
        hidden: int = 64,
        layers: int = 3,
        penalty: float | None = None,
    ) -> None:
        super().__init__(interactions, num_users, num_items, hidden, layers, penalty)
        nn.init.normal_(self.embedding, std=0.1)

    def _compute_vectors(self, nodes: Tensor, env: int) -> Tensor:
        layer_sum = _SelfAdjointMap.apply(self.embedding, self._sum_adjacency_powers)
        return layer_sum.index_select(0, nodes) / (self.num_layers + 1)

    def _get_penalized_vectors(self, nodes: Tensor, vectors: Tensor) -> Tensor:
        return self.embedding.index_select(0, nodes)

    def _sum_adjacency_powers(self, x: Tensor) -> Tensor:
        """Computes `(I + A + ... + A^layers) x` by Horner's rule."""
        edge_weight = self._get_symmetric_edge_weight()
        out = x
        for _ in range(self.num_layers):
            out = self._propagate(out, edge_weight).add_(x)
        return out


class _SelfAdjointMap(torch.autograd.Function):
    """Applies a symmetric linear map. Its backward pass is the same map, and saves no tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, linear_map: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.linear_map = linear_map
        return linear_map(x)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        return ctx.linear_map(grad_out), None
