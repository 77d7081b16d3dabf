"""The control of the minority region experiment in `accuracy.py`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tar_ext import Graph, geometric_reweight
from tar_ext.methods import TAR, Batch


@dataclass
class ShuffledTAR(TAR):
    """A full-batch control: the flow runs on a copy of the graph with randomly permuted nodes."""

    name = "shuffled-tar"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._shuffled_graph: Graph | None = None

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        x, graph = self.extrapolate(batch.x, batch.graph, batch.progress)
        losses = replace(batch, x=x, graph=graph).node_losses(model)
        if self._shuffled_graph is None:
            node_perm = torch.randperm(graph.num_nodes)
            self._shuffled_graph = Graph(node_perm[graph.edge_index], graph.num_nodes)
        weights = geometric_reweight(
            losses,
            self._shuffled_graph,
            mask=batch.mask,
            steps=self.steps,
            beta=self.beta,
            step_size=self.step_size,
        )
        yield (weights * losses).sum()
