"""The stable recommender on PyG's `MessagePassing`, with the same algebraic optimizations."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import MessagePassing

NUM_CONSTRUCTED_ENVS = 3
PENALTY = 1e-5


class _WeightedSum(MessagePassing):
    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x, edge_weight=edge_weight)

    def message(self, x_j: Tensor, edge_weight: Tensor) -> Tensor:
        return edge_weight.unsqueeze(1) * x_j


class PygStableRecommender(nn.Module):
    """The equivalent of `tar_ext.models.StableRecommender` with its training losses.

    Unlike tar_ext, it does not recompute the attention to stop the local term's gradient from
    reaching the embeddings, so it does less work. `of_sum` and `of_product` are named as in that
    model's `state_dict`.
    """

    edge_index: Tensor
    edge_norm: Tensor

    def __init__(
        self,
        interactions: Tensor,
        num_users: int,
        num_items: int,
        hidden_channels: int,
        num_layers: int,
    ) -> None:
        super().__init__()
        self.num_users = num_users
        self.num_layers = num_layers
        self.conv = _WeightedSum()
        self.embedding = nn.Parameter(0.02 * torch.randn(num_users + num_items, hidden_channels))
        self.of_sum = nn.ModuleList()
        self.of_product = nn.ModuleList()
        for _ in range(num_layers):
            self.of_sum.append(nn.Linear(hidden_channels, hidden_channels, bias=False))
            self.of_product.append(nn.Linear(hidden_channels, hidden_channels, bias=False))
        self.observed_att = nn.Parameter(0.1 * torch.randn(hidden_channels, 2))
        self.env_att = nn.Parameter(0.1 * torch.randn(NUM_CONSTRUCTED_ENVS, hidden_channels, 2))

        user_to_item = torch.stack([interactions[0], interactions[1] + num_users])
        edge_index = torch.cat([user_to_item, user_to_item.flip(0)], dim=1)
        edge_index = edge_index[:, edge_index[1].argsort()]
        degree = torch.bincount(edge_index[1])
        self.register_buffer("edge_index", edge_index)
        self.register_buffer("edge_norm", degree[edge_index].prod(dim=0).rsqrt())

    def forward(self, triples: Tensor, att: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each triple's loss and each edge's attention weight."""
        nodes = torch.cat([triples[0], triples[1:].flatten() + self.num_users])
        x: Tensor = self.embedding
        projections = x @ att
        logits = torch.cat([projections[: self.num_users, 0], projections[self.num_users :, 1]])
        src, dst = self.edge_index
        alpha = (logits.index_select(0, src) + logits.index_select(0, dst)).sigmoid()
        edge_weight = alpha * self.edge_norm

        outputs = [x.index_select(0, nodes)]
        for layer in range(self.num_layers):
            aggregated = self.conv(x, self.edge_index, edge_weight)
            is_last = layer == self.num_layers - 1
            if is_last:
                x = x.index_select(0, nodes)
                aggregated = aggregated.index_select(0, nodes)
            x = self.of_sum[layer](aggregated + x).add_(self.of_product[layer](aggregated * x))
            x = functional.dropout(functional.leaky_relu_(x, 0.2), 0.1, self.training)
            outputs.append(functional.normalize(x if is_last else x.index_select(0, nodes), dim=1))

        vectors = torch.cat(outputs, dim=1).view(3, triples.shape[1], -1)
        user, positive, negative = vectors
        bpr_losses = functional.softplus((user * (negative - positive)).sum(dim=1))
        return bpr_losses + PENALTY / 2 * vectors.square().sum(dim=(0, 2)), alpha

    def compute_losses(self, triples: Tensor, environments: Tensor) -> Iterator[Tensor]:
        """Yields the three losses of one iteration, for [3, B] triples and [K, B] environments."""
        risks, _ = self._run_constructed_envs(triples, environments, train_shared=False)
        yield risks.sum()

        risks, alphas = self._run_constructed_envs(triples, environments, train_shared=True)
        observed_losses, observed_alpha = self(triples, self.observed_att)
        local_term = sum(functional.mse_loss(observed_alpha, alpha.detach()) for alpha in alphas)
        yield risks.std() + observed_losses.mean() + local_term

        risks, _ = self._run_constructed_envs(triples, environments, train_shared=False)
        yield risks.std()

    def _run_constructed_envs(
        self, triples: Tensor, environments: Tensor, train_shared: bool
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Unfreezes either the shared parameters or `env_att`. Returns risks and attention."""
        self.requires_grad_(train_shared)
        self.env_att.requires_grad_(not train_shared)
        losses, alphas = zip(*(self(triples, att) for att in self.env_att), strict=True)
        risks = (torch.stack(losses) * environments).sum(dim=1) / environments.sum(dim=1)
        return risks, alphas
