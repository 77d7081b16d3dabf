"""SpMM against torch's CSR products, at widths from 1 to 512 and in bfloat16."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from tar_ext import Graph
from tar_ext.datasets.edges import symmetrize_edges
from tar_ext.graph import Adjacency
from tar_ext.ops.spmm import ConstantEdgeWeight, spmm

from .measure import Case, Implementation
from .workloads import create_csr_matrix, load_workload

WORKLOADS = ("arxiv",)
WIDTHS = (1, 2, 4, 7, 16, 40, 64, 128, 256, 512)
BFLOAT16_WIDTH = 256


def create_cases(name: str, device: torch.device, include_compiled: bool) -> Iterator[Case]:
    name, edge_index, num_nodes = load_workload(name)
    edge_index = symmetrize_edges(edge_index, num_nodes).to(device)
    edge_index, edge_weight = gcn_norm(edge_index, None, num_nodes)
    adjacency = Adjacency.from_graph(Graph(edge_index, num_nodes))
    constant_weight = ConstantEdgeWeight(edge_weight.unsqueeze(1))
    matrix = create_csr_matrix(edge_index, edge_weight, num_nodes)

    def run_spmm(x: Tensor) -> Tensor:
        return spmm(adjacency, constant_weight, x.unsqueeze(1)).squeeze(1)

    def run_torch_mv(x: Tensor) -> Tensor:
        return matrix.mv(x.squeeze(1)).unsqueeze(1)

    for width in WIDTHS:
        x = torch.randn(num_nodes, width, device=device)
        baselines = {"torch CSR": partial(matrix.mm, x)}
        if width == 1:
            baselines["torch CSR, mv"] = partial(run_torch_mv, x)
        if device.type == "cpu":
            # With `reduce`, torch runs its own kernel instead of MKL's.
            baselines["torch CSR, reduce"] = partial(torch.sparse.mm, matrix, x, "sum")
        implementations = [Implementation("spmm", "tar_ext", partial(run_spmm, x))]
        implementations += [Implementation(key, "baseline", run) for key, run in baselines.items()]
        yield Case(name, f"width {width}", implementations)

    x = torch.randn(num_nodes, BFLOAT16_WIDTH, device=device)
    implementations = [
        Implementation("spmm in float32", "baseline", partial(run_spmm, x)),
        Implementation("spmm", "tar_ext", partial(run_spmm, x.bfloat16())),
    ]
    yield Case(name, f"bfloat16, width {BFLOAT16_WIDTH}", implementations, tolerance=1e-2)
