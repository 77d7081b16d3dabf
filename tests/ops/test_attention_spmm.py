"""The fused attention operator. tests/nn compares the layer that uses it with PyG's."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from sample_graphs import GRAPHS, power_law
from tar_ext import Graph
from tar_ext.graph import Adjacency, Topology
from tar_ext.graph.csr import AdjacencySpec
from tar_ext.nn import EnvAttentionConv
from tar_ext.ops.attention_spmm import AttentionSpmmInputs, attention_spmm
from tar_ext.ops.attention_spmm.self_test import compare_attention_spmm, verify_attention_spmm
from tar_ext.testing import measure_peak_bytes

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def create_inputs(num_edges, spec, shape, with_edge_tensors, **tensor_options):
    """`shape` has the numbers of heads and of channels."""
    randn = partial(torch.randn, **tensor_options)
    inputs = AttentionSpmmInputs(
        src=randn(spec.num_src_nodes, shape[0]),
        dst=randn(spec.num_dst_nodes, shape[0]),
        x=randn(spec.num_src_nodes, *shape),
    )
    if not with_edge_tensors:
        return inputs
    edge_scale = randn(num_edges + spec.num_self_loops, shape[0]).detach()
    return inputs._replace(edge_mask=edge_scale[:, 0] > -0.5, edge_scale=edge_scale)


@pytest.mark.parametrize("with_edge_tensors", [False, True])
@pytest.mark.parametrize("graph_name", [name for name in GRAPHS if "50000" not in name])
def test_attention_spmm_kernels_match_reference(cpu_library, graph_name, with_edge_tensors):
    edge_index, num_nodes = GRAPHS[graph_name]()
    spec = AdjacencySpec(num_nodes, num_nodes + 2, add_self_loops=not with_edge_tensors)
    topology = Topology(edge_index, spec.num_dst_nodes)
    for shape, logit_scale in [((1, 1), 1), ((3, 9), 1), ((13, 2), 1), ((8, 8), 1), ((1, 3), 100)]:
        inputs = create_inputs(topology.num_edges, spec, shape, with_edge_tensors)
        inputs = inputs._replace(src=inputs.src * logit_scale)
        error, _ = compare_attention_spmm(topology, spec, inputs, CPU)
        assert error < 1e-4, shape


def test_attention_spmm_kernels_match_reference_in_every_dtype(cpu_library):
    verify_attention_spmm(CPU)  # raises if they differ


@pytest.mark.parametrize("use_custom_ops", [False, True])
@pytest.mark.parametrize("with_edge_tensors", [False, True])
def test_attention_spmm_passes_gradcheck(backend, device, with_edge_tensors, use_custom_ops):
    edge_index, num_nodes = power_law(12, 40)
    adjacency = Adjacency.from_graph(Graph(edge_index.to(device), num_nodes), add_self_loops=True)
    if use_custom_ops:
        adjacency = adjacency._replace(topology=None)
    options = {"dtype": torch.float64, "device": device, "requires_grad": True}
    inputs = create_inputs(40, adjacency.spec, (2, 3), with_edge_tensors, **options)

    def run_operator(src, dst, x):
        return attention_spmm(adjacency, inputs._replace(src=src, dst=dst, x=x))

    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(run_operator, inputs[:3], nondet_tol=1e-12, fast_mode=True)


@pytest.mark.parametrize("needs_grad_x", [False, True])
def test_attention_spmm_passes_opcheck(device, needs_grad_x):
    edge_index, num_nodes = power_law(12, 40)
    spec = AdjacencySpec(num_nodes, num_nodes, add_self_loops=True)
    options = {"device": device, "requires_grad": True}
    inputs = create_inputs(40, spec, (2, 3), with_edge_tensors=needs_grad_x, **options)
    inputs.x.requires_grad_(needs_grad_x)
    arguments = (edge_index.to(device), *inputs, spec.add_self_loops)
    results = torch.library.opcheck(torch.ops.tar_ext.attention_spmm, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_attention_spmm_is_bitwise_equal_for_any_thread_count(set_num_threads):
    edge_index, num_nodes = power_law(5000, 100_000)
    adjacency = Adjacency.from_graph(Graph(edge_index, num_nodes), add_self_loops=True)
    inputs = create_inputs(100_000, adjacency.spec, (3, 11), False, requires_grad=True)
    results = []
    for num_threads in (1, 5):
        set_num_threads(num_threads)
        out = attention_spmm(adjacency, inputs)
        results.append([out, *torch.autograd.grad(out, inputs[:3], out.detach())])
    assert_close(results[1], results[0], rtol=0, atol=0)


def test_attention_layer_allocates_no_per_edge_tensor(cpu_library, device):
    nodes = torch.arange(500, device=device)
    graph = Graph(torch.cartesian_prod(nodes, nodes).t(), len(nodes))
    layer = EnvAttentionConv(3, 2, heads=2).to(device)
    x = torch.randn(len(nodes), 3, device=device)

    def run_forward_backward():
        layer(x, graph).sum().backward()

    run_forward_backward()  # builds the layouts
    assert measure_peak_bytes(run_forward_backward, device) < graph.num_edges


def test_attention_dropout_is_equal_with_and_without_returned_weights(device):
    edge_index, num_nodes = power_law(50, 400)
    edge_index = edge_index.to(device)
    layer = EnvAttentionConv(3, 5, heads=2, dropout=0.4).to(device)
    x = torch.randn(num_nodes, 3, device=device, requires_grad=True)
    torch.manual_seed(1)
    expected, _ = layer(x, edge_index, return_attention_weights=True)
    torch.manual_seed(1)
    actual = layer(x, edge_index)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in (actual, expected)))
