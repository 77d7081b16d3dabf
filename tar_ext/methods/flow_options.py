"""The options of the methods that reweight with the flow."""

from dataclasses import dataclass

from torch import Tensor

from tar_ext import checks
from tar_ext.graph import Graph
from tar_ext.methods.base import tunable
from tar_ext.methods.loss_memory import DEFAULT_REFRESH
from tar_ext.methods.whole_graph import WholeGraphWeights
from tar_ext.ops import flow
from tar_ext.ops.flow.arguments import check_flow_options


@dataclass(kw_only=True)
class FlowOptions:
    """A mixin that adds the flow's keyword-only options to a method.

    Args:
        steps: the number of flow steps. 0 disables reweighting.
        beta: the entropy coefficient. Larger values keep the weights closer to uniform.
        step_size: the step size of the flow.
        refresh: with a sampler, the number of mini-batches between flows on the full graph.
    """

    steps: int = tunable(flow.DEFAULT_STEPS, (0, 3, 10, 20))
    beta: float = tunable(flow.DEFAULT_BETA, (0.1, 1.0))
    step_size: float = tunable(flow.DEFAULT_STEP_SIZE, (0.001, 0.003, 0.01))
    refresh: int = DEFAULT_REFRESH

    def _validate_flow_options(self) -> None:
        check_flow_options(self.steps, self.beta, self.step_size)
        checks.check_int("refresh", self.refresh, checks.MAX_SIZE, min_value=1)

    def _compute_flow_weights(self, losses: Tensor, graph: Graph, mask: Tensor | None) -> Tensor:
        return flow.geometric_reweight(
            losses, graph, mask=mask, steps=self.steps, beta=self.beta, step_size=self.step_size
        )

    def _create_flow_memory(self, graph: Graph, mask: Tensor) -> WholeGraphWeights:
        return WholeGraphWeights(
            graph,
            mask,
            refresh=self.refresh,
            steps=self.steps,
            beta=self.beta,
            step_size=self.step_size,
        )
