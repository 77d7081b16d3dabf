"""Explore-to-extrapolate risk minimization (Wu et al. 2022)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tar_ext import checks
from tar_ext.graph import Graph
from tar_ext.methods.base import Batch, FullBatchMethod, tunable
from tar_ext.methods.baselines.memory_check import check_available_memory


@dataclass
class EERM(FullBatchMethod):
    """Minimizes the variance of the losses on edited graphs, which graph editors maximize.

    Each editor is a dense [N, N] matrix of logits, trained with REINFORCE.

    Args:
        mean_weight: the coefficient of the mean loss over the edited graphs. The variance has the
            coefficient 1.
        editors: the number of editors. Each produces one edited graph per step.
        edits: the number of incoming edges of each node that an editor adds or removes.
        editor_rate: the learning rate of the editors.
    """

    name = "eerm"
    reads_unlabeled_nodes = True

    mean_weight: float = tunable(1.0, (0.5, 1.0, 3.0))
    editors: int = tunable(3, (3, 5))
    edits: int = tunable(1, (1, 5))
    editor_rate: float = tunable(0.005, (0.0, 0.0001, 0.001, 0.005, 0.01))

    def start(self, full_batch: Batch, sampled: bool = False) -> None:
        super().start(full_batch, sampled)
        num_nodes = len(full_batch.mask)
        device = full_batch.mask.device
        checks.check_int("editors", self.editors, 1000, min_value=2)
        checks.check_int("edits", self.edits, num_nodes, min_value=1)
        # The logits, their gradient, Adam's moments and the temporaries of one step.
        check_available_memory(self.name, 8 * self.editors * num_nodes**2, device)
        logits = torch.rand(self.editors, num_nodes, num_nodes, device=device)  # [editor, dst, src]
        self.state.register_parameter("logits", nn.Parameter(logits))

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": self.state.parameters(), "lr": self.editor_rate, "weight_decay": 0}]

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        log_probs = self.state.get_parameter("logits").log_softmax(dim=2)
        edited_src = _sample_without_replacement(log_probs.detach(), self.edits)
        editor_risks = []
        for src in edited_src:
            edited_batch = replace(batch, graph=toggle_edges(batch.graph, src))
            editor_risks.append(batch.shares() @ edited_batch.node_losses(model))
        risks = torch.stack(editor_risks)
        edit_log_prob = log_probs.gather(2, edited_src).sum()
        variance = risks.var()
        # The value is 0, and the gradient is the REINFORCE estimate for maximizing the variance.
        surrogate_loss = variance.detach() * (edit_log_prob.detach() - edit_log_prob)
        yield variance + self.mean_weight * risks.mean() + surrogate_loss


def toggle_edges(graph: Graph, src: Tensor) -> Graph:
    """Adds each edge `src[i, j] -> i` that `graph` lacks, and removes each one that it has.

    Args:
        graph: a graph with N nodes. The result has no duplicate edges. If `graph` has edge
            weights, those of duplicates are summed, and an added edge gets the mean weight.
        src: [N, edits], distinct source nodes for each destination node.
    """
    num_nodes = graph.num_nodes
    dst = torch.arange(num_nodes, device=graph.device).unsqueeze(1)
    edited_keys = (dst * num_nodes + src).flatten()
    listed_keys = graph.edge_index[1].long() * num_nodes + graph.edge_index[0]
    keys, counts = torch.cat([listed_keys.unique(), edited_keys]).unique(return_counts=True)
    is_kept = counts == 1
    edge_weight = None
    if graph.edge_weight is not None:
        listed_weight = graph.edge_weight.float()
        edge_weight = listed_weight.mean().repeat(len(keys))
        position = torch.searchsorted(keys, listed_keys)
        edge_weight.scatter_reduce_(0, position, listed_weight, "sum", include_self=False)
        edge_weight = edge_weight[is_kept]
    keys = keys[is_kept]
    return Graph(torch.stack([keys % num_nodes, keys // num_nodes]), num_nodes, edge_weight)


def _sample_without_replacement(log_probs: Tensor, num_samples: int) -> Tensor:
    """Samples indices along the last dimension with the Gumbel top-k method."""
    negative_gumbel_noise = torch.rand_like(log_probs).log_().neg_().log_()
    return (log_probs - negative_gumbel_noise).topk(num_samples).indices
