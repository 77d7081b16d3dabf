"""The embeddings, the interaction graph and the BPR loss that all recommenders share."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from tar_ext import checks
from tar_ext.graph import Adjacency, Graph, Topology
from tar_ext.ops.spmm import spmm


class Recommender(nn.Module, ABC):
    """A model that scores a user and an item by the inner product of their output vectors.

    Args:
        interactions: [2, T] distinct pairs of a user index and an item index, both from 0.
        num_users: the number of users.
        num_items: the number of items.
        hidden: the number of channels of an embedding.
        layers: the number of propagation layers.
        penalty: the coefficient of the L2 term of the loss, by default `default_penalty`.

    Attributes:
        embedding: [num_users + num_items, hidden]. Item i is node `num_users + i`.
    """

    default_penalty: ClassVar[float] = 1e-5
    interactions: Tensor

    def __init__(
        self,
        interactions: Tensor,
        num_users: int,
        num_items: int,
        hidden: int = 64,
        layers: int = 3,
        penalty: float | None = None,
    ) -> None:
        super().__init__()
        checks.check_edge_index(interactions)
        checks.check_node_indices("interactions[0]", interactions[0], num_users)
        checks.check_node_indices("interactions[1]", interactions[1], num_items)
        self.num_users = num_users
        self.num_items = num_items
        self.num_layers = layers
        self.penalty = self.default_penalty if penalty is None else penalty
        self.embedding = nn.Parameter(torch.empty(num_users + num_items, hidden))
        nn.init.xavier_uniform_(self.embedding.data[:num_users])
        nn.init.xavier_uniform_(self.embedding.data[num_users:])
        self.register_buffer("interactions", interactions.clone())
        self._graph: Graph | None = None
        self.register_load_state_dict_post_hook(_clear_cached_graph)

    @property
    def graph(self) -> Graph:
        """The bipartite graph, with 2T edges: each interaction in both directions."""
        if self._graph is None or self._graph.device != self.interactions.device:
            users, items = self.interactions
            user_to_item = torch.stack([users, items + self.num_users])
            edge_index = torch.cat([user_to_item, user_to_item.flip(0)], dim=1)
            # With edges sorted by target, the kernel reads their weights sequentially.
            perm = edge_index[1].argsort(stable=True)
            self._graph = Graph(edge_index[:, perm], len(self.embedding))
        return self._graph

    def forward(self, triples: Tensor, env: int = 0) -> Tensor:
        """Computes the Bayesian personalized ranking (BPR) loss of each triple.

        Args:
            triples: [3, B], the indices of the users, positive items and negative items.
            env: the environment whose attention vector to use, for a model that has attention.

        Returns:
            [B] losses, each including the L2 term of its three nodes.
        """
        triple_nodes = torch.cat([triples[0], triples[1:].flatten() + self.num_users])
        nodes, inverse_index = _find_unique_nodes(triple_nodes, len(self.embedding))
        inverse_index = inverse_index.view(3, -1)
        vectors = self._compute_vectors(nodes, env)
        squared_norms = self._get_penalized_vectors(nodes, vectors).square().sum(dim=1)
        l2_term = squared_norms[inverse_index].sum(dim=0)
        # `embedding_bag` computes negative - positive without gathering either operand.
        signs = vectors.new_tensor([-1, 1]).expand(triples.shape[1], 2)
        item_difference = functional.embedding_bag(
            inverse_index[1:].t(), vectors, mode="sum", per_sample_weights=signs
        )
        user_vectors = vectors.index_select(0, inverse_index[0])
        score_difference = torch.linalg.vecdot(user_vectors, item_difference)
        return functional.softplus(score_difference) + self.penalty / 2 * l2_term

    def vectors(self) -> tuple[Tensor, Tensor]:
        """Returns the output vectors of all users, [num_users, D], and items, [num_items, D]."""
        nodes = torch.arange(len(self.embedding), device=self.embedding.device)
        vectors = self._compute_vectors(nodes, env=0)
        return vectors[: self.num_users], vectors[self.num_users :]

    @abstractmethod
    def _compute_vectors(self, nodes: Tensor, env: int) -> Tensor:
        """Returns the output vectors [n, D] of the [n] `nodes`."""

    def _get_penalized_vectors(self, nodes: Tensor, vectors: Tensor) -> Tensor:
        """Returns the vectors that enter the L2 term, given the output `vectors` of `nodes`."""
        return vectors

    def _propagate(self, x: Tensor, edge_weight: Tensor, add_self_loops: bool = False) -> Tensor:
        """Multiplies `x` [N, D] by the adjacency matrix with `edge_weight` [2T (+ N), 1]."""
        adjacency = Adjacency.from_graph(self.graph, add_self_loops)
        return spmm(adjacency, edge_weight, x.unsqueeze(1)).squeeze(1)

    def _get_symmetric_edge_weight(self) -> Tensor:
        """Returns [2T, 1] cached weights `1 / sqrt(degree[src] * degree[dst])`."""
        return self.graph.topology.get_cached(_compute_symmetric_edge_weight, self.embedding.dtype)


def compute_degree(topology: Topology, dtype: torch.dtype) -> Tensor:
    """Returns the [N] in-degrees."""
    return torch.bincount(topology.edge_index[1], minlength=topology.num_nodes).to(dtype)


def _compute_symmetric_edge_weight(topology: Topology, dtype: torch.dtype) -> Tensor:
    return compute_degree(topology, dtype)[topology.edge_index].prod(dim=0).rsqrt().unsqueeze(1)


def _find_unique_nodes(nodes: Tensor, num_nodes: int) -> tuple[Tensor, Tensor]:
    """Computes `nodes.unique(return_inverse=True)` without sorting."""
    is_present = nodes.new_zeros(num_nodes).index_fill_(0, nodes, 1)
    return is_present.nonzero().squeeze(1), (is_present.cumsum(0) - 1)[nodes]


def _clear_cached_graph(model: Recommender, incompatible_keys: object) -> None:
    model._graph = None
