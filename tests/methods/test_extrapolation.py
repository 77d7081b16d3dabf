"""`TAR.extrapolate` with edge attributes and with batches of graphs."""

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch, Data

from sample_graphs import power_law
from tar_ext import Graph, geometric_reweight
from tar_ext.methods import TAR

EDGE_INDEX, NUM_NODES = power_law(40, 200)
X = torch.arange(NUM_NODES, dtype=torch.float).unsqueeze(1)  # a row identifies its node
EDGE_WEIGHT = torch.linspace(0.5, 2, EDGE_INDEX.shape[1])
EDGE_ATTR = EDGE_INDEX.t().float()  # a row identifies its edge


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def test_extrapolate_drops_edge_weights_and_attributes_with_edges():
    tar = TAR(edge_drop=0.5, feature_swap=0)
    _, edge_index, edge_weight, edge_attr = tar.extrapolate(
        X, EDGE_INDEX, edge_weight=EDGE_WEIGHT, edge_attr=EDGE_ATTR
    )
    assert 0 < edge_index.shape[1] < EDGE_INDEX.shape[1]
    assert_close(edge_attr, edge_index.t().float())
    assert_close(edge_weight, EDGE_WEIGHT[tar.edge_mask])
    losses = torch.rand(NUM_NODES)
    tar.loss(losses)
    options = {"steps": tar.steps, "beta": tar.beta, "step_size": tar.step_size}
    expected = geometric_reweight(losses, edge_index, edge_weight=edge_weight, **options)
    assert_close(tar.weights, expected)


def test_extrapolate_zeroes_learnable_weights_of_graph():
    tar = TAR(edge_drop=0.5, feature_swap=0)
    parameter = torch.nn.Parameter(EDGE_WEIGHT.clone())
    _, graph, edge_weight = tar.extrapolate(X, Graph(EDGE_INDEX, NUM_NODES), edge_weight=parameter)
    assert_close(edge_weight, EDGE_WEIGHT * tar.edge_mask)
    graph.edge_weight.sum().backward()
    assert_close(parameter.grad, tar.edge_mask.float())


def test_extrapolate_returns_consistent_copy_of_batch():
    data = Data(X, EDGE_INDEX, EDGE_ATTR, edge_weight=EDGE_WEIGHT)
    batch = Batch.from_data_list([data, data.clone().update({"x": X + NUM_NODES})])
    tar = TAR(edge_drop=0.5, feature_swap=1)
    x, result = tar.extrapolate(batch.x, batch, 1.0, mask=torch.arange(2 * NUM_NODES))
    assert result.x is x
    assert not torch.equal(x, batch.x)
    assert_close(x[:, 0].long() // NUM_NODES, batch.batch)
    assert_close(result.edge_attr, (result.edge_index % NUM_NODES).t().float())
    assert_close(result.edge_weight, batch.edge_weight[tar.edge_mask])
    assert batch.num_edges == 2 * data.num_edges > result.num_edges


@pytest.mark.parametrize("donors", ["train", "all"])
def test_extrapolate_swaps_only_within_graph(donors):
    batch = torch.randint(5, (NUM_NODES,))
    mask = (torch.rand(NUM_NODES) < 0.5) & (batch != 2) & (batch != 4)
    tar = TAR(feature_swap=1, donors=donors)
    samples = [tar.extrapolate(X, EDGE_INDEX, 1.0, mask=mask, batch=batch)[0] for _ in range(100)]
    donor_index = torch.cat(samples, dim=1).long()
    for node in range(NUM_NODES):
        is_donor = (batch == batch[node]) & (mask | (donors == "all"))
        expected = is_donor.nonzero().squeeze(1).tolist() or [node]
        assert donor_index[node].unique().tolist() == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"edge_weight": EDGE_WEIGHT[1:]}, "edge_weight has shape"),
        ({"edge_attr": EDGE_ATTR[1:]}, "edge_attr has 199 rows"),
        ({"batch": torch.zeros(3, dtype=torch.long)}, "batch has 3 elements"),
    ],
)
def test_extrapolate_mismatched_size_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        TAR().extrapolate(X, EDGE_INDEX, 0.5, **arguments)
