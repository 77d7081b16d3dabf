"""SpMM and edge attention under autograd, torch.compile, autocast and multithreading."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from sample_graphs import power_law
from tar_ext import Graph
from tar_ext.graph import Adjacency
from tar_ext.graph.csr import AdjacencySpec, get_sorted_csr
from tar_ext.nn import EnvAttentionConv, GCNConv
from tar_ext.ops.attention import AttentionLogits, compute_edge_attention
from tar_ext.ops.spmm import ConstantEdgeWeight, spmm
from tar_ext.ops.spmm.self_test import compare_spmm
from tar_ext.testing import measure_peak_bytes

NUM_EDGES = 40
EDGE_INDEX, NUM_NODES = power_law(12, NUM_EDGES)

parametrize_layers = pytest.mark.parametrize(
    "create_layer",
    [partial(EnvAttentionConv, 6, 4, heads=2), partial(GCNConv, 6, 4)],
    ids=["attention", "gcn"],
)


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def create_operator_inputs(device, add_self_loops):
    """Returns the source, destination and edge logits, and the node features."""
    num_rows = NUM_EDGES + (NUM_NODES if add_self_loops else 0)
    randn = partial(torch.randn, dtype=torch.float64, device=device, requires_grad=True)
    return randn(NUM_NODES, 2), randn(NUM_NODES, 2), randn(num_rows, 2), randn(NUM_NODES, 2, 3)


def run_forward_backward(layer, x, graph, forward=None):
    """Returns the output, followed by the gradients of `x` and of the layer's parameters."""
    out = layer(x, graph) if forward is None else forward(x, graph)
    return [out, *torch.autograd.grad(out.float().square().sum(), [x, *layer.parameters()])]


@pytest.mark.parametrize("use_custom_ops", [False, True])
@pytest.mark.parametrize("use_sigmoid", [False, True])
@pytest.mark.parametrize("add_self_loops", [False, True])
def test_operators_pass_gradcheck(backend, device, add_self_loops, use_sigmoid, use_custom_ops):
    adjacency = Adjacency.from_graph(Graph(EDGE_INDEX.to(device), NUM_NODES), add_self_loops)
    if use_custom_ops:
        adjacency = adjacency._replace(topology=None)
    inputs = create_operator_inputs(device, add_self_loops)
    edge_mask = torch.rand(NUM_EDGES + adjacency.spec.num_self_loops, device=device) < 0.8

    def run_operators(src, dst, edge, x):
        logits = AttentionLogits(src, dst, edge, edge_mask, use_sigmoid=use_sigmoid)
        alpha = compute_edge_attention(adjacency, logits)
        return alpha, spmm(adjacency, alpha, x)

    fast_mode = use_custom_ops or device.type == "cuda"
    assert torch.autograd.gradcheck(run_operators, inputs, nondet_tol=1e-12, fast_mode=fast_mode)
    assert torch.autograd.gradgradcheck(run_operators, inputs, nondet_tol=1e-12, fast_mode=True)


