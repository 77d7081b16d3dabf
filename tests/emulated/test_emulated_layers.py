"""The CUDA kernels of SpMM, diffusion and attention, run on the CPU by the emulator."""

from functools import partial

import pytest
import torch

from emulation import Crash
from sample_graphs import GRAPHS
from tar_ext.graph import Graph, Topology
from tar_ext.graph.csr import AdjacencySpec, get_sorted_csr
from tar_ext.ops.attention import AttentionLogits
from tar_ext.ops.attention import kernels as attention_kernels
from tar_ext.ops.attention.self_test import compare_attention, verify_attention
from tar_ext.ops.attention_spmm import AttentionSpmmInputs
from tar_ext.ops.attention_spmm import kernels as fused_kernels
from tar_ext.ops.attention_spmm.self_test import compare_attention_spmm, verify_attention_spmm
from tar_ext.ops.diffusion.self_test import compare_diffusion, verify_diffusion
from tar_ext.ops.spmm import kernels as spmm_kernels
from tar_ext.ops.spmm.self_test import compare_spmm, verify_spmm

CPU = torch.device("cpu")


def compare_kernels(
    graph_name,
    num_heads,
    num_channels,
    use_sigmoid=False,
    add_self_loops=True,
    dtype=torch.float32,
    logit_scale=1,
):
    """Returns the largest error of both operators' two passes, and the bytes of their results."""
    edge_index, num_nodes = GRAPHS[graph_name]()
    edge_index = torch.cat([edge_index, edge_index[:, ::2].flip(0)], dim=1)
    spec = AdjacencySpec(num_nodes, num_nodes + 2, add_self_loops)
    topology = Topology(edge_index, spec.num_dst_nodes)
    num_edges = topology.num_edges + spec.num_self_loops
    torch.manual_seed(0)
    randn = partial(torch.randn, dtype=dtype)
    logits = AttentionLogits(
        src=randn(spec.num_src_nodes, num_heads) * logit_scale,
        dst=randn(spec.num_dst_nodes, num_heads) * logit_scale,
        edge=randn(num_edges, num_heads) * logit_scale,
        edge_mask=torch.rand(num_edges) < 0.8,
        use_sigmoid=use_sigmoid,
    )
    attention_error, attention_results = compare_attention(topology, spec, logits, CPU)
    alpha = attention_results[0]
    x = randn(num_nodes, num_heads, num_channels)
    spmm_error, spmm_results = compare_spmm(topology, spec, alpha, x, CPU)
    error = torch.tensor([attention_error, spmm_error]).max().item()  # propagates NaN
    return error, [result.numpy().tobytes() for result in attention_results + spmm_results]


def assert_correct_in_any_thread_order(emulator, compare, tolerance=1e-5):
    error, result_bytes = emulator.call(compare, seed=1)
    assert error < tolerance
    _, reordered_bytes = emulator.call(compare, seed=1000)
    assert reordered_bytes == result_bytes


@pytest.mark.parametrize("add_self_loops", [False, True])
@pytest.mark.parametrize(
    "graph_name",
    [
        "no_nodes",
        "one_node",
        "no_edges",
        "degrees_near_a_warp",
        "degree_over_a_block",
        "small_power_law",
    ],
)
def test_kernels_match_reference_in_any_thread_order(emulator, graph_name, add_self_loops):
    compare = partial(compare_kernels, graph_name, 3, 9, add_self_loops=add_self_loops)
    assert_correct_in_any_thread_order(emulator, compare)


@pytest.mark.parametrize(
    ("num_heads", "num_channels"), [(32, 4), (3, 20), (1, 250), (1, 260), (2, 0)]
)
def test_kernels_match_reference_on_hub_for_each_vector_size(emulator, num_heads, num_channels):
    compare = partial(compare_kernels, "degree_over_a_block", num_heads, num_channels)
    assert_correct_in_any_thread_order(emulator, compare)


