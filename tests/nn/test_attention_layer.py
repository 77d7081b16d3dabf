"""`EnvAttentionConv` against PyG's `GATConv`, and the options that it adds."""

import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.nn import GATConv, GATv2Conv

from sample_graphs import GRAPHS, power_law
from tar_ext import Graph
from tar_ext.nn import EnvAttentionConv

NUM_EDGES = 400
EDGE_INDEX, NUM_NODES = power_law(50, NUM_EDGES)


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def run_forward_backward(layer, x, graph, edge_attr=None, size=None):
    """Returns the output, the attention weights and their edges, and all gradients."""
    out, (edge_index, alpha) = layer(x, graph, edge_attr, size, return_attention_weights=True)
    inputs = [*x, edge_attr] if isinstance(x, tuple) else [x, edge_attr]
    leaves = [tensor for tensor in inputs if tensor is not None]
    leaves += [parameter for _, parameter in sorted(layer.named_parameters())]
    loss = out.sin().sum() + alpha.square().sum()
    return out, edge_index, alpha, torch.autograd.grad(loss, leaves, materialize_grads=True)


def create_features(num_rows, num_channels, device, dtype=torch.float64):
    return torch.randn(num_rows, num_channels, device=device, dtype=dtype, requires_grad=True)


@pytest.mark.requires_pyg_layers
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 8},
        {"heads": 3, "concat": False, "negative_slope": 0.5, "bias": False},
        {"heads": 2, "add_self_loops": False, "residual": True},
        *({"heads": 2, "edge_dim": 3, "fill_value": fill} for fill in ("mean", "max", "add", 0.5)),
        {"edge_dim": 3, "fill_value": torch.tensor([1.0, 2.0, 3.0])},
        {"edge_dim": 3, "add_self_loops": False},
    ],
    ids=str,
)
def test_attention_conv_matches_gat_conv(backend, device, options):
    pyg_layer = GATConv(6, 5, **options).to(device, torch.float64)
    fused_layer = EnvAttentionConv.from_gat(pyg_layer)
    x = create_features(NUM_NODES, 6, device)
    edge_index = EDGE_INDEX.to(device)
    edge_attr = create_features(NUM_EDGES, 3, device) if "edge_dim" in options else None
    expected = run_forward_backward(pyg_layer, x, edge_index, edge_attr)
    for graph in (edge_index, edge_index.int(), Graph(edge_index, NUM_NODES)):
        assert_close(run_forward_backward(fused_layer, x, graph, edge_attr), expected)


@pytest.mark.requires_pyg_layers
@pytest.mark.parametrize("add_self_loops", [False, True])
@pytest.mark.parametrize("size", [(50, 20), (20, 50)])
@pytest.mark.parametrize(("in_channels", "dst_channels"), [((6, 4), 4), (6, None), (6, 6)])
def test_attention_conv_bipartite_matches_gat_conv(
    backend, device, in_channels, dst_channels, size, add_self_loops
):
    num_src_nodes, num_dst_nodes = size
    has_dst_features = dst_channels is not None
    pyg_layer = GATConv(in_channels, 5, 2, add_self_loops=add_self_loops, residual=has_dst_features)
    pyg_layer.to(device, torch.float64)
    fused_layer = EnvAttentionConv.from_gat(pyg_layer)
    x_src = create_features(num_src_nodes, 6, device)
    x_dst = create_features(num_dst_nodes, dst_channels, device) if has_dst_features else None
    edge_index = (EDGE_INDEX % torch.tensor(size).unsqueeze(1)).to(device)
    expected = run_forward_backward(pyg_layer, (x_src, x_dst), edge_index, size=size)
    assert_close(run_forward_backward(fused_layer, (x_src, x_dst), edge_index, size=size), expected)


