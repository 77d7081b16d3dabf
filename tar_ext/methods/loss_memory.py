"""Per-node losses accumulated over mini-batches, and the weights cached from them."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from tar_ext import checks
from tar_ext.errors import InputError
from tar_ext.graph import Graph
from tar_ext.methods.graph_module import GraphModule
from tar_ext.ops.flow.arguments import validate_loss

DEFAULT_REFRESH = 10


class LossMemory(GraphModule, ABC):
    """Stores each training node's latest loss, and recomputes all weights periodically.

    A subclass implements `compute_weights`. It runs on this module's device, so a large graph can
    stay on the CPU while the mini-batches are on a GPU.

    Args:
        graph: the full graph, as a `Graph` or in any form that `Graph` accepts.
        mask: [N] booleans, the training nodes.
        refresh: the number of recorded batches between calls of `compute_weights`.

    Attributes:
        losses: [N], each node's latest finite loss, or minus infinity if none was recorded.
        weights: [N], the latest weights, which sum to 1 over `mask`. They are initially uniform.
        num_batches: the number of recorded batches.
    """

    losses: Tensor
    weights: Tensor
    mask: Tensor

    def __init__(self, graph: Any, mask: Tensor, *, refresh: int = DEFAULT_REFRESH) -> None:
        checks.check_node_mask("mask", mask)
        super().__init__(graph if isinstance(graph, Graph) else Graph(graph, len(mask)))
        if len(mask) != self.graph.num_nodes:
            raise InputError(
                f"mask has {len(mask)} entries, but the graph has {self.graph.num_nodes} nodes; "
                "pass one boolean per node of the full graph"
            )
        self.num_labeled = int(mask.sum())
        if self.num_labeled == 0:
            raise InputError(f"mask selects 0 of {len(mask)} nodes; pass the training mask")
        self.refresh = checks.check_int("refresh", refresh, checks.MAX_SIZE, min_value=1)
        self.num_batches = 0
        self.register_buffer("mask", mask.clone(), persistent=False)
        self.register_buffer("losses", torch.full_like(mask, -torch.inf, dtype=torch.float32))
        self.register_buffer("weights", mask.float() / self.num_labeled)

    @abstractmethod
    def compute_weights(self) -> Tensor:
        """Returns [N] weights, computed from `losses` and `graph`, that sum to 1 over `mask`."""

    @torch.compiler.disable
    def forward(self, loss: Tensor, n_id: Tensor, inclusion: Tensor | None = None) -> Tensor:
        """Returns a mini-batch's weights, and then, in training mode, records its losses.

        The lookup comes first because weights that depend on the batch would bias the estimate.

        Args:
            loss: [n], the losses of the batch's training nodes.
            n_id: [n], the indices of those nodes in the full graph.
            inclusion: [n], the probability that a batch contains each of those nodes. By default
                all training nodes have the same probability.

        Returns:
            [n] weights for which `(weights * loss).sum()` is an unbiased estimate of the full
            graph's weighted loss. They sum to 1 in expectation.
        """
        weights = self.lookup(n_id).to(loss.device)
        if inclusion is None:
            weights = weights / max(1, len(n_id))
        else:
            self._check_inclusion(inclusion, n_id)
            weights = weights / (self.num_labeled * inclusion.to(weights))
        if self.training:
            self.record(loss, n_id)
        return weights.view(loss.shape)

    def lookup(self, n_id: Tensor) -> Tensor:
        """Returns the [n] weights of `n_id` [n], scaled to a mean of 1 over all training nodes."""
        checks.check_index_vector("n_id", n_id)
        index = n_id.to(self.mask.device)
        if self._should_validate_values(index):
            self._check_train_nodes(index)
        return self.num_labeled * self.weights.index_select(0, index).to(n_id.device)

    def _should_validate_values(self, values: Tensor) -> bool:
        """Validation synchronizes a GPU, so only the first batch is validated there."""
        return values.is_cpu or self.num_batches == 0

    def _check_inclusion(self, inclusion: Tensor, n_id: Tensor) -> None:
        if inclusion.shape != n_id.shape:
            raise InputError(
                f"inclusion has shape {list(inclusion.shape)}, but n_id has shape "
                f"{list(n_id.shape)}; pass one probability per node of n_id"
            )
        if self._should_validate_values(inclusion) and not (inclusion > 0).all():
            raise InputError(
                f"inclusion contains {float(inclusion.min())}; pass probabilities above 0"
            )

    def _check_train_nodes(self, n_id: Tensor) -> None:
        checks.check_node_indices("n_id", n_id, len(self.mask))
        if not self.mask[n_id].all():
            raise InputError(
                "n_id contains nodes outside mask; pass only the nodes that have a loss, such as "
                "batch.n_id[: batch.batch_size] or batch.n_id[batch.train_mask]"
            )

    def record(self, loss: Tensor, n_id: Tensor) -> None:
        """Stores `loss` [n] for `n_id` [n], and recomputes the weights every `refresh` calls.

        A node that occurs several times gets its maximum loss. A node outside `mask` is ignored.
        """
        self._check_not_capturing()
        loss = validate_loss(loss, loss.device).to(self.losses)
        index = n_id.to(self.mask.device).long()
        if loss.shape != index.shape:
            raise InputError(f"loss has {len(loss)} entries, but n_id has {len(index)}")
        # Ignore non-finite losses, so that one mixed-precision overflow affects no later step.
        is_valid = loss.isfinite() & self.mask[index]
        loss = torch.where(is_valid, loss, self.losses[index])
        self.losses.scatter_reduce_(0, index, loss, "amax", include_self=False)
        self.num_batches += 1
        if self.num_batches % self.refresh == 0:
            self.graph = self.graph.to(self.losses.device)
            self.weights.copy_(self.compute_weights())

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.num_batches)

    def set_extra_state(self, state: Tensor) -> None:
        self.num_batches = int(state)
