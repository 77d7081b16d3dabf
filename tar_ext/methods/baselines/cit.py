"""Cluster information transfer (Xia et al. 2023), without a dense adjacency matrix."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from tar_ext import checks
from tar_ext.errors import InputError
from tar_ext.graph import Graph
from tar_ext.methods.base import Batch, FullBatchMethod, tunable
from tar_ext.nn import propagate

RISK_WEIGHT = 0.5
CUT_WEIGHT = 0.3
ORTHOGONALITY_WEIGHT = 0.2
EPSILON = 1e-10


@dataclass
class CIT(FullBatchMethod):
    """Clusters the input of the last graph layer, and transfers nodes between the clusters.

    A transferred node is standardized with its cluster's mean and standard deviation, and then
    receives those of a random other cluster.

    Args:
        clusters: the number of clusters.
        share: the fraction of all nodes that a transfer changes.
        every: the number of epochs between transfers.
    """

    name = "cit"
    reads_unlabeled_nodes = True

    clusters: int = tunable(100, (10, 30, 100))
    share: float = tunable(0.2, (0.0, 0.02, 0.1, 0.2))
    every: int = tunable(5, (1, 5, 20))

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_int("clusters", self.clusters, 100_000, min_value=2)
        checks.check_int("every", self.every, checks.MAX_SIZE, min_value=1)
        checks.check_float("share", self.share, 1)

    @torch.no_grad()
    def attach(self, model: nn.Module, batch: Batch) -> None:
        def create_assignment_layer(_: nn.Module, inputs: tuple[Any, ...]) -> None:
            layer = nn.Linear(inputs[0].shape[1], self.clusters)
            self.state["assign"] = layer.to(batch.mask.device)

        with _find_last_graph_layer(model).register_forward_pre_hook(create_assignment_layer):
            model.eval()(batch.x, batch.graph)

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        assignments: list[Tensor] = []  # one per call of the layer

        def cluster_and_transfer(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            hidden, *other_inputs = inputs
            assignments.append(self.state["assign"](hidden).softmax(dim=1))
            if batch.epoch % self.every == 0:
                hidden = transfer_nodes(hidden, assignments[0], self.share)
            return hidden, *other_inputs

        with _find_last_graph_layer(model).register_forward_pre_hook(cluster_and_transfer):
            risk = batch.shares() @ batch.node_losses(model)
        cut_loss, orthogonality_loss = compute_clustering_losses(assignments[0], batch.graph)
        yield RISK_WEIGHT * risk + CUT_WEIGHT * cut_loss + ORTHOGONALITY_WEIGHT * orthogonality_loss


def compute_clustering_losses(assignment: Tensor, graph: Graph) -> tuple[Tensor, Tensor]:
    """Returns MinCutPool's cut and orthogonality losses for the soft `assignment` [N, K]."""
    degree = propagate(assignment.new_ones(len(assignment), 1), graph)
    within_cluster = (assignment * propagate(assignment, graph)).sum()
    cut_loss = -within_cluster / (degree * assignment.square()).sum()
    gram = assignment.t() @ assignment
    balanced_gram = torch.eye(len(gram)).to(gram) / len(gram) ** 0.5
    return cut_loss, (gram / gram.norm() - balanced_gram).norm()


def transfer_nodes(hidden: Tensor, assignment: Tensor, fraction: float) -> Tensor:
    """Gives random nodes the mean and standard deviation of another cluster, with Gaussian noise.

    Args:
        hidden: [N, C] hidden states.
        assignment: [N, K] soft cluster assignment, whose rows sum to 1.
        fraction: the fraction of the N nodes to transfer.

    Returns:
        [N, C], a copy of `hidden` in which the rows of those nodes are replaced.
    """
    cluster_weights = (assignment / assignment.sum(dim=0).clamp(min=EPSILON)).t()
    mean = cluster_weights @ hidden
    variance = (cluster_weights @ hidden.square() - mean.square()).clamp(min=0)
    std = (variance + EPSILON).sqrt()

    num_nodes, num_clusters = assignment.shape
    index = torch.randperm(num_nodes, device=hidden.device)[: int(fraction * num_nodes)]
    src_cluster = assignment[index].argmax(dim=1)
    dst_cluster = (src_cluster + torch.randint_like(src_cluster, 1, num_clusters)) % num_clusters
    std_noise, mean_noise = torch.randn(2, len(index), 1).to(hidden)
    dst_std = std[dst_cluster] + std_noise * std.detach().std(dim=0)
    dst_mean = mean[dst_cluster] + mean_noise * mean.detach().mean(dim=1).std()
    standardized = (hidden[index] - mean[src_cluster]) / std[src_cluster]
    return hidden.index_copy(0, index, standardized * dst_std + dst_mean)


def _find_last_graph_layer(model: nn.Module) -> nn.Module:
    layers = [module for module in model.modules() if isinstance(module, MessagePassing)]
    if len(layers) < 2:
        raise InputError(
            f"method 'cit' requires a model with at least 2 graph layers, but it has {len(layers)}"
        )
    return layers[-1]
