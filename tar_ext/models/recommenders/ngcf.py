"""Neural graph collaborative filtering (Wang et al. 2019)."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from tar_ext.graph import Topology
from tar_ext.models.recommenders.base import Recommender, compute_degree
from tar_ext.nn import dropout


class NGCF(Recommender):
    """NGCF with the aggregation of its PyTorch version: the mean over a node and its neighbors.

    The output concatenates the embedding and each layer's normalized output, so it has
    `(layers + 1) * hidden` channels. The other arguments are those of `Recommender`.

    Args:
        dropout: the dropout probability of each layer's output and of the edges.

    Attributes:
        of_sum: per layer, the linear map of the aggregated vector.
        of_product: per layer, the linear map of its elementwise product with the node's vector.
    """

    use_bias: ClassVar[bool] = True
    add_self_loops: ClassVar[bool] = True

    def __init__(
        self,
        interactions: Tensor,
        num_users: int,
        num_items: int,
        hidden: int = 64,
        layers: int = 3,
        penalty: float | None = None,
        *,
        dropout: float = 0.1,
    ) -> None:
        super().__init__(interactions, num_users, num_items, hidden, layers, penalty)
        self.dropout = dropout
        # These attribute names are keys of stored checkpoints.
        self.of_sum = nn.ModuleList(nn.Linear(hidden, hidden, self.use_bias) for _ in range(layers))
        self.of_product = nn.ModuleList(
            nn.Linear(hidden, hidden, self.use_bias) for _ in range(layers)
        )
        for linear in (*self.of_sum, *self.of_product):
            nn.init.xavier_uniform_(linear.weight)

    def _compute_vectors(self, nodes: Tensor, env: int) -> Tensor:
        x: Tensor = self.embedding
        edge_weight = self._compute_edge_weight(env)
        selected_x = x.index_select(0, nodes)
        outputs = [selected_x]
        for layer in range(self.num_layers):
            aggregated = self._propagate(x, edge_weight, self.add_self_loops)
            if layer < self.num_layers - 1:
                x = self._update_nodes(layer, x, aggregated)
                selected_x = x.index_select(0, nodes)
            else:
                # The last layer's output is required only at `nodes`.
                aggregated = aggregated.index_select(0, nodes)
                selected_x = self._update_nodes(layer, selected_x, aggregated)
            outputs.append(functional.normalize(selected_x, dim=1))
        return torch.cat(outputs, dim=1)

    def _update_nodes(self, layer: int, x: Tensor, aggregated: Tensor) -> Tensor:
        # Without self loops, `aggregated` lacks the node's message to itself.
        out = self.of_sum[layer](aggregated if self.add_self_loops else aggregated + x)
        # `x` is constant over a node's incoming edges, so it factors out of the sum of products.
        out = out.add_(self.of_product[layer](aggregated * x))
        return dropout(functional.leaky_relu_(out, 0.2), self.dropout, self.training)

    def _compute_edge_weight(self, env: int) -> Tensor:
        """Returns [2T + N, 1] weights if `add_self_loops`, and otherwise [2T, 1]."""
        topology = self.graph.topology
        edge_weight = topology.get_cached(_compute_mean_edge_weight, self.embedding.dtype)
        return dropout(edge_weight, self.dropout, self.training)


def _compute_mean_edge_weight(topology: Topology, dtype: torch.dtype) -> Tensor:
    """Returns `1 / (degree[dst] + 1)` for each edge, and then for each self loop."""
    node_weight = 1 / (compute_degree(topology, dtype) + 1)
    return torch.cat([node_weight[topology.edge_index[1]], node_weight]).unsqueeze(1)
