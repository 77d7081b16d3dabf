"""The fused layers as replacements for PyG's, inside PyG's and torch's tools."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer, GraphMaskExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

from sample_graphs import power_law
from tar_ext import Graph
from tar_ext.nn import EnvAttentionConv, GCNConv, propagate

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

EDGE_INDEX, NUM_NODES = power_law(30, 150)

parametrize_layer_pairs = pytest.mark.parametrize(
    ("pyg_class", "fused_class"),
    [(pyg.GATConv, EnvAttentionConv), (pyg.GCNConv, GCNConv)],
    ids=["attention", "gcn"],
)


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


class TwoLayerModel(torch.nn.Module):
    def __init__(self, layer_class, in_channels=5, **options):
        super().__init__()
        self.conv1 = layer_class(in_channels, 8, **options)
        self.conv2 = layer_class(8, 3, **options)

    def forward(self, x, edge_index):
        return self.conv2(x=self.conv1(x, edge_index).tanh(), edge_index=edge_index)


def make_model_pair(pyg_class, fused_class):
    pyg_model = TwoLayerModel(pyg_class)
    fused_model = TwoLayerModel(fused_class)
    fused_model.load_state_dict(pyg_model.state_dict())
    return pyg_model, fused_model


@pytest.mark.requires_pyg_layers
@pytest.mark.parametrize("use_sparse_matrices", [False, True])
def test_to_hetero_matches_pyg(use_sparse_matrices):
    x = {"user": torch.randn(30, 5), "item": torch.randn(20, 7)}
    buys = torch.stack([torch.randint(30, (90,)), torch.randint(20, (90,))]).unique(dim=1)
    graphs = {("user", "buys", "item"): buys, ("item", "of", "user"): buys.flip(0)}
    metadata = (list(x), list(graphs))
    pyg_model, fused_model = (
        pyg.to_hetero(TwoLayerModel(layer_class, (-1, -1), add_self_loops=False), metadata)
        for layer_class in (pyg.GATConv, EnvAttentionConv)
    )
    expected = pyg_model(x, graphs)
    fused_model.load_state_dict(pyg_model.state_dict())
    if use_sparse_matrices:
        for edge_type, edge_index in graphs.items():
            src_type, _, dst_type = edge_type
            size = (len(x[dst_type]), len(x[src_type]))
            values = torch.ones(edge_index.shape[1])
            graphs[edge_type] = torch.sparse_coo_tensor(edge_index.flip(0), values, size)
    assert_close(fused_model(x, graphs), expected)


@pytest.mark.requires_pyg_layers
@parametrize_layer_pairs
def test_gnn_explainer_edge_mask_matches_pyg(pyg_class, fused_class):
    x = torch.randn(NUM_NODES, 5)
    edge_index = EDGE_INDEX[:, EDGE_INDEX[0] != EDGE_INDEX[1]]
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    edge_masks = []
    for model in make_model_pair(pyg_class, fused_class):
        torch.manual_seed(1)
        explainer = Explainer(model, GNNExplainer(5), "model", config, edge_mask_type="object")
        edge_masks.append(explainer(x, edge_index, index=3).edge_mask)
    expected, actual = edge_masks
    assert expected.std() > 0
    assert_close(actual, expected)


@pytest.mark.requires_pyg_layers
@parametrize_layer_pairs
def test_gradient_penalty_matches_pyg(pyg_class, fused_class):
    x = torch.randn(NUM_NODES, 5, requires_grad=True)
    gradients = []
    for model in make_model_pair(pyg_class, fused_class):
        (grad_x,) = torch.autograd.grad(model(x, EDGE_INDEX).sum(), x, create_graph=True)
        parameters = [parameter for _, parameter in sorted(model.named_parameters())]
        penalty = grad_x.square().sum()
        gradients.append(torch.autograd.grad(penalty, parameters, materialize_grads=True))
    expected, actual = gradients
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fused_class", [EnvAttentionConv, GCNConv])
def test_fused_layer_supports_copies_and_explainer_masks(fused_class):
    """Constructs none of PyG's layers, so it also runs on Python 3.15."""
    x = torch.randn(NUM_NODES, 5)
    model = TwoLayerModel(fused_class)
    expected = model(x, EDGE_INDEX)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        set_masks(duplicate, torch.zeros(EDGE_INDEX.shape[1]), EDGE_INDEX)
        assert not torch.allclose(duplicate(x, EDGE_INDEX), expected)
        clear_masks(duplicate)
        assert_close(duplicate(x, EDGE_INDEX), expected)