@pytest.mark.parametrize("add_self_loops", [False, True])
def test_custom_operators_pass_opcheck(device, add_self_loops):
    edge_index = EDGE_INDEX.to(device)
    src, dst, edge, x = create_operator_inputs(device, add_self_loops)
    ops = torch.ops.tar_ext
    for operator, arguments in [
        (ops.edge_attention, (src, dst, edge, edge[:, 0] > -1, 0.2, False)),
        (ops.edge_attention, (src, dst, None, None, 0.2, True)),
        (ops.spmm, (edge, x, NUM_NODES)),
        (ops.spmm, (edge.detach(), x, NUM_NODES)),
        (ops.spmm, (edge, x.detach(), NUM_NODES)),
    ]:
        results = torch.library.opcheck(operator, (edge_index, *arguments, add_self_loops))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("weight_shape", "x_shape", "message"),
    [
        ((NUM_EDGES, 1), (NUM_NODES, 2, 3), r"edge_weight has shape \[40, 1\]; pass \[40, 2\]"),
        ((NUM_EDGES, 2), (5, 2, 3), "x has 5 rows"),
    ],
)
def test_spmm_wrong_shape_raises(weight_shape, x_shape, message):
    adjacency = Adjacency.from_graph(Graph(EDGE_INDEX, NUM_NODES))
    with pytest.raises(ValueError, match=message):
        spmm(adjacency, torch.ones(weight_shape), torch.ones(x_shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("num_heads", [1, 3, 16])
def test_spmm_kernels_match_reference_at_every_tile_size(cpu_library, dtype, num_heads):
    topology = Graph(EDGE_INDEX, NUM_NODES).topology
    spec = AdjacencySpec(NUM_NODES, NUM_NODES, add_self_loops=True)
    weight_dtype = torch.promote_types(dtype, torch.float32)
    edge_weight = torch.randn(NUM_EDGES + NUM_NODES, num_heads, dtype=weight_dtype)
    for num_channels in [*range(68), *range(72, 140, 7), 300]:
        x = torch.randn(NUM_NODES, num_heads, num_channels).to(dtype)
        error, _ = compare_spmm(topology, spec, edge_weight, x, torch.device("cpu"))
        assert error < 1e-6, num_channels


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("weight", [1.0, 1.5, 0.37, 1e-3])
def test_spmm_kernels_match_rounding_of_every_half_value(device, dtype, weight):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(1, 1, -1)
    graph = Graph(torch.zeros(2, 1, dtype=torch.long, device=device), 1)
    actual = spmm(Adjacency.from_graph(graph), torch.full((1, 1), weight, device=device), x)
    assert_close(actual, (x.float() * weight).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("num_heads", [1, 2])
def test_spmm_with_constant_weights_matches_tensor_weights(backend, device, num_heads):
    adjacency = Adjacency.from_graph(Graph(EDGE_INDEX.to(device), NUM_NODES), add_self_loops=True)
    edge_weight = torch.randn(NUM_EDGES + NUM_NODES, num_heads, device=device)
    x = torch.randn(NUM_NODES, num_heads, 5, device=device, requires_grad=True)
    results = []
    for weight in (edge_weight, ConstantEdgeWeight(edge_weight)):
        out = spmm(adjacency, weight, x)
        results.append([out, *torch.autograd.grad(out, x, x.detach())])
    assert_close(results[1], results[0])


@pytest.mark.parametrize("use_graph", [False, True])
@parametrize_layers
def test_compiled_layer_matches_eager(device, create_layer, use_graph):
    torch.compiler.reset()
    layer = create_layer().to(device)
    compiler = "inductor" if use_graph and device.type == "cpu" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    for seed, num_nodes in enumerate([30, 30, 41]):
        graph = power_law(num_nodes, 5 * num_nodes, seed)[0].to(device)
        if use_graph:
            edge_mask = torch.rand(5 * num_nodes, device=device) < 0.7
            graph = Graph(graph, num_nodes).with_edge_weight(edge_mask)
        x = torch.randn(num_nodes, 6, device=device, requires_grad=True)
        actual = run_forward_backward(layer, x, graph, forward=compiled)
        assert_close(actual, run_forward_backward(layer, x, graph), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@parametrize_layers
def test_layer_half_precision_approximates_float32(device, create_layer, dtype):
    layer = create_layer().to(device)
    edge_index = EDGE_INDEX.to(device)
    x = torch.randn(NUM_NODES, 6, device=device, requires_grad=True)
    float32_results = run_forward_backward(layer, x, edge_index)
    autocast_forward = torch.autocast(device.type, dtype)(layer.forward)
    autocast_results = run_forward_backward(layer, x, edge_index, forward=autocast_forward)
    half_results = run_forward_backward(layer.to(dtype), x.to(dtype), edge_index)
    assert half_results[0].dtype == dtype
    for results in (autocast_results, half_results):
        for actual, expected in zip(results, float32_results, strict=True):
            assert (actual.float() - expected).norm() < 0.05 * (1 + expected.norm())


def test_operators_are_bitwise_equal_for_any_thread_count(device, set_num_threads):
    edge_index, num_nodes = power_law(5000, 100_000)
    randn = partial(torch.randn, device=device, requires_grad=True)
    src = randn(num_nodes, 9)
    dst = randn(num_nodes, 9)
    x = randn(num_nodes, 9, 11)
    results = []
    for num_threads in (1, 2, 2, 5):
        set_num_threads(num_threads)
        graph = Graph(edge_index.to(device), num_nodes)
        adjacency = Adjacency.from_graph(graph, add_self_loops=True)
        alpha = compute_edge_attention(adjacency, AttentionLogits(src, dst))
        out = spmm(adjacency, alpha, x)
        results.append([alpha, out, *torch.autograd.grad(out, [src, dst, x], out.detach())])
    for actual in results[1:]:
        assert_close(actual, results[0], rtol=0, atol=0)


def test_attention_layer_does_not_allocate_two_billion_message_elements(device):
    """On a complete graph with uniform attention, each output is the mean of the projections."""
    num_nodes = 1500
    num_heads = 2
    num_channels = 512
    nodes = torch.arange(num_nodes, device=device)
    graph = Graph(torch.cartesian_prod(nodes, nodes).t(), num_nodes)
    num_message_elements = graph.num_edges * num_heads * num_channels
    assert num_message_elements > 2**31
    layer = EnvAttentionConv(3, num_channels, num_heads).to(device)
    layer.att_src.data.zero_()
    x = torch.randn(num_nodes, 3, device=device, requires_grad=True)
    results = []
    peak_bytes = measure_peak_bytes(
        lambda: results.extend(run_forward_backward(layer, x, graph)), device
    )
    expected_out = layer.lin(x).mean(0).expand(num_nodes, -1)
    (expected_grad_x,) = torch.autograd.grad(expected_out.square().sum(), x)
    assert_close(results[0], expected_out, rtol=1e-3, atol=1e-5)
    assert_close(results[1], expected_grad_x, rtol=1e-2, atol=1e-4)
    assert peak_bytes < num_message_elements * 4 / 30


@pytest.mark.parametrize("value", [-7, 2**31 - 1])
@pytest.mark.parametrize("field", ["rowptr", "col", "edge_id", "row_perm"])
def test_corrupt_csr_does_not_crash(field, value):
    edge_index, num_nodes = power_law(3000, 30_000)
    graph = Graph(edge_index, num_nodes)
    spec = AdjacencySpec(num_nodes, num_nodes, add_self_loops=True)
    for sort_by in ("src", "dst"):
        getattr(get_sorted_csr(graph.topology, sort_by, spec), field)[::500] = value
    x = torch.randn(num_nodes, 6, requires_grad=True)
    results = run_forward_backward(EnvAttentionConv(6, 8, heads=8), x, graph)
    assert results[0].shape == (num_nodes, 64)
