import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.utils import subgraph

from sample_graphs import path, power_law, stars
from tar_ext import Graph
from tar_ext.graph.sampling import Neighbours, RandomWalks

EDGE_INDEX, NUM_NODES = power_law(200, 1500)
MASK = torch.arange(NUM_NODES) % 3 > 0


@given(st.integers(0, 99), st.integers(1, 3), st.booleans())
def test_sampler_yields_induced_subgraphs(seed, world_size, use_walks):
    sampler = RandomWalks(9, batches=2, coverage=1) if use_walks else Neighbours(50, (2, 2))
    batch_counts = set()
    loss_nodes = []
    for rank in range(world_size):
        loader = sampler.create_loader(Graph(EDGE_INDEX, NUM_NODES), MASK, seed, rank, world_size)
        batches = list(loader.sample_epoch(1))
        batch_counts.add(len(batches))
        for n_id, graph, loss_index in batches:
            expected, _ = subgraph(n_id, EDGE_INDEX, relabel_nodes=True, num_nodes=NUM_NODES)
            assert sorted(graph.edge_index.t().tolist()) == sorted(expected.t().tolist())
            assert len(n_id) <= (9 * 4 if use_walks else len(loss_index) * (1 + 2 + 4))
            loss_nodes += n_id[loss_index].tolist()
    assert len(batch_counts) == 1
    assert MASK[loss_nodes].all()
    if not use_walks:
        assert sorted(loss_nodes) == MASK.nonzero().squeeze(1).tolist()


def test_neighbor_sampler_is_uniform_without_replacement():
    edge_index, num_nodes = stars(10)
    graph = Graph(edge_index.flip(0), num_nodes)
    mask = torch.arange(num_nodes) == 0
    loader = Neighbours(1, (5,)).create_loader(graph, mask, seed=0, rank=0, world_size=1)
    n_id = torch.stack([next(loader.sample_epoch(epoch)).n_id for epoch in range(400)])
    assert n_id.shape == (400, 6)
    frequency = torch.bincount(n_id.flatten())[1:] / 400
    assert_close(frequency, torch.full((10,), 0.5), atol=0.08, rtol=0)


def test_random_walks_follow_edges():
    mask = torch.ones(1000, dtype=torch.bool)
    sampler = RandomWalks(1, coverage=1)
    loader = sampler.create_loader(Graph(*path(1000)), mask, seed=0, rank=0, world_size=1)
    assert [batch.n_id.diff().tolist() for batch in loader.sample_epoch(1)] == [[1, 1, 1]] * 10
