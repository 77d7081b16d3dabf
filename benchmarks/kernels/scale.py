"""Graph preparation, the flow and attention on growing graphs. Requires about 10 GB of memory."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tar_ext import Graph, geometric_reweight
from tar_ext.nn import EnvAttentionConv
from tar_ext.testing import generate_star_graph

from .flow import NUM_STEPS, FlowBenchmark
from .measure import Case, Implementation
from .workloads import Workload, generate_arxiv_sized_graph

GENERATORS = {
    "arxiv-x1": partial(generate_arxiv_sized_graph, scale=1),
    "arxiv-x10": partial(generate_arxiv_sized_graph, scale=10),
    "100m-edges": partial(generate_arxiv_sized_graph, scale=85.75),
    "star": partial(generate_star_graph, num_leaves=5_000_000),
}
WORKLOADS = tuple(GENERATORS)
IN_CHANNELS = 128
_FLOW_IMPLEMENTATIONS = ("prepared Graph", "eager PyTorch", "torch.compile")


def create_cases(name: str, device: torch.device, include_compiled: bool) -> Iterator[Case]:
    edge_index, num_nodes = GENERATORS[name]()
    workload = Workload(name, edge_index.to(device), num_nodes)
    mask = torch.rand(num_nodes, device=device) < 0.5
    loss = torch.empty(num_nodes, device=device).exponential_()

    yield _create_preparation_case(workload, loss, mask)
    if name == "100m-edges":
        yield _create_thread_case(workload, loss, mask, {torch.get_num_threads()})
    elif name == "star":
        yield _create_thread_case(workload, loss, mask, {1, torch.get_num_threads()})
    else:
        yield _create_flow_case(workload, device, include_compiled)
        yield _create_attention_case(workload, device)


def _create_preparation_case(workload: Workload, loss: Tensor, mask: Tensor) -> Case:
    def prepare_graph() -> Tensor:
        graph = Graph(workload.edge_index, workload.num_nodes)
        return geometric_reweight(loss, graph, mask=mask, steps=0)

    implementation = Implementation("Graph and its layout", "tar_ext", prepare_graph)
    return Case(workload.name, "preparation", [implementation], tolerance=None)


def _create_thread_case(
    workload: Workload, loss: Tensor, mask: Tensor, thread_counts: set[int]
) -> Case:
    graph = Graph(workload.edge_index, workload.num_nodes)

    def run_flow(num_threads: int) -> Tensor:
        torch.set_num_threads(num_threads)
        return geometric_reweight(loss, graph, mask=mask, steps=NUM_STEPS)

    # The largest count runs last, which restores torch's original setting.
    implementations = [
        Implementation(f"{count} thread(s)", "tar_ext", partial(run_flow, count))
        for count in sorted(thread_counts)
    ]
    return Case(workload.name, "flow", implementations, tolerance=None)


def _create_flow_case(workload: Workload, device: torch.device, include_compiled: bool) -> Case:
    case = FlowBenchmark(workload, device, include_compiled).create_all_edges_case()
    implementations = [
        implementation
        for implementation in case.implementations
        if implementation.name in _FLOW_IMPLEMENTATIONS
    ]
    return Case(workload.name, "flow", implementations)


def _create_attention_case(workload: Workload, device: torch.device) -> Case:
    layer = EnvAttentionConv(IN_CHANNELS, 8, heads=8).to(device)
    graph = Graph(workload.edge_index, workload.num_nodes)
    x = torch.randn(workload.num_nodes, IN_CHANNELS, device=device)

    def run_forward_backward() -> Tensor:
        return torch.autograd.grad(layer(x, graph).sum(), list(layer.parameters()))[0]

    implementation = Implementation("prepared Graph", "tar_ext", run_forward_backward)
    return Case(workload.name, "attention, 8 x 8", [implementation], tolerance=None)
