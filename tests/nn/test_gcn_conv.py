"""`GCNConv` against PyG's `GCNConv` and `SGConv`, and its cached normalization."""

import inspect
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from sample_graphs import power_law
from tar_ext import Graph, geometric_reweight
from tar_ext.nn import GCNConv, gcn_norm, propagate

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

EDGE_INDEX, NUM_NODES = power_law(50, 400)
UNIQUE_EDGE_INDEX = EDGE_INDEX.unique(dim=1)


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def run_forward_backward(layer, x, *graph_arguments):
    out = layer(x, *graph_arguments)
    parameters = [parameter for _, parameter in sorted(layer.named_parameters())]
    return out, torch.autograd.grad(out.sin().sum(), [x, *parameters])


@pytest.mark.requires_pyg_layers
@pytest.mark.parametrize("weighting", ["none", "mask", "float"])
@pytest.mark.parametrize("hops", [1, 2])
@pytest.mark.parametrize("out_channels", [3, 19])
def test_gcn_conv_matches_pyg(backend, device, out_channels, hops, weighting):
    pyg_layer = pyg.GCNConv(7, out_channels) if hops == 1 else pyg.SGConv(7, out_channels, hops)
    pyg_layer.to(device, torch.float64)
    bias = pyg_layer.bias if hops == 1 else pyg_layer.lin.bias
    fused_layer = GCNConv(7, out_channels, hops=hops).to(device, torch.float64)
    fused_layer.load_state_dict({"lin.weight": pyg_layer.lin.weight, "bias": bias.data.normal_()})
    x = torch.randn(NUM_NODES, 7, dtype=torch.float64, device=device, requires_grad=True)
    edge_index = (UNIQUE_EDGE_INDEX if weighting == "float" else EDGE_INDEX).to(device)
    edge_weight = torch.rand(edge_index.shape[1], dtype=torch.float64, device=device)
    if weighting == "none":
        graph = edge_index
        expected = run_forward_backward(pyg_layer, x, edge_index)
    elif weighting == "mask":
        graph = Graph(edge_index, NUM_NODES, edge_weight > 0.5)
        expected = run_forward_backward(pyg_layer, x, edge_index[:, edge_weight > 0.5])
    else:
        graph = Graph(edge_index, NUM_NODES, edge_weight)
        expected = run_forward_backward(pyg_layer, x, edge_index, edge_weight)
    assert_close(run_forward_backward(fused_layer, x, graph), expected)


@pytest.mark.requires_pyg_layers
@pytest.mark.parametrize("use_sparse_matrix", [False, True])
def test_lazy_gcn_conv_edge_weight_gradient_matches_pyg(use_sparse_matrix):
    edge_index = UNIQUE_EDGE_INDEX[:, UNIQUE_EDGE_INDEX[0] != UNIQUE_EDGE_INDEX[1]]
    x = torch.randn(NUM_NODES, 5)
    edge_weight = torch.rand(edge_index.shape[1], requires_grad=True)
    pyg_layer = pyg.GCNConv(5, 8)
    fused_layer = GCNConv(-1, 8)
    assert fused_layer(x, edge_index).shape == (NUM_NODES, 8)
    fused_layer.load_state_dict(pyg_layer.state_dict())
    expected = pyg_layer(x, edge_index, edge_weight)
    if use_sparse_matrix:
        adj_t = torch.sparse_coo_tensor(edge_index.flip(0), edge_weight, (NUM_NODES, NUM_NODES))
        actual = fused_layer(x, adj_t.to_sparse_csr())
    else:
        actual = fused_layer(x, edge_index, edge_weight)
    assert_close(actual, expected)
    assert_close(
        torch.autograd.grad(actual.sin().sum(), edge_weight),
        torch.autograd.grad(expected.sin().sum(), edge_weight),
    )


def compute_dense_convolution(layer, x, edge_index, edge_weight):
    adjacency = torch.eye(NUM_NODES, dtype=x.dtype)
    adjacency[edge_index[1], edge_index[0]] = edge_weight.to(x.dtype)
    scale = adjacency.sum(dim=1).rsqrt()
    return (scale[:, None] * adjacency * scale) @ layer.lin(x) + layer.bias


def test_gcn_conv_cached_norm_follows_weights_edges_and_dtype():
    layer = GCNConv(5, 8)
    x = torch.randn(NUM_NODES, 5)
    edge_index = UNIQUE_EDGE_INDEX.clone()
    edge_weight = torch.rand(edge_index.shape[1])

    def assert_matches_dense(x):
        expected = compute_dense_convolution(layer, x, edge_index, edge_weight)
        tolerance = 100 * torch.finfo(x.dtype).eps
        assert_close(layer(x, edge_index, edge_weight), expected, rtol=tolerance, atol=tolerance)

    assert_matches_dense(x)
    edge_weight.numpy()[::2] += 1
    assert_matches_dense(x)
    edge_index.copy_(edge_index.flip(0))
    assert_matches_dense(x)
    layer.double()
    assert_matches_dense(x.double())


