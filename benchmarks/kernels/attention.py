"""`EnvAttentionConv` against `GATConv`: one layer's two passes, and a stable-learning iteration."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.nn import GATConv
from torch_geometric.utils import add_self_loops

from tar_ext import Graph
from tar_ext.datasets import load_biased
from tar_ext.datasets.edges import symmetrize_edges
from tar_ext.methods import Stable, StableLearning, biased_selection
from tar_ext.models import GAT
from tar_ext.nn import EnvAttentionConv

from .attention_baselines import PygStableGAT, SparsePattern, run_sparse_attention
from .measure import Case, Category, Implementation, capture_cuda_graph, create_training_run
from .workloads import Workload, load_workload

WORKLOADS = ("citeseer", "twitch", "arxiv")
# The numbers of heads and of channels per head.
LAYER_SHAPES = {"citeseer": ((8, 8), (1, 250)), "twitch": ((8, 8), (3, 37), (1, 250))}
IN_CHANNELS = 128
LEARNING_RATE = 0.005
_CAPTURABLE_IMPLEMENTATIONS = ("prepared Graph", "GATConv", "GATConv, compiled")


def create_cases(name: str, device: torch.device, include_compiled: bool) -> Iterator[Case]:
    workload = _load_citeseer() if name == "citeseer" else load_workload(name)
    benchmark = AttentionBenchmark(workload, device, include_compiled)
    if name == "arxiv":
        # GATConv would require more than 24 GB.
        yield benchmark.create_iteration_case(
            heads=1, channels=250, num_classes=40, include_baselines=False
        )
        return
    for heads, channels in LAYER_SHAPES[name]:
        case = benchmark.create_layer_case(heads, channels)
        yield case
        if device.type == "cuda":
            # On a GPU, Python overhead dominates a layer's time. A CUDA graph removes it.
            replays = [
                capture_cuda_graph(implementation)
                for implementation in case.implementations
                if implementation.name in _CAPTURABLE_IMPLEMENTATIONS
            ]
            yield Case(case.workload, f"{case.name}, captured", replays)
    yield benchmark.create_iteration_case(
        heads=8, channels=8, num_classes=6, include_baselines=True
    )


def _load_citeseer() -> Workload:
    try:
        data = load_biased("citeseer", download=False).data
    except FileNotFoundError:
        num_nodes = 3327
        edge_index = torch.randint(num_nodes, (2, 4552), generator=torch.Generator())
        return Workload("citeseer-sized", edge_index, num_nodes)
    return Workload("citeseer", data.edge_index, data.num_nodes)


class AttentionBenchmark:
    """Random features on one graph, and the cases that run on them."""

    def __init__(self, workload: Workload, device: torch.device, include_compiled: bool) -> None:
        self.workload_name = workload.name
        self.num_nodes = workload.num_nodes
        self.device = device
        self.include_compiled = include_compiled
        self.x = torch.randn(self.num_nodes, IN_CHANNELS, device=device)
        self.edge_index = symmetrize_edges(workload.edge_index, self.num_nodes).to(device)
        self.graph = Graph(self.edge_index, self.num_nodes)
        # The baselines get their self loops outside the timed region.
        self.looped_edge_index, _ = add_self_loops(self.edge_index, num_nodes=self.num_nodes)

    def create_layer_case(self, heads: int, channels: int) -> Case:
        x = self.x
        pyg_layer = GATConv(IN_CHANNELS, channels, heads).to(self.device)
        fused_layer = EnvAttentionConv.from_gat(pyg_layer)
        pyg_layer.add_self_loops = False
        pattern = SparsePattern(self.looped_edge_index, self.num_nodes)
        grad_out = torch.randn(self.num_nodes, heads * channels, device=self.device)

        def create_implementation(
            label: str, layer: nn.Module, forward: Callable[[], Tensor]
        ) -> Implementation:
            parameters = [
                layer.get_parameter(name) for name in ("lin.weight", "att_src", "att_dst", "bias")
            ]

            def run_forward_backward() -> Tensor:
                return torch.autograd.grad(forward(), parameters, grad_out)[0]

            category: Category = "tar_ext" if layer is fused_layer else "baseline"
            return Implementation(label, category, run_forward_backward)

        fused_forwards = {
            "prepared Graph": partial(fused_layer, x, self.graph),
            "same edge_index": partial(fused_layer, x, self.edge_index),
            "new edge_index": lambda: fused_layer(x, self.edge_index.detach()),
        }
        pyg_forwards = {
            "GATConv": partial(pyg_layer, x, self.looped_edge_index),
            "softmax and torch.sparse": partial(run_sparse_attention, pyg_layer, pattern, x),
        }
        if self.include_compiled:
            compiled_layer = torch.compile(pyg_layer, dynamic=False)
            pyg_forwards["GATConv, compiled"] = partial(compiled_layer, x, self.looped_edge_index)
        implementations = [
            create_implementation(label, layer, forward)
            for layer, forwards in ((fused_layer, fused_forwards), (pyg_layer, pyg_forwards))
            for label, forward in forwards.items()
        ]
        return Case(self.workload_name, f"layer, {heads} x {channels}", implementations)

    def create_iteration_case(
        self, heads: int, channels: int, num_classes: int, include_baselines: bool
    ) -> Case:
        mask = torch.rand(self.num_nodes, device=self.device) < 0.5
        y = torch.randint(num_classes, (self.num_nodes,), device=self.device).masked_fill(~mask, -1)
        environments = biased_selection(y >= num_classes // 2, Stable().biases, mask)
        model = GAT(
            IN_CHANNELS,
            num_classes,
            hidden=heads * channels,
            layers=2,
            heads=heads,
            classifier=False,
            num_envs=len(environments) + 1,
        ).to(self.device)

        def compute_node_losses(env: int) -> Tensor:
            logits = model(self.x, self.graph, env=env)
            return functional.cross_entropy(logits, y, reduction="none", ignore_index=-1)

        def create_baseline(label: str, is_compiled: bool) -> Implementation:
            data = Data(x=self.x, y=y, edge_index=self.looped_edge_index, train_mask=mask)
            baseline = PygStableGAT(data, environments, heads, heads * channels, num_classes)
            baseline.to(self.device)
            if is_compiled:
                baseline.compile(dynamic=False)
            run = create_training_run(baseline, baseline.compute_losses, LEARNING_RATE)
            return Implementation(label, "baseline", run)

        updates = partial(StableLearning(model).updates, compute_node_losses, mask, environments)
        run_fused = create_training_run(model, updates, LEARNING_RATE)
        implementations = [Implementation("prepared Graph", "tar_ext", run_fused)]
        if include_baselines:
            implementations.append(create_baseline("GATConv", is_compiled=False))
            if self.include_compiled:
                implementations.append(create_baseline("GATConv, compiled", is_compiled=True))
        case_name = f"iteration, {heads} x {channels}"
        return Case(self.workload_name, case_name, implementations, tolerance=None)
