"""Loss weights from label coverage and from regional ascent."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tar_ext import checks
from tar_ext.errors import InputError
from tar_ext.graph import Graph
from tar_ext.methods.diffusion.inputs import get_train_index, prepare_graph
from tar_ext.methods.loss_memory import DEFAULT_REFRESH, LossMemory
from tar_ext.ops.diffusion import diffuse
from tar_ext.ops.flow.arguments import validate_loss

DEFAULT_COVERAGE = 0.5
DEFAULT_ASCENT_RATE = 0.04

COVERAGE_HOPS = 4
MIN_LABEL_DENSITY = 1e-3
ASCENT_HOPS = 12
ASCENT_DECAY = 0.95
Z_SCORE_THRESHOLD = 1.5
MAX_EXCESS_Z_SCORE = 3.0
MAX_ASCENT_FACTOR = 10.0
NUM_NOISE_PROBES = 32


class DiffusionReweighter(LossMemory):
    """Weights the training nodes' losses towards regions with few labels or with high loss.

    Each call in training mode advances the state by one step. In evaluation mode the state is
    constant. The weights do not depend on the scale or the offset of the loss.

    Args:
        graph: the full graph, in any form that `geometric_reweight` accepts.
        mask: the L training nodes, as [N] booleans or as distinct indices.
        edge_weight: [E] non-negative values or booleans, which replace those of a `Graph`. The
            current values are copied, even if they require a gradient.
        num_nodes: N, required only if neither `graph` nor a boolean `mask` declares it.
        coverage: the exponent of the inverse label density, from 0 to 1. 0 disables it.
        ascent_rate: the step size of the regional ascent, from 0 to 1. 0 disables it.
        refresh: with `n_id`, the number of mini-batches per step of the ascent.

    Attributes:
        losses: [N], each training node's latest finite loss, and otherwise minus infinity.
        weights: [N], the latest weights, which sum to 1 over the training nodes.

    Example:
        >>> edge_index = torch.tensor([[0, 1], [1, 2]])
        >>> reweighter = DiffusionReweighter(edge_index, torch.tensor([True, False, True]))
        >>> reweighter(torch.tensor([0.7, 0.7]))
        tensor([0.5000, 0.5000])
    """

    train_index: Tensor
    prior: Tensor
    inverse_noise_std: Tensor
    ascent: Tensor

    def __init__(
        self,
        graph: Any,
        mask: Tensor,
        *,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
        coverage: float = DEFAULT_COVERAGE,
        ascent_rate: float = DEFAULT_ASCENT_RATE,
        refresh: int = DEFAULT_REFRESH,
    ) -> None:
        graph = prepare_graph(graph, mask, edge_weight, num_nodes)
        train_index = get_train_index(mask, graph.num_nodes)
        train_mask = torch.zeros(graph.num_nodes, dtype=torch.bool, device=graph.device)
        train_mask[train_index] = True
        super().__init__(graph, train_mask, refresh=refresh)
        self.coverage = checks.check_float("coverage", coverage, 1)
        self.ascent_rate = checks.check_float("ascent_rate", ascent_rate, 1)
        self._accepts_per_node_loss = mask.dtype == torch.bool

        label_density = diffuse(train_mask.float(), graph, COVERAGE_HOPS)[train_index]
        prior = label_density.clamp(min=MIN_LABEL_DENSITY) ** -self.coverage
        noise_std = estimate_noise_std(graph, train_index)
        self.register_buffer("train_index", train_index, persistent=False)
        self.register_buffer("prior", prior / prior.sum(), persistent=False)
        self.register_buffer("inverse_noise_std", 1 / noise_std, persistent=False)
        self.register_buffer("ascent", torch.zeros_like(prior))
        self.weights.index_copy_(0, train_index, self.prior)

    def forward(
        self,
        loss: Tensor,
        n_id: Tensor | None = None,
        inclusion: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Returns the weights of `loss`.

        Args:
            loss: [n] or [n, 1]. One entry per training node or, if the constructor's mask is
                boolean or `mask` is set, one per node. With `n_id`, one per entry of `n_id`.
            n_id: [n], the training nodes of a mini-batch, as indices in the full graph.
            inclusion: [n], with `n_id`, the probability that a mini-batch contains each node.
            mask: [N] booleans, a subset of the training nodes, such as an environment of
                `StableLearning`. Other nodes get weight 0, and a proper subset leaves the state
                unchanged.

        Returns:
            Weights with the shape of `loss` and no gradient, float64 for a float64 loss and else
            float32. They sum to 1, or with `n_id` to 1 in expectation. If a training node's loss
            is not finite, they are those of the previous step, and the state is unchanged.
        """
        if n_id is not None:
            if mask is not None:
                raise InputError("n_id and mask are both set; pass at most one of them")
            weights = super().forward(loss, n_id, inclusion)
        else:
            weights = self._weight_full_batch(validate_loss(loss, self.mask.device), mask)
        return weights.to(torch.promote_types(loss.dtype, torch.float32)).view(loss.shape)

    def compute_weights(self) -> Tensor:
        losses = self.losses.index_select(0, self.train_index)
        is_recorded = losses.isfinite()
        # A node that no mini-batch has contained yet counts as having the mean loss.
        mean = torch.where(is_recorded, losses, 0).sum() / is_recorded.sum().clamp(min=1)
        self.ascent.copy_(self._compute_next_ascent(torch.where(is_recorded, losses, mean)))
        return torch.zeros_like(self.weights).index_copy_(0, self.train_index, self._get_weights())

    def _weight_full_batch(self, loss: Tensor, mask: Tensor | None) -> Tensor:
        num_nodes = len(self.mask)
        is_per_node = (self._accepts_per_node_loss or mask is not None) and len(loss) == num_nodes
        if not is_per_node and len(loss) != self.num_labeled:
            raise InputError(
                f"loss has {len(loss)} entries, but mask selects {self.num_labeled} of {num_nodes} "
                "nodes; pass one loss per selected node, or n_id= for a mini-batch"
            )
        if mask is not None:
            checks.check_node_mask("mask", mask)
            if len(mask) != num_nodes:
                raise InputError(f"mask has {len(mask)} entries; expected {num_nodes}")
        if self.training:
            train_loss = loss.index_select(0, self.train_index) if is_per_node else loss
            self._advance(train_loss.float(), mask)
        weights = self.weights.clone()
        if mask is not None:
            weights = functional.normalize(weights * mask, p=1, dim=0)
        return weights if is_per_node else weights.index_select(0, self.train_index)

    def _advance(self, losses: Tensor, mask: Tensor | None) -> None:
        """Takes a step on the [L] `losses`. A skipped step is masked, which needs no host sync."""
        is_valid = losses.abs().max().isfinite()
        if mask is not None:
            is_valid = is_valid & mask.index_select(0, self.train_index).all()
        previous_losses = self.losses.index_select(0, self.train_index)
        self.losses.index_copy_(0, self.train_index, torch.where(is_valid, losses, previous_losses))
        if self.ascent_rate > 0:
            self.ascent.copy_(torch.where(is_valid, self._compute_next_ascent(losses), self.ascent))
            self.weights.index_copy_(0, self.train_index, self._get_weights())

    def _compute_next_ascent(self, losses: Tensor) -> Tensor:
        node_values = torch.zeros_like(self.weights)
        node_values.index_copy_(0, self.train_index, standardize(losses))
        regional_loss = self._diffuse_losses(node_values)
        z_score = regional_loss.index_select(0, self.train_index) * self.inverse_noise_std
        excess = functional.softshrink(z_score, Z_SCORE_THRESHOLD)
        excess = excess.clamp(-MAX_EXCESS_Z_SCORE, MAX_EXCESS_Z_SCORE)
        return torch.add(ASCENT_DECAY * self.ascent, excess, alpha=self.ascent_rate)

    def _diffuse_losses(self, node_values: Tensor) -> Tensor:
        return diffuse(node_values, self.graph, ASCENT_HOPS)

    def _get_weights(self) -> Tensor:
        factor = self.ascent.softmax(dim=0).clamp(max=MAX_ASCENT_FACTOR / self.num_labeled)
        weights = self.prior * factor
        return weights / weights.sum()