@pytest.mark.requires_pyg_layers
@pytest.mark.parametrize(
    ("pyg_class", "fused_class", "create_algorithm"),
    [
        (pyg.GATConv, EnvAttentionConv, AttentionExplainer),
        (pyg.GCNConv, GCNConv, lambda: GraphMaskExplainer(2, epochs=2, log=False)),
    ],
    ids=["attention", "graph_mask"],
)
def test_message_based_explainer_matches_pyg(pyg_class, fused_class, create_algorithm):
    x = torch.randn(NUM_NODES, 5)
    edge_index = EDGE_INDEX[:, EDGE_INDEX[0] != EDGE_INDEX[1]]
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    edge_masks = []
    for model in make_model_pair(pyg_class, fused_class):
        torch.manual_seed(1)
        explainer = Explainer(model, create_algorithm(), "model", config, edge_mask_type="object")
        edge_masks.append(explainer(x, edge_index, index=3).edge_mask)
    expected, actual = edge_masks
    assert expected.std() > 0
    assert_close(actual, expected)


@pytest.mark.requires_pyg_layers
@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit")
@parametrize_layer_pairs
def test_torch_func_matches_pyg(pyg_class, fused_class):
    x = torch.randn(3, NUM_NODES, 5)
    graph = Graph(EDGE_INDEX, NUM_NODES, torch.rand(EDGE_INDEX.shape[1]) < 0.7)

    def apply_transforms(model, graph):
        def compute_loss(parameters, x):
            return torch.func.functional_call(model, parameters, (x, graph)).square().sum()

        compute_gradients = torch.func.vmap(torch.func.grad(compute_loss), in_dims=(None, 0))
        gradients = compute_gradients(dict(model.named_parameters()), x)
        return gradients, torch.func.jvp(lambda x: model(x, graph), (x[0],), (x[1],))

    pyg_model, fused_model = make_model_pair(pyg_class, fused_class)
    expected = apply_transforms(pyg_model, EDGE_INDEX[:, graph.edge_weight])
    assert_close(apply_transforms(fused_model, graph), expected)


@pytest.mark.parametrize(
    "function",
    [
        propagate,
        GCNConv(5, 3, hops=2),
        EnvAttentionConv(5, 3, score="sigmoid"),
    ],
    ids=["propagate", "hops", "sigmoid"],
)
def test_torch_func_without_pyg_equivalent_raises(function):
    with pytest.raises(NotImplementedError, match=r"does not support torch\.func"):
        torch.func.grad(lambda x: function(x, EDGE_INDEX).sum())(torch.ones(NUM_NODES, 5))


@pytest.mark.parametrize("fused_class", [EnvAttentionConv, GCNConv])
def test_hook_and_subclass_change_messages(fused_class):
    """Constructs none of PyG's layers, so it also runs the fallback on Python 3.15."""

    class NegatedConv(fused_class):
        def update(self, inputs, size_i):
            assert len(inputs) == size_i
            return -inputs

    NegatedConv.__name__ += fused_class.__name__  # PyG caches generated code by class name
    x = torch.randn(NUM_NODES, 5)
    layer = fused_class(5, 3, flow="target_to_source")
    expected = layer(x, EDGE_INDEX)
    negated_layer = NegatedConv(5, 3, flow="target_to_source")
    negated_layer.load_state_dict(layer.state_dict())
    assert_close(negated_layer(x, EDGE_INDEX), -expected)
    with layer.register_message_forward_hook(lambda _, __, messages: 2 * messages):
        assert_close(layer(x, EDGE_INDEX), 2 * expected)
    assert_close(layer(x, EDGE_INDEX), expected)


@pytest.mark.parametrize("layer", [GCNConv(5, 3), EnvAttentionConv(5, 3, edge_dim=1)], ids=str)
def test_concurrent_calls_return_own_results(layer):
    x = torch.randn(NUM_NODES, 5)
    graphs = [EDGE_INDEX, EDGE_INDEX, EDGE_INDEX.flip(0), Graph(EDGE_INDEX, NUM_NODES)]
    edge_weights = torch.rand(len(graphs), EDGE_INDEX.shape[1])
    expected = [layer(x, graph, weight) for graph, weight in zip(graphs, edge_weights, strict=True)]

    def count_wrong_results(index):
        outs = (layer(x, graphs[index], edge_weights[index]) for _ in range(150))
        return sum(not torch.equal(out, expected[index]) for out in outs)

    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(len(graphs)) as executor:
            assert sum(executor.map(count_wrong_results, range(len(graphs)))) == 0
    finally:
        sys.setswitchinterval(switch_interval)
