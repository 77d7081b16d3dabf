"""A method in the style of FLOOD (Liu et al. 2023), implemented from the paper's abstract."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from tar_ext import checks
from tar_ext.graph import Graph
from tar_ext.methods.augmentation import drop_edges, mask_columns
from tar_ext.methods.base import Batch, FullBatchMethod, tunable
from tar_ext.methods.hooks import ForwardOutput, forward_with_hidden, infer_hidden_channels

TARGET_MOMENTUM = 0.99
TEST_TIME_LR = 1e-4


@dataclass
class Flood(FullBatchMethod):
    """Risk extrapolation over randomly augmented views, with BGRL's bootstrap loss.

    The bootstrap loss is the cosine distance between a prediction from one view's hidden states
    and the hidden states that a moving average of the model computes for another view.

    Args:
        views: the number of views per step.
        drop: the probability that a view drops an undirected edge, or masks a feature column.
        strength: the coefficient of the variance of the views' mean losses.
        bootstrap_weight: the coefficient of the bootstrap loss.
        test_steps: the number of steps that a copy of the model takes before each evaluation, on
            the bootstrap loss of the nodes outside the training mask.
    """

    name = "flood"
    reads_unlabeled_nodes = True

    views: int = tunable(2, (2, 3, 5))
    drop: float = tunable(0.1, (0.0, 0.1, 0.2, 0.4))
    strength: float = tunable(10.0, (0.0, 1.0, 10.0, 100.0))
    bootstrap_weight: float = tunable(0.1, (0.0, 0.1, 1.0))
    test_steps: int = tunable(0, (0, 5))

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_int("views", self.views, 1000, min_value=2)
        checks.check_float("drop", self.drop, 1)

    def attach(self, model: nn.Module, batch: Batch) -> None:
        channels = infer_hidden_channels(model, batch)
        predictor = nn.Sequential(
            nn.Linear(channels, channels), nn.PReLU(), nn.Linear(channels, channels)
        )
        self.state["predictor"] = predictor.to(batch.mask.device)
        self.state["target"] = copy.deepcopy(model).requires_grad_(False)

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        self._update_target(model)
        outputs, bootstrap_losses = self._forward_views(model, batch, self.views)
        risks = torch.stack(
            [batch.shares() @ batch.cross_entropy(output.logits) for output in outputs]
        )
        yield (
            risks.mean()
            + self.strength * risks.var()
            + self.bootstrap_weight * bootstrap_losses.mean()
        )

    def for_evaluation(self, model: nn.Module, full_batch: Batch) -> nn.Module:
        if self.test_steps == 0:
            return model
        model = copy.deepcopy(model)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.Adam(model.parameters(), TEST_TIME_LR)
        for _ in range(self.test_steps):
            optimizer.zero_grad()
            _, bootstrap_losses = self._forward_views(model, full_batch, num_views=2)
            bootstrap_losses[~full_batch.mask].mean().backward(inputs=trainable)
            optimizer.step()
        return model

    def _update_target(self, model: nn.Module) -> None:
        target_tensors = self.state["target"].state_dict().values()
        for target, online in zip(target_tensors, model.state_dict().values(), strict=True):
            if target.is_floating_point():
                target.lerp_(online, 1 - TARGET_MOMENTUM)
            else:
                target.copy_(online)

    def _sample_view(self, batch: Batch) -> tuple[Tensor, Graph]:
        if self.drop == 0:
            return batch.x, batch.graph
        graph, _ = drop_edges(batch.graph, self.drop)
        return mask_columns(batch.x, self.drop), graph

    def _forward_views(
        self, model: nn.Module, batch: Batch, num_views: int
    ) -> tuple[list[ForwardOutput], Tensor]:
        """Returns the output for each view, and the [N] bootstrap losses of views 0 and 1."""
        views = [self._sample_view(batch) for _ in range(num_views)]
        outputs = [forward_with_hidden(model, x, graph) for x, graph in views]

        def compute_similarity(online_view: int, target_view: int) -> Tensor:
            prediction = self.state["predictor"](outputs[online_view].hidden)
            x, graph = views[target_view]
            target = forward_with_hidden(self.state["target"].eval(), x, graph).hidden
            return functional.cosine_similarity(prediction, target)

        return outputs, 2 - compute_similarity(0, 1) - compute_similarity(1, 0)
