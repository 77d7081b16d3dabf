"""A loss for unlabeled nodes, whose targets are diffused from labels and past predictions."""

import torch
from torch import Tensor

from tar_ext.graph import Graph
from tar_ext.methods.diffusion.homophily import estimate_homophily
from tar_ext.methods.diffusion.soft_cross_entropy import Softmax
from tar_ext.methods.graph_module import GraphModule
from tar_ext.native.huge_pages import allocate_out
from tar_ext.ops.diffusion import diffuse

PREDICTION_DECAY = 0.9
TARGET_HOPS = 4
TELEPORT = 0.3
NUM_BALANCING_ITERATIONS = 5
REFRESH_STEPS = 5
WARMUP_STEPS = 20
RAMP_STEPS = 60
# The loss is disabled up to the first homophily, and has its full weight from the second.
MIN_HOMOPHILY = 0.25
FULL_HOMOPHILY = 0.45


class DiffusedTargets(GraphModule):
    """Accumulates predictions, and derives soft targets for the nodes outside `train_index`.

    Args:
        graph: the full graph.
        train_index: [L], the training nodes.
        labels: [L], their classes. K is the largest plus 1.
        weight: the coefficient of the loss on a homophilous graph, after the ramp.

    Attributes:
        homophily: the result of `estimate_homophily`.
        gated_weight: `weight`, reduced according to `homophily`.
        prediction_sum: [N, K], the exponentially decaying sum of each node's softmax.
        last_step: [N], the step at which `prediction_sum` was last updated.
        targets: [N, K], whose rows sum to 1, or to 0 for a training node or without evidence.
        step: the number of updates. It stays on the CPU, so reading it needs no host sync.
    """

    train_index: Tensor
    labels: Tensor
    is_unlabeled: Tensor
    prediction_sum: Tensor
    last_step: Tensor
    targets: Tensor

    def __init__(self, graph: Graph, train_index: Tensor, labels: Tensor, weight: float) -> None:
        super().__init__(graph)
        self.num_classes = int(labels.max()) + 1
        self.homophily = estimate_homophily(graph, train_index, labels)
        gate = (self.homophily - MIN_HOMOPHILY) / (FULL_HOMOPHILY - MIN_HOMOPHILY)
        self.num_unlabeled = graph.num_nodes - len(train_index)
        self.gated_weight = weight * min(max(gate, 0.0), 1.0) if self.num_unlabeled > 0 else 0.0
        self.step = torch.zeros((), dtype=torch.long, device="cpu")

        is_unlabeled = torch.ones(graph.num_nodes, dtype=torch.float32, device=graph.device)
        is_unlabeled[train_index] = 0
        targets = is_unlabeled.new_zeros(graph.num_nodes, self.num_classes)
        self.register_buffer("train_index", train_index, persistent=False)
        self.register_buffer("labels", labels, persistent=False)
        self.register_buffer("is_unlabeled", is_unlabeled, persistent=False)
        self.register_buffer("prediction_sum", torch.zeros_like(targets))
        self.register_buffer("last_step", torch.zeros_like(is_unlabeled, dtype=torch.long))
        self.register_buffer("targets", targets)

    def forward(
        self, logits: Tensor, n_id: Tensor | None = None, class_weight: Tensor | None = None
    ) -> Tensor:
        """Returns the weighted mean cross-entropy of the unlabeled nodes, a scalar.

        In training mode it first records the predictions.

        Args:
            logits: [n, C] float32 or float64, with C >= K.
            n_id: [n], the node of each row, which may repeat. By default all nodes.
            class_weight: [C], which multiplies each class's term.
        """
        if self.gated_weight == 0:
            return logits.new_zeros(())
        softmax = Softmax(logits)
        if self.training:
            self._update(softmax.probabilities[:, : self.num_classes], n_id)
        if n_id is None:
            targets = self.targets
            num_unlabeled: Tensor | int = self.num_unlabeled
        else:
            index = n_id.to(self.targets.device)
            targets = self.targets.index_select(0, index)
            num_unlabeled = self.is_unlabeled.index_select(0, index).sum().clamp(min=1)
        ramp = ((self.step - WARMUP_STEPS) / RAMP_STEPS).clamp(0, 1)
        targets = targets.to(logits)
        if class_weight is not None:
            targets = targets * class_weight[: self.num_classes]
        coefficient = (self.gated_weight * ramp / num_unlabeled).to(logits.dtype)
        if n_id is not None:
            coefficient = coefficient.to(logits.device)
        return coefficient * softmax.sum_cross_entropy(targets)

    def get_extra_state(self) -> Tensor:
        return self.step.clone()

    def set_extra_state(self, state: Tensor) -> None:
        self.step.copy_(state)

    def _update(self, probabilities: Tensor, n_id: Tensor | None) -> None:
        self._check_not_capturing()
        self.step.add_(1)
        # A row that is not finite has a NaN softmax, and adds nothing.
        predictions = torch.nan_to_num(probabilities, nan=0.0, out=allocate_out(probabilities))
        predictions = predictions.to(self.prediction_sum)
        if n_id is None:
            self.prediction_sum.mul_(PREDICTION_DECAY).add_(predictions)
            self.last_step.fill_(self.step)
        else:
            index = n_id.to(self.last_step.device)
            elapsed_steps = self.step - self.last_step.index_select(0, index)
            decay = (PREDICTION_DECAY**elapsed_steps).unsqueeze(1)
            previous_sum = self.prediction_sum.index_select(0, index)
            self.prediction_sum.index_copy_(0, index, (decay * previous_sum).float())
            self.prediction_sum.index_add_(0, index, predictions)
            self.last_step.index_copy_(0, index, torch.zeros_like(index) + self.step)

        is_due = (self.step > WARMUP_STEPS) & (self.step % REFRESH_STEPS == 1)
        if torch.compiler.is_compiling():
            # A branch on the step would break the graph.
            self.targets.copy_(torch.where(is_due, self._compute_targets(), self.targets))
        elif is_due:
            self.targets.copy_(self._compute_targets())

    def _compute_targets(self) -> Tensor:
        probabilities = normalize_rows(self.prediction_sum)
        one_hot = torch.zeros_like(probabilities[: len(self.labels)])
        one_hot.scatter_(1, self.labels.unsqueeze(1), 1.0)
        probabilities.index_copy_(0, self.train_index, one_hot)
        diffused = diffuse(probabilities, self.graph, TARGET_HOPS, TELEPORT)
        return sharpen(normalize_rows(diffused).mul_(self.is_unlabeled.unsqueeze(1)))


def sharpen(probabilities: Tensor) -> Tensor:
    """Squares `probabilities` [N, K], and rescales them towards their row and column sums.

    Squaring alone moves mass to the frequent classes at every refresh, until a region with few
    labels has lost its own class. Sinkhorn iterations return that mass.
    """
    class_mass = probabilities.sum(dim=0)
    squares = torch.square(probabilities, out=allocate_out(probabilities))
    class_scale = torch.ones_like(class_mass)
    for _ in range(NUM_BALANCING_ITERATIONS):
        row_scale = 1 / (squares @ class_scale).clamp(min=1e-12)
        class_scale = class_mass / (row_scale @ squares).clamp(min=1e-12)
    return normalize_rows(squares.mul_(class_scale))


def normalize_rows(values: Tensor) -> Tensor:
    """Divides each row of non-negative `values` [N, K] by its sum. A row of zeros is unchanged."""
    row_sum = values.sum(dim=1, keepdim=True).clamp(min=1e-30)
    return torch.div(values, row_sum, out=allocate_out(values))
