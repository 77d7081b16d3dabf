"""`diffuse` against dense matrix powers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sample_graphs import power_law
from tar_ext import Graph
from tar_ext.ops.diffusion import diffuse, kernels
from tar_ext.ops.diffusion.self_test import compare_diffusion


def diffuse_densely(x, edge_index, edge_weight, hops, teleport):
    adjacency = torch.zeros(len(x), len(x), dtype=torch.float64)
    for (src, dst), weight in zip(edge_index.t().tolist(), edge_weight.tolist(), strict=True):
        adjacency[src, dst] = adjacency[dst, src] = max(weight, adjacency[src, dst])
    adjacency.fill_diagonal_(1)
    transition = adjacency / adjacency.sum(dim=1, keepdim=True)
    out = x.double()
    for _ in range(hops):
        out = (1 - teleport) * transition @ out + teleport * x.double()
    return out


@given(
    seed=st.integers(0, 1000),
    num_nodes=st.integers(1, 60),
    num_edges=st.integers(0, 200),
    trailing_shape=st.sampled_from([(), (1,), (3,), (17,)]),
    weighting=st.sampled_from(["none", "float", "mask"]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    hops=st.integers(0, 5),
    teleport=st.sampled_from([0.0, 0.3, 1.0]),
)
def test_diffuse_matches_dense_powers(
    backend, device, seed, num_nodes, num_edges, trailing_shape, weighting, dtype, hops, teleport
):
    generator = torch.Generator().manual_seed(seed)
    edge_index = torch.randint(num_nodes, (2, num_edges), generator=generator)
    x = torch.randn(num_nodes, *trailing_shape, generator=generator, dtype=dtype)
    values = 3 * torch.rand(num_edges, generator=generator)
    edge_weight = {"none": None, "float": values, "mask": values > 1}[weighting]
    dense_weight = torch.ones(num_edges) if edge_weight is None else edge_weight.float()
    expected = diffuse_densely(x, edge_index, dense_weight, hops, teleport)

    graph = Graph(edge_index, num_nodes, edge_weight).to(device)
    actual = diffuse(x.to(device), graph, hops, teleport)

    torch.testing.assert_close(actual.cpu(), expected.to(dtype))


def test_diffuse_with_wrong_row_count_raises():
    with pytest.raises(ValueError, match=r"x has shape \[3\]; expected \[2\]"):
        diffuse(torch.ones(3), Graph(torch.tensor([[0], [1]]), 2), hops=1)


def test_diffusion_kernels_match_reference_at_every_tile_size(cpu_library):
    edge_index, num_nodes = power_law(300, 3000)
    generator = torch.Generator().manual_seed(0)
    for edge_weight in (None, torch.rand(3000, generator=generator)):
        graph = Graph(edge_index, num_nodes, edge_weight)
        for num_channels in (1, 2, 3, 7, 8, 13, 40, 70):
            x = torch.randn(num_nodes, num_channels, generator=generator)
            error, _ = compare_diffusion(x, graph, hops=4, teleport=0.3, device=x.device)
            assert error < 1e-6


def test_compiled_diffuse_reuses_transition_probabilities(cpu_library, monkeypatch):
    edge_index, num_nodes = power_law(30, 100)
    graph = Graph(edge_index, num_nodes, torch.arange(100.0))
    other_graph = graph.with_edge_weight(torch.arange(100.0).flip(0))
    x = torch.arange(30.0)
    expected = [diffuse(x, graph, 2), diffuse(x, other_graph, 2)]
    monkeypatch.delattr(kernels, "compute_random_walk")
    compiled = torch.compile(diffuse, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close([compiled(x, graph, 2), compiled(x, other_graph, 2)], expected)
