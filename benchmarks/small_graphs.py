"""Times the fused layers and the edge mask against PyG's, where call overhead dominates.

Run `python benchmarks/small_graphs.py`. It prints PyG's time divided by tar_ext's, per case.
"""

import copy
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch_geometric.nn import GATConv, GCNConv
from torch_geometric.utils import dropout_edge, to_undirected

from tar_ext import Graph
from tar_ext.nn import convert

NUM_ROUNDS = 30
DROP_RATE = 0.2


def measure_speedup(run_pyg: Callable[[], object], run_fused: Callable[[], object]) -> float:
    """Returns the ratio of the shortest times of `NUM_ROUNDS` alternating calls."""
    times: dict[Callable[[], object], list[float]] = {run_pyg: [], run_fused: []}
    for _ in range(NUM_ROUNDS):
        for run, seconds in times.items():
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
    return min(times[run_pyg]) / min(times[run_fused])


def run_layer(
    layer: nn.Module,
    x: Tensor,
    edge_index: Tensor,
    edge_weight: Tensor | None,
    is_new: bool,
    backward: bool,
) -> None:
    with torch.set_grad_enabled(backward):
        out = layer(x, edge_index.clone() if is_new else edge_index, edge_weight)
    if backward:
        out.sum().backward()


def benchmark_layers(edge_index: Tensor, num_nodes: int) -> None:
    cases = [
        (GCNConv(16, 7), None),
        (GCNConv(16, 7), torch.rand(edge_index.shape[1])),
        (GCNConv(64, 64), None),
        (GATConv(16, 7), None),
        (GATConv(64, 8, heads=8), None),
    ]
    for pyg_layer, edge_weight in cases:
        fused_layer = convert(copy.deepcopy(pyg_layer))
        x = torch.randn(num_nodes, pyg_layer.in_channels, requires_grad=True)
        columns = []
        for is_new in (False, True):
            for backward in (False, True):
                arguments = (x, edge_index, edge_weight, is_new, backward)
                speedup = measure_speedup(
                    partial(run_layer, pyg_layer, *arguments),
                    partial(run_layer, fused_layer, *arguments),
                )
                columns.append(f"{speedup:5.2f}")
        name = str(pyg_layer) + ("" if edge_weight is None else ", weighted")
        print(f"  {name:26}", *columns)


def benchmark_edge_mask(edge_index: Tensor, num_nodes: int) -> None:
    run_pyg = partial(dropout_edge, edge_index, DROP_RATE, force_undirected=True)
    graphs = [Graph(edge_index, num_nodes) for _ in range(NUM_ROUNDS)]
    remaining = iter(graphs)
    first = measure_speedup(run_pyg, lambda: next(remaining).sample_edge_mask(DROP_RATE))
    later = measure_speedup(run_pyg, lambda: graphs[0].sample_edge_mask(DROP_RATE))
    print(f"  edge mask: first {first:.2f}, later {later:.2f}")


def main() -> None:
    torch.manual_seed(0)
    sampled_dst = torch.arange(1000).repeat_interleave(10)
    graphs = [
        (to_undirected(torch.randint(500, (2, 500))), 500),
        (to_undirected(torch.randint(500, (2, 2500))), 500),
        (torch.stack([torch.randint(8000, sampled_dst.shape), sampled_dst]), 8000),
    ]
    print("columns: same edge_index (forward, both passes), new edge_index (forward, both passes)")
    for edge_index, num_nodes in graphs:
        print(f"{num_nodes} nodes, {edge_index.shape[1]} edges")
        benchmark_layers(edge_index, num_nodes)
        benchmark_edge_mask(edge_index, num_nodes)


if __name__ == "__main__":
    main()