def standardize(values: Tensor) -> Tensor:
    """Scales `values` [L] to mean 0 and standard deviation 1. Equal values become exactly 0."""
    tiny = torch.finfo(values.dtype).tiny
    # Mapping to [0, 1] first prevents overflow, and rounding errors in the mean of equal values.
    minimum, maximum = torch.aminmax(values)
    values = (values - minimum) / (maximum - minimum).clamp(min=tiny)
    centered = values - values.mean()
    return centered / centered.square().mean().sqrt().clamp(min=tiny)


def estimate_noise_std(graph: Graph, train_index: Tensor) -> Tensor:
    """Returns [L], the standard deviation of the diffused loss if losses were independent noise.

    The probes have their own generator, so the estimate is the same in every process.
    """
    generator = torch.Generator().manual_seed(0)
    probes = torch.zeros(
        graph.num_nodes, NUM_NOISE_PROBES, dtype=torch.float32, device=graph.device
    )
    shape = (len(train_index), NUM_NOISE_PROBES)
    noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    probes[train_index.sort().values] = (noise - noise.mean(dim=0)).to(graph.device)
    diffused = diffuse(probes, graph, ASCENT_HOPS)[train_index]
    # Where diffusion has mixed completely, the lower bound stays above float32 rounding errors.
    return diffused.square().mean(dim=1).sqrt().clamp(min=1e-6)
