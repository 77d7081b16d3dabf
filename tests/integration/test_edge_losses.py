"""One loss per edge is not read as one per node."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data

from tar_ext import flow_densities, geometric_reweight, geometric_reweight_reference
from tar_ext.methods import TAR, StableLearning
from tar_ext.models import GAT

NUM_NODES = 50
EDGE_INDEX = torch.randint(NUM_NODES, (2, 200), generator=torch.Generator().manual_seed(0))
X = torch.ones(NUM_NODES, 3)


@pytest.mark.parametrize(
    "reweight", [geometric_reweight, flow_densities, geometric_reweight_reference]
)
@pytest.mark.parametrize("num_losses", [100, 200, 400])
def test_flow_with_edge_losses_raises(reweight, num_losses):
    loss = torch.ones(num_losses)
    for graph in (EDGE_INDEX, Data(edge_index=EDGE_INDEX)):
        for mask in (None, loss > 0):
            with pytest.raises(ValueError, match=r"one entry per edge.*span 50.*num_nodes="):
                reweight(loss, graph, mask=mask)
    assert len(reweight(loss, EDGE_INDEX, num_nodes=num_losses)) == num_losses


def test_compiled_flow_with_edge_losses_raises():
    reweight = torch.compile(geometric_reweight, backend="aot_eager", fullgraph=True)
    cycle = torch.stack([torch.arange(200), torch.arange(200).roll(1)])
    assert_close(reweight(torch.ones(200), cycle), torch.full((200,), 1 / 200))
    with pytest.raises(RuntimeError, match="one entry per edge"):
        reweight(torch.ones(200), EDGE_INDEX)


@pytest.mark.parametrize("num_edges", [50, 100, 200])
def test_flow_accepts_nodes_that_are_isolated_by_chance(num_edges):
    generator = torch.Generator().manual_seed(0)
    for _ in range(100):
        edge_index = torch.randint(100, (2, num_edges), generator=generator)
        assert_close(geometric_reweight(torch.ones(100), edge_index), torch.full((100,), 0.01))


@pytest.mark.parametrize("mask", [None, X[:, 0] > 0, torch.ones(200, dtype=torch.bool)])
def test_tar_loss_with_edge_losses_raises(mask):
    tar = TAR()
    tar.extrapolate(X, EDGE_INDEX, 0.0)
    with pytest.raises(ValueError, match="200 entries"):
        tar.loss(torch.ones(200), mask)


@pytest.mark.parametrize("mask_size", [NUM_NODES, 200])
def test_stable_learning_with_edge_losses_raises(mask_size):
    mask = torch.ones(mask_size, dtype=torch.bool)
    updates = StableLearning(GAT(3, 2, hidden=4, num_envs=3)).updates(
        lambda env: torch.ones(200),
        mask,
        mask.expand(2, -1),
        partial(geometric_reweight, graph=EDGE_INDEX),
    )
    with pytest.raises(ValueError, match=r"returned 200 losses|one entry per edge"):
        next(updates)
