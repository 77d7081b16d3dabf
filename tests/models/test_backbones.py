"""Compares the backbones with dense formulas and with PyG's layers."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_dense_adj

from sample_graphs import power_law
from tar_ext.errors import InputError
from tar_ext.models import APPNP, GCN, MODELS, Backbone, Polynormer

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

EDGE_INDEX, NUM_NODES = power_law(50, 400)


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def compute_gradients(out, inputs):
    return torch.autograd.grad(out.sin().sum(), inputs, materialize_grads=True)


@pytest.mark.parametrize("classifier", [True, False])
@pytest.mark.parametrize(("name", "hops"), [("gcn", 1), ("sgc", 2)])
def test_conv_stack_matches_dense_formula(name, hops, classifier):
    model = Backbone(name, hidden=8, dropout=0, classifier=classifier).build(7, 3).double()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    x = torch.randn(NUM_NODES, 7, dtype=torch.float64, requires_grad=True)
    edge_index, edge_norm = gcn_norm(EDGE_INDEX, num_nodes=NUM_NODES, dtype=torch.float64)
    adjacency = to_dense_adj(edge_index, edge_attr=edge_norm)[0].t().matrix_power(hops)

    def convolve(index, x):
        return adjacency @ x @ model.convs[index].lin.weight.t() + model.convs[index].bias

    def normalize(index, x):
        norm = model.norms[index]
        return functional.batch_norm(x, None, None, norm.weight, norm.bias, training=True)

    expected = normalize(0, convolve(0, x)).relu()
    expected = normalize(1, convolve(1, expected)).relu()
    expected = convolve(2, expected)
    if classifier:
        expected = model.classifier(normalize(2, expected))

    actual = model(x, EDGE_INDEX)
    inputs = [x, *model.parameters()]
    assert_close(actual, expected)
    assert_close(compute_gradients(actual, inputs), compute_gradients(expected, inputs))


def test_gcn_defaults_to_three_layers_of_300_channels_with_classifier():
    for model in (GCN(128, 2), Backbone().build(128, 2)):
        shapes = [tuple(conv.lin.weight.shape) for conv in model.convs]
        assert shapes == [(300, 128), (300, 300), (300, 300)]
        assert model.classifier.weight.shape == (2, 300)
        assert model.dropout == 0.5


def test_appnp_matches_pyg_smoothing_of_gcn_logits():
    model = APPNP(7, 3, hidden=8).eval()
    x = torch.randn(NUM_NODES, 7)
    expected = pyg.APPNP(K=5, alpha=0.1)(GCN.forward(model, x, EDGE_INDEX), EDGE_INDEX)
    assert_close(model(x, EDGE_INDEX), expected)


def test_polynormer_global_attention_matches_quadratic_form():
    (layer,) = Polynormer(7, 3, hidden=8, heads=2, layers=1).global_layers
    x = torch.randn(NUM_NODES, 8)
    keys = layer.key(x).sigmoid().chunk(2, dim=1)
    values = layer.value(x).chunk(2, dim=1)
    heads = []
    for key, value in zip(keys, values, strict=True):
        scores = key @ key.t()
        heads.append(scores / scores.sum(dim=1, keepdim=True) @ value)
    expected = layer.norm(torch.cat(heads, dim=1)) * (layer.gate(x) + 0.5)
    assert_close(layer(x), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("progress", "uses_global"), [(0.49, False), (0.5, True)])
def test_polynormer_trains_global_layers_in_second_half(progress, uses_global):
    model = Polynormer(7, 3, hidden=8, heads=2, layers=1)
    model.set_progress(progress)
    model(torch.randn(NUM_NODES, 7), EDGE_INDEX).sum().backward()
    assert (model.global_layers[0].key.weight.grad is not None) == uses_global


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("classifier", [False, True])
def test_backbone_sparse_features_match_dense(device, name, classifier):
    model = Backbone(name, hidden=8, layers=2, heads=2, classifier=classifier).build(30, 3)
    model.to(device, torch.float64).eval()
    x = torch.randn(NUM_NODES, 30) * (torch.rand(NUM_NODES, 30) < 0.2)
    x = x.to(device, torch.float64)
    expected = model(x, EDGE_INDEX.to(device))
    actual = model(x.to_sparse_csr(), EDGE_INDEX.to(device))
    parameters = list(model.parameters())
    assert actual.shape == (NUM_NODES, 3)
    assert_close(actual, expected)
    assert_close(compute_gradients(actual, parameters), compute_gradients(expected, parameters))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Backbone("mlp"), "there is no model 'mlp'"),
        (lambda: Backbone("gat", hidden=7, heads=2).build(5, 3), "not divisible by 2 heads"),
        (lambda: Backbone("gcn").build(5, 3, num_envs=4), "needs attention"),
    ],
)
def test_backbone_invalid_configuration_raises(call, message):
    with pytest.raises(InputError, match=message):
        call()