@pytest.mark.parametrize("use_sigmoid", [False, True])
@pytest.mark.parametrize(
    ("num_heads", "num_channels"), [(1, 1), (8, 8), (2, 33), (1, 300), (36, 2)]
)
def test_kernels_match_reference_in_float64(emulator, num_heads, num_channels, use_sigmoid):
    compare = partial(compare_kernels, use_sigmoid=use_sigmoid, dtype=torch.float64)
    error, _ = emulator.call(compare, "small_power_law", num_heads, num_channels, multiprocessors=1)
    assert error < 1e-12


@pytest.mark.parametrize("use_sigmoid", [False, True])
def test_attention_matches_reference_for_large_logits(emulator, use_sigmoid):
    compare = partial(
        compare_kernels,
        use_sigmoid=use_sigmoid,
        add_self_loops=False,
        dtype=torch.float64,
        logit_scale=1e4,
    )
    error, _ = emulator.call(compare, "small_power_law", 1, 4)
    assert error < 1e-9


def compare_fused_attention(graph_name, shape, dtype, with_edge_tensors, logit_scale):
    num_heads, num_channels = shape
    edge_index, num_nodes = GRAPHS[graph_name]()
    edge_index = torch.cat([edge_index, edge_index[:, ::2].flip(0)], dim=1)
    spec = AdjacencySpec(num_nodes, num_nodes + 2, add_self_loops=not with_edge_tensors)
    topology = Topology(edge_index, spec.num_dst_nodes)
    torch.manual_seed(0)
    randn = partial(torch.randn, dtype=dtype)
    inputs = AttentionSpmmInputs(
        src=randn(spec.num_src_nodes, num_heads) * logit_scale,
        dst=randn(spec.num_dst_nodes, num_heads) * logit_scale,
        x=randn(num_nodes, num_heads, num_channels),
    )
    if with_edge_tensors:
        edge_scale = torch.rand(topology.num_edges, num_heads, dtype=dtype)
        inputs = inputs._replace(edge_mask=edge_scale[:, 0] < 0.7, edge_scale=edge_scale)
    error, results = compare_attention_spmm(topology, spec, inputs, CPU)
    return error, [result.numpy().tobytes() for result in results]


@pytest.mark.parametrize(
    ("graph_name", "shape", "dtype", "with_edge_tensors", "logit_scale"),
    [
        ("no_nodes", (2, 4), torch.float32, False, 1),
        ("no_edges", (2, 4), torch.float32, True, 1),
        ("degrees_near_a_warp", (3, 37), torch.float64, True, 1),
        ("degrees_near_a_warp", (1, 260), torch.float32, False, 1),
        ("degree_over_a_block", (8, 8), torch.float32, True, 1),
        ("degrees_near_a_warp", (1, 4), torch.float32, False, 100),
    ],
)
def test_fused_attention_matches_reference_in_any_thread_order(
    emulator, graph_name, shape, dtype, with_edge_tensors, logit_scale
):
    compare = partial(
        compare_fused_attention, graph_name, shape, dtype, with_edge_tensors, logit_scale
    )
    tolerance = 1e-12 if dtype == torch.float64 else 1e-5
    assert_correct_in_any_thread_order(emulator, compare, tolerance)


def compare_diffusion_kernel(graph_name, num_channels, is_weighted, hops, teleport):
    edge_index, num_nodes = GRAPHS[graph_name]()
    torch.manual_seed(0)
    graph = Graph(edge_index, num_nodes, torch.rand(edge_index.shape[1]) if is_weighted else None)
    error, out = compare_diffusion(torch.randn(num_nodes, num_channels), graph, hops, teleport, CPU)
    return error, out.numpy().tobytes()


