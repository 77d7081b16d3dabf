"""The recommender of Zhang et al., "Stable Prediction on Graphs", equations 17 to 21."""

import torch
from torch import Tensor, nn

from tar_ext.graph import Adjacency, Graph
from tar_ext.models.recommenders.ngcf import NGCF
from tar_ext.nn.environments import EnvAttention
from tar_ext.ops.attention import AttentionLogits, compute_edge_attention


class StableRecommender(NGCF):
    """NGCF with a sigmoid attention weight per interaction and environment, shared by all layers.

    The other arguments are those of `Recommender`.

    Args:
        dropout: the dropout probability of each layer's output. Edges are not dropped.
        num_envs: the number of environments, including the observed environment 0.
    """

    use_bias = False
    add_self_loops = False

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
        num_envs: int = 1,
    ) -> None:
        super().__init__(
            interactions, num_users, num_items, hidden, layers, penalty, dropout=dropout
        )
        # This attribute name is a key of stored checkpoints.
        self.importance = InteractionAttention(hidden, num_users, num_envs)

    def _compute_edge_weight(self, env: int) -> Tensor:
        alpha = self.importance(self.embedding, self.graph, env)
        return alpha * self._get_symmetric_edge_weight()


class InteractionAttention(EnvAttention):
    """Computes `sigmoid(att . [user || item])` for both directions of each interaction.

    Attributes:
        att: [1, channels, 2], environment 0's vector, with the user half in column 0 and the item
            half in column 1.
        env_att: [num_envs - 1, channels, 2], the other environments' vectors, or None.
    """

    def __init__(self, channels: int, num_users: int, num_envs: int) -> None:
        super().__init__(num_envs)
        self.num_users = num_users
        self.att = _create_attention_vectors(1, channels)
        self.env_att = _create_attention_vectors(num_envs - 1, channels) if num_envs > 1 else None

    def constructed_parameters(self) -> list[nn.Parameter]:
        return [] if self.env_att is None else [self.env_att]

    def forward(self, embedding: Tensor, graph: Graph, env: int) -> Tensor:
        """Returns the [2T, 1] attention weights, for `embedding` of shape [N, channels]."""
        return self._compute_and_cache_attention((embedding, graph), env)

    def _compute_attention(
        self, inputs: tuple[Tensor, Graph], env: int, detach_inputs: bool
    ) -> Tensor:
        embedding, graph = inputs
        if detach_inputs:
            embedding = embedding.detach()
        att = self.att[0] if env == 0 or self.env_att is None else self.env_att[env - 1]
        projections = embedding @ att
        user_logits = projections[: self.num_users, :1]
        item_logits = projections[self.num_users :, 1:]
        node_logits = torch.cat([user_logits, item_logits])
        logits = AttentionLogits(node_logits, node_logits, use_sigmoid=True)
        return compute_edge_attention(Adjacency.from_graph(graph), logits)


def _create_attention_vectors(count: int, channels: int) -> nn.Parameter:
    """Uses the Glorot initialization of a linear map from `2 * channels` inputs to 1 output."""
    bound = (6 / (2 * channels + 1)) ** 0.5
    return nn.Parameter(torch.empty(count, channels, 2).uniform_(-bound, bound))
