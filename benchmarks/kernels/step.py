"""One training step of the GOOD benchmark's GCN (3 layers of 300), with and without TAR."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor

from tar_ext import Graph, geometric_reweight
from tar_ext.datasets.edges import symmetrize_edges
from tar_ext.methods import TAR
from tar_ext.models import GCN

from .measure import Case, Category, Implementation, create_training_run
from .workloads import load_workload

WORKLOADS = ("700-nodes", "twitch", "arxiv")
IN_CHANNELS = 128
HIDDEN_CHANNELS = 300
NUM_CLASSES = 2
ARXIV_NUM_CLASSES = 40
LEARNING_RATE = 0.01


class PygGCN(nn.Module):
    """The architecture of `tar_ext.models.GCN`, built from PyG's layers."""

    def __init__(self, num_classes: int, normalize: bool = True) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            GCNConv(in_channels, HIDDEN_CHANNELS, normalize=normalize)
            for in_channels in (IN_CHANNELS, HIDDEN_CHANNELS, HIDDEN_CHANNELS)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(HIDDEN_CHANNELS) for _ in self.convs)
        self.classifier = nn.Linear(HIDDEN_CHANNELS, num_classes)

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        for index, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            x = norm(conv(x, edge_index, edge_weight))
            if index < len(self.convs) - 1:
                x = x.relu_()
            x = functional.dropout(x, 0.5, self.training)
        return self.classifier(x)


def create_dense_products(x: Tensor, num_classes: int) -> Callable[[], Tensor]:
    """Returns a function that runs only the matrix products of a step, as torch's layers would."""
    sizes = (IN_CHANNELS, HIDDEN_CHANNELS, HIDDEN_CHANNELS, HIDDEN_CHANNELS, num_classes)
    layers = [nn.Linear(size, next_size, bias=False) for size, next_size in pairwise(sizes)]
    model = nn.Sequential(*layers).to(x.device)
    grad_out = x.new_ones(len(x), num_classes)
    return lambda: torch.autograd.grad(model(x), list(model.parameters()), grad_out)[0]


def create_cases(name: str, device: torch.device, include_compiled: bool) -> Iterator[Case]:
    is_arxiv = name == "arxiv"
    num_classes = ARXIV_NUM_CLASSES if is_arxiv else NUM_CLASSES
    name, edge_index, num_nodes = load_workload(name)
    edge_index = symmetrize_edges(edge_index, num_nodes).to(device)
    graph = Graph(edge_index, num_nodes)
    x = torch.randn(num_nodes, IN_CHANNELS, device=device)
    mask = torch.rand(num_nodes, device=device) < 0.5
    y = torch.randint(num_classes, (num_nodes,), device=device).masked_fill(~mask, -1)
    fixed_losses = torch.empty(num_nodes, device=device).exponential_()
    tar = TAR(edge_drop=0.2, feature_mask=0.2)
    tar_model = GCN(IN_CHANNELS, num_classes).to(device)

    def compute_tar_losses() -> Iterator[Tensor]:
        # A positive progress enables the feature swap.
        augmented_x, augmented_graph = tar.extrapolate(x, graph, progress=0.5, mask=mask)
        logits = tar_model(augmented_x, augmented_graph)
        yield tar.loss(functional.cross_entropy(logits, y, reduction="none", ignore_index=-1), mask)

    def run_flow() -> Tensor:
        return geometric_reweight(fixed_losses, graph, mask=mask, edge_weight=tar.edge_mask)

    def create_erm_step(
        label: str, category: Category, model: nn.Module, *graph_args: Tensor | Graph | None
    ) -> Implementation:
        def compute_losses() -> Iterator[Tensor]:
            yield functional.cross_entropy(model(x, *graph_args), y, ignore_index=-1)

        run = create_training_run(model.to(device), compute_losses, LEARNING_RATE)
        return Implementation(label, category, run)

    # The CSR and compiled baselines normalize the graph once, outside the timed region.
    looped_edge_index, edge_weight = gcn_norm(edge_index, None, num_nodes)
    adjacency = to_torch_csr_tensor(looped_edge_index.flip(0), edge_weight, num_nodes)
    run_tar = create_training_run(tar_model, compute_tar_losses, LEARNING_RATE)
    implementations = [
        Implementation("tar_ext, TAR", "tar_ext", run_tar),
        create_erm_step("tar_ext, ERM", "tar_ext", GCN(IN_CHANNELS, num_classes), graph),
        Implementation("the flow alone", "informational", run_flow),
    ]
    if is_arxiv:
        run_products = create_dense_products(x, num_classes)
        implementations.append(Implementation("dense products", "informational", run_products))
    else:  # On Arxiv, each layer's messages would take 3 GB.
        model = PygGCN(num_classes)
        implementations.append(create_erm_step("PyG, edge_index", "baseline", model, edge_index))
    model = PygGCN(num_classes, normalize=False)
    implementations.append(create_erm_step("PyG, CSR", "baseline", model, adjacency))
    if include_compiled and not is_arxiv:
        model = PygGCN(num_classes, normalize=False)
        model.compile()
        implementations.append(
            create_erm_step("PyG, compiled", "baseline", model, looped_edge_index, edge_weight)
        )
    yield Case(name, "training step", implementations, tolerance=None)  # Dropout is random.