@pytest.mark.parametrize(
    ("graph_name", "num_channels", "is_weighted", "hops", "teleport"),
    [
        ("one_node", 1, False, 1, 0.0),
        ("no_edges", 2, True, 2, 0.3),
        ("degrees_near_a_warp", 1, False, 3, 0.0),
        ("degree_over_a_block", 40, False, 2, 0.3),
        ("small_power_law", 7, True, 2, 0.3),
    ],
)
def test_diffusion_matches_reference_in_any_thread_order(
    emulator, graph_name, num_channels, is_weighted, hops, teleport
):
    compare = partial(
        compare_diffusion_kernel, graph_name, num_channels, is_weighted, hops, teleport
    )
    assert_correct_in_any_thread_order(emulator, compare)


def compare_unaligned_spmm(storage_offset):
    edge_index, num_nodes = GRAPHS["degrees_near_a_warp"]()
    topology = Topology(edge_index, num_nodes)
    spec = AdjacencySpec(num_nodes, num_nodes, add_self_loops=False)
    torch.manual_seed(0)
    x = torch.rand(storage_offset + num_nodes * 8)[storage_offset:].view(-1, 1, 8)
    error, _ = compare_spmm(topology, spec, torch.rand(topology.num_edges, 1), x, CPU)
    return error


@pytest.mark.parametrize("storage_offset", [1, 2])
def test_spmm_accepts_unaligned_input(emulator, storage_offset):
    assert emulator.call(compare_unaligned_spmm, storage_offset) < 1e-5


def run_on_corrupt_csr(field, value):
    edge_index, num_nodes = GRAPHS["small_power_law"]()
    topology = Topology(edge_index, num_nodes)
    spec = AdjacencySpec(num_nodes, num_nodes, add_self_loops=False)
    for sort_by in ("src", "dst"):
        getattr(get_sorted_csr(topology, sort_by, spec), field)[::90] = value
    x = torch.ones(num_nodes, 1, 2)
    logits = AttentionLogits(src=x[:, :, 0], dst=x[:, :, 1])
    alpha = attention_kernels.edge_attention(topology, spec, logits)
    attention_kernels.edge_attention_backward(topology, spec, logits, alpha, grad_alpha=alpha)
    out = spmm_kernels.spmm(topology, spec, alpha, x)
    spmm_kernels.spmm_backward(topology, spec, alpha, x, grad_out=out)
    fused_inputs = AttentionSpmmInputs(x[:, :, 0].clone(), x[:, :, 1].clone(), x, edge_scale=alpha)
    fused_kernels.attention_spmm_backward(topology, spec, fused_inputs, grad_out=out)


@pytest.mark.parametrize("value", [-7, 2**31 - 1])
@pytest.mark.parametrize("field", ["rowptr", "col", "edge_id", "row_perm"])
def test_corrupt_csr_triggers_no_sanitizer_error(emulator, field, value):
    """An out-of-bounds access makes `emulator.call` raise `Crash`."""
    emulator.call(run_on_corrupt_csr, field, value)


@pytest.mark.parametrize(
    "self_test", [verify_spmm, verify_attention, verify_attention_spmm, verify_diffusion]
)
def test_self_test_does_not_raise(emulator, self_test):
    emulator.call(self_test, CPU)


def test_sanitizer_detects_off_by_one_mutation(mutant):
    with (
        mutant(
            "spmm",
            "spmm/tile_traversal.cuh",
            original="is_valid && v * stride < remaining_channels",
            replacement="is_valid && v * stride <= remaining_channels",
        ) as emulator,
        pytest.raises(Crash, match="overflow"),
    ):
        emulator.call(verify_spmm, CPU)


def test_attention_self_test_detects_removed_barrier(mutant):
    with (
        mutant(
            "spmm attention",
            "graph/row_scheduler.cuh",
            original="__syncthreads();  // the next call overwrites partials",
            replacement=";",
        ) as emulator,
        pytest.raises(RuntimeError, match="differs from the reference"),
    ):
        emulator.call(verify_attention, CPU)
