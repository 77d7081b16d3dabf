"""Mini-batch weights from a flow on the full graph."""

from typing import Any

from torch import Tensor

from tar_ext.methods.loss_memory import DEFAULT_REFRESH, LossMemory
from tar_ext.ops import flow
from tar_ext.ops.flow.arguments import check_flow_options


class WholeGraphWeights(LossMemory):
    """Weights mini-batches by a flow over the latest losses of all training nodes.

    Call it as `module(loss, n_id, inclusion=None)`; see `LossMemory.forward`. A node without a
    recorded loss is unlabeled in the flow. The flow runs on this module's device, so a large graph
    can stay on the CPU while the mini-batches are on a GPU.

    Args:
        graph: the full graph, as a `Graph` or in any form that `Graph` accepts.
        mask: [N] booleans, the training nodes.
        refresh: the number of batches between flows.
        steps: the number of flow steps, as in `geometric_reweight`.
        beta: the entropy coefficient, as in `geometric_reweight`.
        step_size: the step size, as in `geometric_reweight`.
    """

    def __init__(
        self,
        graph: Any,
        mask: Tensor,
        *,
        refresh: int = DEFAULT_REFRESH,
        steps: int = flow.DEFAULT_STEPS,
        beta: float = flow.DEFAULT_BETA,
        step_size: float = flow.DEFAULT_STEP_SIZE,
    ) -> None:
        super().__init__(graph, mask, refresh=refresh)
        self.steps, self.beta, self.step_size = check_flow_options(steps, beta, step_size)

    def compute_weights(self) -> Tensor:
        densities = flow.flow_densities(
            self.losses,
            self.graph,
            mask=self.losses.isfinite(),
            steps=self.steps,
            beta=self.beta,
            step_size=self.step_size,
        )
        densities.mul_(self.mask)
        return densities / densities.sum()
