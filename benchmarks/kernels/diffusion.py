"""The cost of diffusion: the weights against PyTorch's, and the loss against cross-entropy."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from tar_ext import DiffusionLoss, DiffusionReweighter, Graph
from tar_ext.datasets.edges import symmetrize_edges
from tar_ext.methods.diffusion.reweighter import ASCENT_HOPS
from tar_ext.methods.diffusion.targets import RAMP_STEPS, REFRESH_STEPS, WARMUP_STEPS
from tar_ext.models import GCN
from tar_ext.ops.diffusion.reference import compute_random_walk

from .measure import Case, Implementation, create_training_run
from .workloads import create_csr_matrix, load_workload

WORKLOADS = ("twitch", "arxiv")
NUM_CLASSES = {"twitch": 2, "arxiv": 40}
IN_CHANNELS = 128
# The numbers of layers and of hidden channels.
GCN_SIZES = ((2, 64), (3, 300))
LEARNING_RATE = 0.01


class CsrReweighter(DiffusionReweighter):
    """Diffuses with torch's CSR matrix-vector product."""

    def __init__(self, graph: Graph, mask: Tensor) -> None:
        super().__init__(graph, mask)
        edge_index, probability = compute_random_walk(graph, torch.float32)
        self.matrix = create_csr_matrix(edge_index, probability, graph.num_nodes)

    @torch.compiler.disable  # torch.compile does not support sparse tensors
    def _diffuse_losses(self, node_values: Tensor) -> Tensor:
        for _ in range(ASCENT_HOPS):
            node_values = self.matrix.mv(node_values)
        return node_values


def create_cases(name: str, device: torch.device, include_compiled: bool) -> Iterator[Case]:
    num_classes = NUM_CLASSES[name]
    name, edge_index, num_nodes = load_workload(name)
    graph = Graph(symmetrize_edges(edge_index, num_nodes).to(device), num_nodes)
    mask = torch.rand(num_nodes, device=device) < 0.5
    yield Case(name, "weights", _create_reweighters(graph, mask, include_compiled))

    x = torch.randn(num_nodes, IN_CHANNELS, device=device)
    y = torch.randint(num_classes, (num_nodes,), device=device).masked_fill(~mask, -1)
    criterion = DiffusionLoss(graph, y, mask)
    # The most expensive state: past the warm-up, and with the targets enabled on any graph.
    criterion.target_loss.step.fill_(WARMUP_STEPS + RAMP_STEPS)
    criterion.target_loss.gated_weight = 1.0
    cross_entropy = partial(functional.cross_entropy, target=y, ignore_index=-1)

    def create_case(label: str, model: nn.Module, compute_logits: Callable[[], Tensor]) -> Case:
        def create_run(compute_loss: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
            def compute_losses() -> Iterator[Tensor]:
                for _ in range(REFRESH_STEPS):  # one of which refreshes the targets
                    yield compute_loss(compute_logits())

            return create_training_run(model, compute_losses, LEARNING_RATE)

        implementations = [
            Implementation("DiffusionLoss", "tar_ext", create_run(criterion)),
            Implementation("cross-entropy", "baseline", create_run(cross_entropy)),
        ]
        return Case(name, f"{REFRESH_STEPS} steps, {label}", implementations, tolerance=None)

    # The difference in this case is the loss's cost, without the variance of a model's time.
    logits = nn.Parameter(torch.randn(num_nodes, num_classes, device=device))
    yield create_case("no model", nn.ParameterList([logits]), lambda: logits)
    for layers, hidden in GCN_SIZES:
        model = GCN(IN_CHANNELS, num_classes, layers=layers, hidden=hidden).to(device)
        yield create_case(f"GCN {layers} x {hidden}", model, partial(model, x, graph))


def _create_reweighters(graph: Graph, mask: Tensor, include_compiled: bool) -> list[Implementation]:
    loss = torch.empty(int(mask.sum()), device=mask.device).exponential_()
    implementations = [
        Implementation("eager", "tar_ext", partial(DiffusionReweighter(graph, mask), loss)),
        Implementation("torch CSR", "baseline", partial(CsrReweighter(graph, mask), loss)),
    ]
    if include_compiled:
        compiled = torch.compile(DiffusionReweighter(graph, mask), dynamic=False)
        compiled_baseline = torch.compile(CsrReweighter(graph, mask), dynamic=False)
        implementations += [
            Implementation("compiled", "tar_ext", partial(compiled, loss)),
            Implementation("torch CSR, compiled", "baseline", partial(compiled_baseline, loss)),
        ]
    return implementations
