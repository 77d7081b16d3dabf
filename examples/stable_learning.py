"""Stable learning in a custom training loop, with and without the flow, on a generated graph."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from tar_ext import geometric_reweight
from tar_ext.datasets import load_benchmark
from tar_ext.methods import StableLearning, biased_selection
from tar_ext.nn import EnvAttentionConv

BIASES = [0.2, 0.5, 0.8]
data = load_benchmark("cbas", "concept").data.to("cuda" if torch.cuda.is_available() else "cpu")
train_mask = data.train_mask


class GAT(torch.nn.Module):
    """A GAT with `EnvAttentionConv` instead of `GATConv`. `forward` passes `env` to each layer."""

    def __init__(self, num_envs: int) -> None:
        super().__init__()
        self.conv1 = EnvAttentionConv(
            data.num_features, 8, heads=4, residual=True, num_envs=num_envs
        )
        self.conv2 = EnvAttentionConv(32, 4, residual=True, num_envs=num_envs)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor, env: int = 0) -> torch.Tensor:
        return self.conv2(F.elu(self.conv1(x, edge_index, env=env)), edge_index, env=env)


def train_and_evaluate(reweight: Callable[..., torch.Tensor] | None) -> float:
    torch.manual_seed(0)
    model = GAT(num_envs=1 + len(BIASES)).to(data.x.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    learner = StableLearning(model)

    def compute_node_losses(env: int) -> torch.Tensor:
        out = model(data.x, data.edge_index, env)
        return F.cross_entropy(out[train_mask], data.y[train_mask], reduction="none")

    for _ in range(100):
        # For fixed environments, sample them once before the loop.
        environments = biased_selection(data.y >= 2, BIASES, train_mask)
        for loss in learner.updates(compute_node_losses, train_mask, environments, reweight):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    is_correct = model.eval()(data.x, data.edge_index).argmax(dim=1) == data.y
    return float(is_correct[data.id_test_mask].float().mean())


print(f"stable: accuracy {train_and_evaluate(reweight=None):.3f}")
compute_flow_weights = partial(geometric_reweight, graph=data.edge_index)
print(f"stable+tar: accuracy {train_and_evaluate(reweight=compute_flow_weights):.3f}")
