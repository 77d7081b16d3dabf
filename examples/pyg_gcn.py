"""Trains a plain PyG GCN on ogbn-arxiv or Twitch. The two marked lines add the reweighting."""

import argparse

import torch
import torch.nn.functional as F
from torch_geometric.nn import GCNConv

from tar_ext import geometric_reweight
from tar_ext.datasets import load_benchmark
from tar_ext.metrics import METRICS

# The test nodes are the latest papers of Arxiv, or the users of other languages on Twitch.
BENCHMARK_NAMES = {"arxiv": "arxiv-time", "twitch": "twitch"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dataset", choices=BENCHMARK_NAMES, default="twitch")
parser.add_argument("--epochs", type=int, default=50)
parser.add_argument("--hidden-channels", type=int, default=32)
parser.add_argument("--lr", type=float, default=0.03)
args = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
task = load_benchmark(BENCHMARK_NAMES[args.dataset], shift="covariate")
data = task.data.to(device)


class GCN(torch.nn.Module):
    def __init__(self, in_channels: int, hidden_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv1 = GCNConv(in_channels, hidden_channels, cached=True)
        self.norm = torch.nn.BatchNorm1d(hidden_channels)
        self.conv2 = GCNConv(hidden_channels, out_channels, cached=True)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.conv1(x, edge_index)).relu()
        x = F.dropout(x, 0.5, self.training)
        return self.conv2(x, edge_index)


model = GCN(data.num_features, args.hidden_channels, task.num_classes).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)


def train_epoch() -> float:
    model.train()
    optimizer.zero_grad()
    out = model(data.x, data.edge_index)
    loss = F.cross_entropy(out[data.train_mask], data.y[data.train_mask], reduction="none")
    weights = geometric_reweight(loss, data.edge_index, mask=data.train_mask)  # new
    (weights * loss).sum().backward()  # was: loss.mean().backward()
    optimizer.step()
    return loss.mean().item()


@torch.no_grad()
def evaluate() -> str:
    model.eval()
    out = model(data.x, data.edge_index)
    compute_score = METRICS[task.metric]
    scores = []
    for split in ("id_test", "val", "test"):
        mask = data[f"{split}_mask"]
        scores.append(f"{split} {compute_score(out[mask], data.y[mask]):.3f}")
    return f"{task.metric}: {', '.join(scores)}"


for epoch in range(1, args.epochs + 1):
    print(f"epoch {epoch}: loss {train_epoch():.3f}")
    if epoch % 10 == 0 or epoch == args.epochs:
        print(evaluate())