@pytest.mark.parametrize("graph_type", ["edge_index", "edge_weight", "sparse_matrix", "Graph"])
def test_gcn_conv_normalizes_unchanged_graph_once(graph_type, monkeypatch):
    edge_index = UNIQUE_EDGE_INDEX.clone()
    edge_weight = torch.rand(edge_index.shape[1])
    matrix = torch.sparse_coo_tensor(edge_index, edge_weight, (NUM_NODES, NUM_NODES))
    graph_arguments = {
        "edge_index": [edge_index],
        "edge_weight": [edge_index, edge_weight],
        "sparse_matrix": [matrix.to_sparse_csr()],
        "Graph": [Graph(edge_index, NUM_NODES, edge_weight)],
    }[graph_type]
    layer = GCNConv(5, 8)
    x = torch.randn(NUM_NODES, 5)
    expected = layer(x, *graph_arguments)
    duplicate = pickle.loads(pickle.dumps(layer))
    assert_close(duplicate(x, *graph_arguments), expected)
    monkeypatch.setattr(
        gcn_norm, "compute_norm", lambda *_: pytest.fail("normalized a second time")
    )
    assert_close(layer(x, *graph_arguments), expected)


def test_gcn_conv_bipartite_input_raises():
    x = torch.randn(NUM_NODES, 5)
    with pytest.raises(ValueError, match="not bipartite"):
        GCNConv(5, 8)((x, x), EDGE_INDEX)


def test_gcn_conv_signature_matches_pyg():
    expected = list(inspect.signature(pyg.GCNConv).parameters.values())[:-1]
    actual = list(inspect.signature(GCNConv).parameters.values())[: len(expected)]
    assert [(item.name, item.default, item.kind) for item in actual] == [
        (item.name, item.default, item.kind) for item in expected
    ]


def test_gcn_conv_negative_degree_raises():
    edge_index = torch.tensor([[0, 1], [1, 2]])
    with pytest.raises(ValueError, match="node 2 the negative degree -1"):
        GCNConv(3, 2)(torch.ones(3, 3), edge_index, torch.tensor([-0.5, -2.0]))


def test_gcn_conv_cached_norm_follows_assigned_attributes():
    layer = GCNConv(5, 8)
    arguments = (torch.randn(NUM_NODES, 5), EDGE_INDEX, torch.rand(EDGE_INDEX.shape[1]))
    options = {}
    assignments = {"improved": True, "flow": "target_to_source", "add_self_loops": False}
    for name, value in (assignments | {"normalize": False}).items():
        previous = layer(*arguments)
        setattr(layer, name, value)
        options[name] = value
        expected_layer = GCNConv(5, 8, **options)
        expected_layer.load_state_dict(layer.state_dict())
        assert_close(layer(*arguments), expected_layer(*arguments))
        assert not torch.allclose(layer(*arguments), previous)


def test_cached_gcn_conv_uses_first_graph_until_reset():
    layer = GCNConv(5, 8, cached=True)
    x = torch.randn(NUM_NODES, 5)
    expected = layer(x, EDGE_INDEX)
    assert_close(layer(x, EDGE_INDEX[:, :0]), expected)
    layer.reset_parameters()
    assert_close(layer(x, EDGE_INDEX[:, :0]), layer.lin(x))


@pytest.mark.requires_pyg_layers
def test_learnable_graph_weight_trains_as_in_pyg():
    pyg_layer = pyg.GCNConv(5, 8)
    fused_layer = GCNConv(5, 8)
    fused_layer.load_state_dict(pyg_layer.state_dict())
    x = torch.randn(NUM_NODES, 5)
    loss = torch.rand(NUM_NODES)
    edge_weight = torch.nn.Parameter(torch.rand(EDGE_INDEX.shape[1]) + 1)
    graph = Graph(EDGE_INDEX, NUM_NODES, edge_weight)
    for _ in range(2):
        expected = torch.autograd.grad(pyg_layer(x, EDGE_INDEX, edge_weight).sum(), edge_weight)
        assert_close(torch.autograd.grad(fused_layer(x, graph).sum(), edge_weight), expected)
        out = propagate(pyg_layer.lin(x), graph)
        assert_close(torch.autograd.grad(out.sum(), edge_weight), expected)
        weights = geometric_reweight(loss, graph)
        assert not weights.requires_grad
        assert_close(weights, geometric_reweight(loss, EDGE_INDEX, edge_weight=edge_weight))
        edge_weight.data = edge_weight.data * 2


def test_gcn_conv_differentiates_uncoalesced_matrix():
    layer = GCNConv(5, 8, normalize=False)
    x = torch.randn(NUM_NODES, 5)
    edge_weight = torch.rand(EDGE_INDEX.shape[1], requires_grad=True)
    matrix = torch.sparse_coo_tensor(EDGE_INDEX.flip(0), edge_weight, (NUM_NODES, NUM_NODES))
    expected = torch.autograd.grad(layer(x, EDGE_INDEX, edge_weight).sum(), edge_weight)
    assert_close(torch.autograd.grad(layer(x, matrix).sum(), edge_weight), expected)
