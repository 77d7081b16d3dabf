"""A training step of PyG's `GCN` and `GAT` models, before and after `tar_ext.nn.convert`."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.nn.models import GAT, GCN
from torch_geometric.utils import to_torch_csr_tensor

from tar_ext.datasets.edges import symmetrize_edges
from tar_ext.nn import convert

from .measure import Case, Category, Implementation, create_training_run
from .workloads import load_workload

WORKLOADS = ("arxiv",)
MODEL_SIZES = {"in_channels": 128, "hidden_channels": 128, "num_layers": 3, "out_channels": 40}
NUM_HEADS = 4
LEARNING_RATE = 0.01


def create_cases(name: str, device: torch.device, include_compiled: bool) -> Iterator[Case]:
    name, edge_index, num_nodes = load_workload(name)
    edge_index = symmetrize_edges(edge_index, num_nodes).to(device)
    x = torch.randn(num_nodes, MODEL_SIZES["in_channels"], device=device)
    y = torch.randint(MODEL_SIZES["out_channels"], (num_nodes,), device=device)

    def create_step(
        label: str, category: Category, model: nn.Module, *graph_args: Tensor
    ) -> Implementation:
        def compute_losses() -> Iterator[Tensor]:
            yield functional.cross_entropy(model(x, *graph_args), y)

        run = create_training_run(model.to(device), compute_losses, LEARNING_RATE)
        return Implementation(label, category, run)

    def create_case(
        label: str, model: nn.Module, prepared_model: nn.Module, *prepared_args: Tensor
    ) -> Case:
        """`prepared_model` gets its self loops and normalization outside the timed region."""
        prepared_model.load_state_dict(model.state_dict())
        implementations = [
            create_step("converted", "tar_ext", convert(copy.deepcopy(model)), edge_index),
            create_step("PyG, edge_index", "baseline", model, edge_index),
        ]
        if isinstance(model, GCN):  # GATConv has no sparse product
            matrix = to_torch_csr_tensor(looped_edge_index.flip(0), edge_weight, num_nodes)
            csr_model = copy.deepcopy(prepared_model)
            implementations.append(create_step("PyG, CSR", "baseline", csr_model, matrix))
        if include_compiled:
            prepared_model.compile(dynamic=False)
            implementations.append(
                create_step("PyG, compiled", "baseline", prepared_model, *prepared_args)
            )
        return Case(name, f"{label} step", implementations)

    looped_edge_index, edge_weight = gcn_norm(edge_index, None, num_nodes)
    prepared_gcn = GCN(**MODEL_SIZES, normalize=False)
    yield create_case("GCN", GCN(**MODEL_SIZES), prepared_gcn, looped_edge_index, edge_weight)
    prepared_gat = GAT(**MODEL_SIZES, heads=NUM_HEADS, add_self_loops=False)
    yield create_case("GAT", GAT(**MODEL_SIZES, heads=NUM_HEADS), prepared_gat, looped_edge_index)
