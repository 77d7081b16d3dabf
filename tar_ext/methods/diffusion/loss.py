"""The complete diffusion loss for node classification."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tar_ext import checks, distributed
from tar_ext.errors import InputError
from tar_ext.methods.base import MAX_FLOAT_OPTION
from tar_ext.methods.diffusion.inputs import select_train_labels
from tar_ext.methods.diffusion.reweighter import (
    DEFAULT_ASCENT_RATE,
    DEFAULT_COVERAGE,
    DiffusionReweighter,
)
from tar_ext.methods.diffusion.targets import DiffusedTargets
from tar_ext.methods.loss_memory import DEFAULT_REFRESH

DEFAULT_TARGET_WEIGHT = 1.0


class DiffusionLoss(nn.Module):
    """A replacement for `F.cross_entropy(logits[mask], y[mask])` that trains on every node.

    It adds the training nodes' cross-entropy, weighted by a `DiffusionReweighter`, and the other
    nodes' cross-entropy against diffused targets. The second term is disabled if the training
    labels show that neighbors do not predict a node's class.

    Each call in training mode advances the state by one step. In evaluation mode the state is
    constant.

    Args:
        graph: the full graph, in any form that `geometric_reweight` accepts.
        y: [N] or [N, 1] class indices. Entries outside `mask` are never read.
        mask: the training nodes, as [N] booleans or as distinct indices.
        weight: [C] class weights, as in `F.cross_entropy`.
        edge_weight: [E] non-negative values or booleans, which replace those of a `Graph`. The
            current values are copied, even if they require a gradient.
        coverage: as in `DiffusionReweighter`.
        ascent_rate: as in `DiffusionReweighter`.
        target_weight: the coefficient of the unlabeled nodes' term. 0 disables it.
        refresh: as in `DiffusionReweighter`.

    Attributes:
        reweighter: the `DiffusionReweighter` of the training nodes.
        target_loss: the unlabeled nodes' term. Its `homophily` and `gated_weight` show whether it
            is enabled.
    """

    labels: Tensor
    weight: Tensor | None

    def __init__(
        self,
        graph: Any,
        y: Tensor,
        mask: Tensor,
        *,
        weight: Tensor | None = None,
        edge_weight: Tensor | None = None,
        coverage: float = DEFAULT_COVERAGE,
        ascent_rate: float = DEFAULT_ASCENT_RATE,
        target_weight: float = DEFAULT_TARGET_WEIGHT,
        refresh: int = DEFAULT_REFRESH,
    ) -> None:
        super().__init__()
        checks.check_tensor("y", y)
        target_weight = checks.check_float("target_weight", target_weight, MAX_FLOAT_OPTION)
        checks.check_tensor("mask", mask)
        self.reweighter = DiffusionReweighter(
            graph,
            mask,
            edge_weight=edge_weight,
            num_nodes=None if mask.dtype == torch.bool else len(y),
            coverage=coverage,
            ascent_rate=ascent_rate,
            refresh=refresh,
        )
        graph = self.reweighter.graph
        train_index = self.reweighter.train_index
        train_labels = select_train_labels(y, train_index, graph.num_nodes)
        self.target_loss = DiffusedTargets(graph, train_index, train_labels, target_weight)
        labels = train_labels.new_zeros(graph.num_nodes).index_copy_(0, train_index, train_labels)
        self.register_buffer("labels", labels, persistent=False)
        if weight is not None:
            _check_class_weight(weight, train_labels)
            weight = weight.detach().to(graph.device, torch.float32, copy=True)
        self.register_buffer("weight", weight, persistent=False)

    def forward(self, logits: Tensor, n_id: Tensor | None = None) -> Tensor:
        """Returns the loss, a scalar that is float64 for float64 `logits` and else float32.

        Args:
            logits: [N, C] for all nodes, or [n, C] for `n_id`. One column is the logit of class 1
                against class 0. Minus infinity excludes a class for a node.
            n_id: [n], the nodes of a mini-batch, labeled or not, as indices in the full graph. In
                a `torch.distributed` job, all ranks' nodes then form one batch, so every rank must
                make the call. A repeated node then has the mean of its rows, whereas in one process
                each row counts.
        """
        logits = self._validate_logits(logits, n_id)
        with torch.autocast(logits.device.type, enabled=False):
            if n_id is None:
                checks.check_same_device("logits", logits, self.labels.device)
                return self._compute_full_batch_loss(logits)
            return self._compute_minibatch_loss(logits, n_id)

    def _compute_full_batch_loss(self, logits: Tensor) -> Tensor:
        labels = self.target_loss.labels
        train_logits = logits.index_select(0, self.reweighter.train_index)
        losses = functional.cross_entropy(train_logits, labels, reduction="none")
        return self._combine_terms(logits, None, self.reweighter(losses), losses, labels)

    @torch.compiler.disable
    def _compute_minibatch_loss(self, logits: Tensor, n_id: Tensor) -> Tensor:
        if distributed.get_world_size() > 1:
            shared_batch = distributed.SharedBatch(n_id.to(logits.device))
            logits = shared_batch.gather(logits)
            n_id = shared_batch.n_id
        index = n_id.to(self.labels.device).long()
        if index.is_cpu:  # on a GPU the check would synchronize
            checks.check_node_indices("n_id", index, len(self.labels))
        labels = self.labels.index_select(0, index).to(logits.device)
        weights = self.reweighter.weights.index_select(0, index).to(logits)
        # Nodes outside the mask have the placeholder label 0, whose loss may be infinite.
        is_labeled = self.reweighter.mask.index_select(0, index).to(logits.device)
        losses = functional.cross_entropy(logits, labels, reduction="none").where(is_labeled, 0)
        if self.training:
            self.reweighter.record(losses, index)
        return self._combine_terms(logits, index, weights, losses, labels)

    def _combine_terms(
        self, logits: Tensor, n_id: Tensor | None, weights: Tensor, losses: Tensor, labels: Tensor
    ) -> Tensor:
        class_weight = None
        if self.weight is not None:
            class_weight = self.weight.to(logits)
            weights = weights * class_weight[labels]
            # The unlabeled term uses the scale that the training nodes' class weights have.
            class_weight = class_weight / self.weight[self.target_loss.labels].mean().to(logits)
        weight_sum = weights.sum()  # 0 for a mini-batch without training nodes
        labeled_term = torch.dot(weights, losses) / weight_sum.masked_fill(weight_sum == 0, 1)
        return labeled_term + self.target_loss(logits, n_id, class_weight)

    def _validate_logits(self, logits: Tensor, n_id: Tensor | None) -> Tensor:
        checks.check_tensor("logits", logits)
        if n_id is not None:
            checks.check_index_vector("n_id", n_id)
        row_count = len(self.labels) if n_id is None else len(n_id)
        if logits.dim() not in (1, 2) or len(logits) != row_count:
            raise InputError(
                f"logits has shape {list(logits.shape)}; expected [{row_count}, num_classes], with "
                "one row per node of the graph (not only of mask), or per entry of n_id="
            )
        if logits.shape[1:] in ((), (1,)):
            logits = functional.pad(logits.reshape(-1, 1), (1, 0))
        if logits.shape[1] < self.target_loss.num_classes:
            raise InputError(
                f"logits has {logits.shape[1]} columns, but y contains the class "
                f"{self.target_loss.num_classes - 1}; pass one column per class"
            )
        if self.weight is not None and len(self.weight) != logits.shape[1]:
            raise InputError(
                f"weight has {len(self.weight)} entries, but logits has {logits.shape[1]} columns"
            )
        return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _check_class_weight(weight: Tensor, train_labels: Tensor) -> None:
    checks.check_tensor("weight", weight)
    if weight.dim() != 1 or len(weight) <= int(train_labels.max()):
        raise InputError(f"weight has shape {list(weight.shape)}; pass one value per class")
    if not (weight.isfinite() & (weight >= 0)).all():
        raise InputError("weight has a negative or non-finite value; pass values of at least 0")
    if not weight[train_labels.to(weight.device)].any():
        raise InputError("weight is 0 for every class in mask; pass a positive value for one")
