"""The methods on mini-batches from PyG's loaders and from the trainer's samplers."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader, RandomNodeLoader
from torch_geometric.utils import subgraph

from sample_graphs import power_law
from tar_ext import geometric_reweight, geometric_reweight_reference
from tar_ext.datasets import load_benchmark
from tar_ext.experiments.batches import generate_minibatches, make_full_batch
from tar_ext.graph.sampling import RandomWalks
from tar_ext.methods import TAR, StableLearning, WholeGraphWeights, biased_selection
from tar_ext.models import GAT

EDGE_INDEX, NUM_NODES = power_law(200, 1500)
MASK = torch.arange(NUM_NODES) % 3 > 0
LOSS = torch.rand(NUM_NODES, generator=torch.Generator().manual_seed(0)) * 3
DATA = Data(
    x=LOSS[:, None],
    edge_index=EDGE_INDEX,
    y=MASK.cumsum(0) % 2,
    train_mask=MASK,
    n_id=torch.arange(NUM_NODES),
)


def generate_one_hop_batches():
    """Yields batches in `NeighborLoader`'s format: seed nodes first, and only edges into them."""
    for seed_nodes in MASK.nonzero().squeeze(1).split(32):
        edge_index = EDGE_INDEX[:, torch.isin(EDGE_INDEX[1], seed_nodes)]
        neighbors = edge_index[0].unique()
        n_id = torch.cat([seed_nodes, neighbors[~torch.isin(neighbors, seed_nodes)]])
        edge_index, _ = subgraph(n_id, edge_index, relabel_nodes=True, num_nodes=NUM_NODES)
        yield Data(DATA.x[n_id], edge_index, y=DATA.y[n_id], n_id=n_id, batch_size=len(seed_nodes))


def create_neighbor_loader():
    if not (find_spec("torch_sparse") or find_spec("pyg_lib")):
        pytest.skip("requires pyg-lib or torch-sparse")
    return NeighborLoader(DATA, [4, 4], input_nodes=MASK, batch_size=32, shuffle=True)


def compute_node_losses(model, batch, env):
    return functional.cross_entropy(model(batch.x, batch, env=env), batch.y, reduction="none")


@pytest.mark.parametrize(
    "create_loader",
    [
        generate_one_hop_batches,
        partial(RandomNodeLoader, DATA, 3, shuffle=True),
        create_neighbor_loader,
    ],
    ids=["one_hop", "RandomNodeLoader", "NeighborLoader"],
)
def test_methods_accept_loader_batches(create_loader):
    torch.manual_seed(0)
    batches = list(create_loader())
    model = GAT(1, 2, hidden=4, layers=2, num_envs=3)
    tar = TAR(edge_drop=0.2)
    whole_graph_weights = WholeGraphWeights(DATA, MASK, refresh=len(batches))
    for batch in batches:
        if "batch_size" in batch:
            mask = torch.arange(batch.num_nodes) < batch.batch_size
            loss = LOSS[batch.n_id[mask]]
            weights = geometric_reweight(loss, batch)  # the seed nodes are the default mask
        else:
            mask = batch.train_mask
            loss = LOSS[batch.n_id[mask]]
            weights = geometric_reweight(loss, batch, mask=mask)
        symmetric_edge_index = torch.cat([batch.edge_index, batch.edge_index.flip(0)], dim=1)
        assert_close(weights, geometric_reweight_reference(loss, symmetric_edge_index, mask=mask))

        _, edge_index = tar.extrapolate(batch.x, batch.edge_index, 0.5, mask=mask)
        expected = geometric_reweight_reference(loss, edge_index, mask=mask) @ loss
        assert_close(tar.loss(loss, mask), expected)

        env_masks = biased_selection(batch.y == 1, [0.2, 0.8], mask)
        node_losses = partial(compute_node_losses, model, batch)
        updates = StableLearning(model).updates(node_losses, mask, env_masks)
        assert [bool(update_loss > 0) for update_loss in updates] == [True] * 3

        whole_graph_weights(loss, batch.n_id[mask])
    expected = geometric_reweight_reference(LOSS, EDGE_INDEX, mask=MASK)
    assert_close(whole_graph_weights.weights, expected)


def test_random_walk_correction_removes_degree_bias():
    device = torch.device("cpu")
    full_batch = make_full_batch(load_benchmark("cbas"), device, allow_sparse=False)
    degree = torch.bincount(full_batch.graph.edge_index[0]).float()
    sampler = RandomWalks(50, batches=200)
    loader = sampler.create_loader(full_batch.graph, full_batch.mask, seed=0, rank=0, world_size=1)
    batches = list(generate_minibatches(full_batch, loader, 1, device))
    corrected_mean = sum(batch.shares() @ degree[batch.n_id] for batch in batches) / 200
    uncorrected_mean = sum(degree[batch.n_id].mean() for batch in batches) / 200
    assert float(corrected_mean) == pytest.approx(float(degree[full_batch.mask].mean()), rel=0.03)
    assert uncorrected_mean > 1.3 * corrected_mean
