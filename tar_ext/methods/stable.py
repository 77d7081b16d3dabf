"""Stable learning as a `Method`, with uniform weights or with the flow."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tar_ext.errors import InputError
from tar_ext.methods.base import Batch, Method, tunable
from tar_ext.methods.flow_options import FlowOptions
from tar_ext.methods.reweighting import (
    CachedReweighter,
    FullBatchReweighter,
    Reweighter,
    UniformReweighter,
)
from tar_ext.methods.stable_learning import StableLearning
from tar_ext.selection import biased_selection


@dataclass
class Stable(Method):
    """Stable learning (Zhang et al.) for the trainer. See `StableLearning`.

    Args:
        local_weight: the coefficient of the local term, which aligns the observed environment's
            attention weights with those of the constructed environments.
        global_weight: the coefficient of the global term, the standard deviation of the
            constructed environments' losses.
        by: "label" or "domain" constructs the environments by biased selection on that attribute.
            "given" uses the data's `env_id`.
        threshold: the lowest class, or domain, of the group that `biases` refers to. The default
            is `num_classes // 2`, or the first domain above the training nodes' mean.
        biases: for each constructed environment, the probability that it selects a node of the
            group. It selects any other node with the complementary probability.
        redraw: whether to sample new environments at each step. It has no effect with "given".

    Attributes:
        reweighter: computes the node weights within each environment.
    """

    name = "stable"
    reads_unlabeled_nodes = True  # the local term covers all edges
    default_model = "gat"

    local_weight: float = tunable(1.0, (0.0, 0.1, 1.0, 10.0))
    global_weight: float = tunable(1.0, (0.0, 0.1, 0.3, 1.0, 3.0))
    by: str = "label"
    threshold: int | None = None
    biases: tuple[float, ...] = (0.2, 0.5, 0.8)
    redraw: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.by not in ("label", "domain", "given"):
            raise InputError(f"by is {self.by!r}; choose label, domain or given")
        self.reweighter: Reweighter = UniformReweighter()

    def num_envs(self, full_batch: Batch) -> int:
        if self.by == "given":
            source = "env_id"
            num_constructed = int(full_batch.env_id.max()) + 1
        else:
            source = "biases"
            num_constructed = len(self.biases)
        if num_constructed < 2:
            raise InputError(
                f"method {self.name!r} with by={self.by!r} requires at least 2 environments, but "
                f"{source} defines {num_constructed}"
            )
        return num_constructed + 1

    def start(self, full_batch: Batch, sampled: bool = False) -> None:
        group_mask = self._compute_group_mask(full_batch)
        if self.by == "given":
            env_ids = torch.arange(self.num_envs(full_batch) - 1).to(full_batch.env_id)
            env_masks = full_batch.env_id == env_ids.unsqueeze(1)
        else:
            env_masks = biased_selection(group_mask, self.biases, full_batch.mask)
        self.state.register_buffer("group_mask", group_mask, persistent=False)
        self.state.register_buffer("env_masks", env_masks, persistent=False)

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        env_masks = self._get_env_masks(batch)
        stable_learning = StableLearning(model, self.local_weight, self.global_weight)
        if stable_learning.num_constructed != len(env_masks):
            raise InputError(
                f"the model has num_envs={stable_learning.num_constructed + 1}, but method "
                f"{self.name!r} constructs {len(env_masks)} environments; create or convert it "
                f"with num_envs={len(env_masks) + 1}"
            )
        yield from stable_learning.generate_updates(
            lambda env: batch.node_losses(model, env=env),
            batch.mask,
            env_masks,
            self.reweighter.create_env_reweight(batch),
        )
        self.node_losses = self.reweighter.node_losses
        self.weights = self.reweighter.weights

    def _compute_group_mask(self, full_batch: Batch) -> Tensor:
        values = full_batch.y if self.by == "label" else full_batch.domain_id
        if self.threshold is not None:
            return values >= self.threshold
        if self.by == "label":
            return values >= full_batch.num_classes // 2
        return values > values[full_batch.mask].sum() // full_batch.mask.sum()

    def _get_env_masks(self, batch: Batch) -> Tensor:
        """Returns [K, M] booleans, the batch's nodes in each constructed environment."""
        if self.redraw and self.by != "given":
            group_mask = batch.select_nodes(self.state.get_buffer("group_mask"))
            return biased_selection(group_mask, self.biases, batch.mask)
        return batch.select_nodes(self.state.get_buffer("env_masks"))


@dataclass
class StableTAR(Stable, FlowOptions):
    """Stable learning in which the flow weights the nodes of each environment.

    It takes the options of `Stable` and of `FlowOptions`. With a sampler, all environments use the
    weights of one flow, which runs on the observed environment's losses.
    """

    name = "stable+tar"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_flow_options()
        self.reweighter = FullBatchReweighter(self._compute_flow_weights)

    def start(self, full_batch: Batch, sampled: bool = False) -> None:
        super().start(full_batch, sampled)
        if sampled:
            memory = self._create_flow_memory(full_batch.graph, full_batch.mask)
            self.state["memory"] = memory
            self.reweighter = CachedReweighter(memory)