@pytest.mark.requires_pyg_layers
@given(
    graph_name=st.sampled_from(
        ["one_node", "no_edges", "degrees_near_a_warp", "degree_over_a_block", "small_power_law"]
    ),
    num_heads=st.integers(1, 21),
    num_channels=st.integers(1, 40),
    transpose=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_attention_conv_matches_gat_conv_for_any_shape(
    device, graph_name, num_heads, num_channels, transpose, dtype
):
    edge_index, num_nodes = GRAPHS[graph_name]()
    edge_index = (edge_index.flip(0) if transpose else edge_index).to(device)
    pyg_layer = GATConv(4, num_channels, num_heads).to(device, dtype)
    x = create_features(num_nodes, 4, device, dtype)

    def compute_results(layer):
        out, _, alpha, gradients = run_forward_backward(layer, x, edge_index)
        return [out, alpha, *gradients]

    tolerance = 1e-3 if dtype == torch.float32 else 1e-10
    fused_results = compute_results(EnvAttentionConv.from_gat(pyg_layer))
    for actual, expected in zip(fused_results, compute_results(pyg_layer), strict=True):
        assert (actual - expected).norm() <= tolerance * (1 + expected.norm())


def test_attention_conv_without_edges_has_zero_gradients(device):
    layer = EnvAttentionConv(6, 5, add_self_loops=False, bias=False).to(device)
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills new tensors with NaN
    try:
        layer(torch.ones(3, 6, device=device), EDGE_INDEX[:, :0].to(device)).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert not any(parameter.grad.any() for parameter in layer.parameters())


def get_positional_parameters(function):
    return [
        (parameter.name, parameter.default)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD
    ]


@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_attention_conv_signature_matches_gat_conv(method):
    expected = get_positional_parameters(getattr(GATConv, method))
    assert get_positional_parameters(getattr(EnvAttentionConv, method)) == expected


@pytest.mark.requires_pyg_layers
def test_lazy_attention_conv_loads_gat_conv_state_dict():
    pyg_layer = GATConv(6, 5, 2)
    fused_layer = EnvAttentionConv(-1, 5, 2)
    fused_layer.load_state_dict(pyg_layer.state_dict())
    x = torch.randn(NUM_NODES, 6)
    assert_close(fused_layer(x, EDGE_INDEX), pyg_layer(x, EDGE_INDEX))


@pytest.mark.requires_pyg_layers
def test_attention_conv_reads_sparse_matrix_as_adj_t():
    pyg_layer = GATConv(6, 5)
    x = torch.randn(NUM_NODES, 6)
    edge_index = EDGE_INDEX.unique(dim=1)
    values = torch.ones(edge_index.shape[1])
    adj_t = torch.sparse_coo_tensor(
        edge_index.flip(0), values, (NUM_NODES, NUM_NODES), check_invariants=True
    )
    assert_close(EnvAttentionConv.from_gat(pyg_layer)(x, adj_t), pyg_layer(x, edge_index))


@pytest.mark.requires_pyg_layers
@pytest.mark.parametrize("add_self_loops", [False, True])
def test_edge_mask_equals_removing_edges(backend, device, add_self_loops):
    pyg_layer = GATConv(6, 5, 2, add_self_loops=add_self_loops, edge_dim=3)
    fused_layer = EnvAttentionConv.from_gat(pyg_layer.to(device, torch.float64))
    edge_index = EDGE_INDEX.to(device)
    x = create_features(NUM_NODES, 6, device)
    edge_attr = create_features(NUM_EDGES, 3, device)
    edge_mask = torch.rand(NUM_EDGES, device=device) < 0.3
    expected = pyg_layer(x, edge_index[:, edge_mask], edge_attr[edge_mask])
    expected_gradient = torch.autograd.grad(expected.square().sum(), x)
    for actual in (
        fused_layer(x, edge_index, edge_attr, edge_mask=edge_mask),
        fused_layer(x, Graph(edge_index, NUM_NODES).with_edge_weight(edge_mask), edge_attr),
    ):
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual.square().sum(), x), expected_gradient)


def test_sigmoid_score_matches_formula(backend, device):
    layer = EnvAttentionConv(6, 5, 9, score="sigmoid", add_self_loops=False).to(device)
    x = torch.randn(NUM_NODES, 6, device=device) * 4
    edge_index = EDGE_INDEX.to(device)
    src, dst = edge_index
    projected = layer.lin(x).view(NUM_NODES, 9, 5)
    alpha = (projected[src] * layer.att_src + projected[dst] * layer.att_dst).sum(2).sigmoid()
    expected = torch.zeros_like(projected).index_add(0, dst, alpha[..., None] * projected[src])
    assert_close(layer(x, edge_index), expected.flatten(1), rtol=1e-4, atol=1e-4)


@pytest.mark.requires_pyg_layers
def test_each_environment_matches_gat_conv_with_its_attention_vector(backend, device):
    fused_layer = EnvAttentionConv(6, 5, 2, num_envs=3).to(device)
    pyg_layer = GATConv(6, 5, 2).to(device)
    x = torch.randn(NUM_NODES, 6, device=device)
    edge_index = EDGE_INDEX.to(device)
    projection_calls = []
    fused_layer.lin.register_forward_hook(lambda *arguments: projection_calls.append(arguments))
    envs = [2, 0, 1]
    outs, (_, alphas) = fused_layer(x, edge_index, env=envs, return_attention_weights=True)
    assert len(projection_calls) == 1
    for index, env in enumerate(envs):
        state = fused_layer.state_dict()
        for name in ("att_src", "att_dst"):
            env_vectors = state.pop(f"env_{name}")
            if env > 0:
                state[name] = env_vectors[env - 1 : env]
        pyg_layer.load_state_dict(state)
        expected_out, (_, expected_alpha) = pyg_layer(x, edge_index, return_attention_weights=True)
        assert_close(outs[index], expected_out)
        assert_close(alphas[index], expected_alpha)
        assert_close(fused_layer(x, edge_index, env=env), expected_out)


def test_attention_dropout_applies_only_in_training(device):
    layer = EnvAttentionConv(6, 5, 8, dropout=0.6, bias=False).to(device)
    x = torch.randn(NUM_NODES, 6, device=device)
    edge_index = EDGE_INDEX.to(device)
    out, ((src, dst), train_alpha) = layer(x, edge_index, return_attention_weights=True)
    _, (_, eval_alpha) = layer.eval()(x, edge_index, return_attention_weights=True)
    assert float((train_alpha == 0).float().mean()) == pytest.approx(0.6, abs=0.04)
    assert_close(train_alpha, eval_alpha * (train_alpha > 0) / 0.4, rtol=1e-4, atol=1e-6)
    messages = train_alpha[..., None] * layer.lin(x).view(NUM_NODES, 8, 5)[src]
    assert_close(out, torch.zeros_like(out).index_add(0, dst, messages.flatten(1)))


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("num_heads", [1, 8])
def test_attention_conv_is_finite_for_large_logits(backend, device, score, num_heads):
    layer = EnvAttentionConv(6, 5, num_heads, score=score).to(device)
    x = torch.randn(NUM_NODES, 6, device=device).mul(1e4).requires_grad_()
    out, edge_index, alpha, gradients = run_forward_backward(layer, x, EDGE_INDEX.to(device))
    assert all(tensor.isfinite().all() for tensor in (out, alpha, *gradients))
    if score == "softmax":
        row_sums = alpha.new_zeros(NUM_NODES, num_heads).index_add(0, edge_index[1], alpha)
        assert_close(row_sums, torch.ones_like(row_sums))


@pytest.mark.parametrize("num_heads", [1, 8])
def test_attention_conv_propagates_nan_only_along_edges(backend, device, num_heads):
    x = torch.ones(3, 2, device=device)
    x[0] = torch.nan
    out = EnvAttentionConv(2, 2, num_heads).to(device)(x, torch.tensor([[0], [1]], device=device))
    assert out.isnan().all(dim=1).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("init_arguments", "call_arguments", "error", "message"),
    [
        ({"aggr": "mean", "num_envs": 2}, {"env": 1}, NotImplementedError, "env=1.*aggr='mean'"),
        ({"aggr": "max", "score": "sigmoid"}, {}, NotImplementedError, "sigmoid.*aggr='max'"),
        ({"flow": "sideways"}, {}, ValueError, "flow"),
        ({"layers": 2}, {}, TypeError, "layers"),
        ({"score": "tanh"}, {}, ValueError, "score is 'tanh'"),
        ({"num_envs": 0}, {}, ValueError, "num_envs is 0"),
        ({"num_envs": 2}, {"env": 2}, ValueError, "env is 2.*0 to 1"),
        ({}, {"env": []}, ValueError, "at least one environment"),
        ({}, {"env": -1}, ValueError, "env is -1"),
        ({}, {"edge_index": EDGE_INDEX + 9}, IndexError, "node 55, but the graph has 50"),
        ({}, {"edge_index": Graph(EDGE_INDEX, 51)}, ValueError, "50 rows but the graph has 51"),
        ({}, {"x": (torch.ones(50, 6), torch.ones(9, 6))}, IndexError, r"edge_index\[1\]"),
        ({}, {"x": torch.ones(2, 50, 6)}, ValueError, "x has shape"),
        ({}, {"size": (50, 9)}, ValueError, "size is"),
        ({}, {"edge_mask": torch.ones(9, dtype=torch.bool)}, ValueError, "edge_mask has shape"),
        ({"edge_dim": 1}, {"edge_attr": torch.ones(9)}, ValueError, "edge_attr has 9 rows"),
    ],
)
def test_attention_conv_invalid_argument_raises(init_arguments, call_arguments, error, message):
    valid_arguments = {"x": torch.ones(NUM_NODES, 6), "edge_index": EDGE_INDEX}
    with pytest.raises(error, match=message):
        EnvAttentionConv(6, 5, **init_arguments)(**(valid_arguments | call_arguments))


@pytest.mark.requires_pyg_layers
def test_from_gat_other_layer_raises():
    with pytest.raises(TypeError, match="GATv2Conv"):
        EnvAttentionConv.from_gat(GATv2Conv(4, 4))


@pytest.mark.requires_pyg_layers
def test_from_gat_subclass_with_own_message_raises():
    class NegatedConv(GATConv):
        def message(self, x_j, alpha):
            return -super().message(x_j, alpha)

    class RenamedConv(GATConv):
        pass

    with pytest.raises(TypeError, match="method message"):
        EnvAttentionConv.from_gat(NegatedConv(4, 4))
    assert type(EnvAttentionConv.from_gat(RenamedConv(4, 4))) is EnvAttentionConv


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("add_self_loops", [False, True])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_attention_weights_have_layout_of_sparse_input(layout, add_self_loops):
    layer = EnvAttentionConv(6, 5, 2, add_self_loops=add_self_loops)
    x = (torch.randn(9, 6), None)
    dense = (torch.rand(4, 9) < 0.4).float()
    _, (matrix, _) = layer(x, dense.to_sparse(layout=layout), return_attention_weights=True)
    edge_index = dense.nonzero().t().flip(0)
    _, ((src, dst), alpha) = layer(x, edge_index, size=(9, 4), return_attention_weights=True)
    assert matrix.layout == layout
    assert_close(matrix.to_dense(), torch.zeros(4, 9, 2).index_put((dst, src), alpha))
