"""The flow's CUDA source, run on the CPU by the emulator.

The `run_*` functions execute in the emulator's process.
"""

from typing import NamedTuple

import pytest
import torch

from emulation import Crash
from sample_graphs import GRAPHS, get_expected_variant, make_flow_inputs
from tar_ext import Graph
from tar_ext.ops.flow import cuda, reference
from tar_ext.ops.flow.arguments import validate_flow_args
from tar_ext.ops.self_test import verify_flow

CPU = torch.device("cpu")
NAN = float("nan")


class Comparison(NamedTuple):
    launched_variant: str
    l1_error: float
    output_bytes: bytes


def make_args(graph_name, **input_options):
    loss, graph, options = make_flow_inputs(graph_name, **input_options)
    args = validate_flow_args(loss, graph, **options, steps=2, beta=0.5, step_size=0.05)
    return args, graph.topology


def run_comparison(variant, graph_name, input_options=None, all_nodes=False):
    args, topology = make_args(graph_name, **(input_options or {}))
    actual, launched = cuda.launch_kernel(args, topology, all_nodes=all_nodes, variant=variant)
    expected = reference.run_flow(args, topology, all_nodes)
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    return Comparison(launched, float((actual - expected).abs().sum()), actual.numpy().tobytes())


@pytest.mark.parametrize("variant", cuda.VARIANTS)
@pytest.mark.parametrize("graph_name", GRAPHS)
def test_flow_variant_matches_reference_in_any_thread_order(emulator, graph_name, variant):
    result = emulator.call(run_comparison, variant, graph_name, seed=1)
    assert result.launched_variant == get_expected_variant(graph_name, variant)
    assert result.l1_error < 1e-6
    assert emulator.call(run_comparison, variant, graph_name, seed=1000) == result


@pytest.mark.parametrize("variant", cuda.VARIANTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize(
    ("mask_type", "weight_type"),
    [
        ("none", "none"),
        ("bool", "float"),
        ("bool_with_all_losses", "bool"),
        ("index", "stored"),
        ("empty", "none"),
    ],
)
def test_flow_variant_supports_masks_weights_and_dtypes(
    emulator, mask_type, weight_type, dtype, tolerance, variant
):
    input_options = {"mask_type": mask_type, "weight_type": weight_type, "dtype": dtype}
    for all_nodes in (False, True):
        result = emulator.call(run_comparison, variant, "small_power_law", input_options, all_nodes)
        assert result.launched_variant == variant
        assert result.l1_error < tolerance


@pytest.mark.parametrize(
    ("graph_name", "device_properties", "expected_variant"),
    [
        ("small_power_law", {}, "block"),
        ("path_1408", {}, "block"),
        ("path_1409", {}, "cooperative"),
        ("clique", {}, "cooperative"),
        ("power_law", {"multiprocessors": 1}, "cooperative"),
        ("power_law", {"multiprocessors": 7, "resident_blocks": 7}, "cooperative"),
        ("power_law", {"cooperative": 0}, "passes"),
        ("power_law", {"resident_blocks": 2}, "passes"),
    ],
)
def test_flow_selects_supported_variant(emulator, graph_name, device_properties, expected_variant):
    result = emulator.call(
        run_comparison, "block", graph_name, {"weight_type": "float"}, **device_properties
    )
    assert result.launched_variant == expected_variant
    assert result.l1_error < 1e-6


def test_flow_launch_failure_raises_and_clears_cuda_error(emulator):
    with pytest.raises(RuntimeError, match="CUDA error: invalid configuration"):
        emulator.call(run_comparison, "block", "path_1408", max_threads=512)
    assert emulator.call(run_comparison, "block", "path_1408").l1_error < 1e-6


def run_on_path_graph(loss, mask, edge_weight=None, has_layout=False):
    graph = Graph(torch.tensor([[0, 1, 2, 3], [1, 2, 3, 2]]), 4)
    args = validate_flow_args(
        torch.tensor(loss),
        graph,
        mask=None if mask is None else torch.tensor(mask),
        edge_weight=None if edge_weight is None else torch.tensor(edge_weight),
        steps=2,
        beta=0.1,
        step_size=0.1,
    )
    if has_layout:
        cuda.launch_kernel(args, graph.topology, variant="passes")
    return cuda.run_flow(args, graph.topology, all_nodes=False).tolist()


@pytest.mark.parametrize(
    ("loss", "mask", "edge_weight", "invalid_argument"),
    [
        ([1.0, 2.0], [True, True, True, False], None, "mask"),
        ([1.0, 2.0], [True, False, False, False], None, "mask"),
        ([1.0] * 5, [True] * 4, None, "mask"),
        ([1.0, 2.0], [1, 1], None, "mask"),
        ([1.0, 2.0], [1, 4], None, "mask"),
        ([1.0, 2.0], [-1, 2], None, "mask"),
        ([1.0] * 4, None, [1.0, 1.0, 1.0, -1.0], "edge_weight"),
        ([1.0] * 4, None, [1.0, 1.0, 1.0, NAN], "edge_weight"),
        ([1.0] * 4, None, [1.0, 2e6, 1.0, 1.0], "edge_weight"),
    ],
)
def test_flow_invalid_value_raises_on_first_call_and_returns_nan_later(
    emulator, loss, mask, edge_weight, invalid_argument
):
    with pytest.raises((ValueError, IndexError), match=invalid_argument):
        emulator.call(run_on_path_graph, loss, mask, edge_weight)
    log_offset = len(emulator.log_path.read_text())
    weights = emulator.call(run_on_path_graph, loss, mask, edge_weight, True)
    assert torch.tensor(weights).isnan().all()
    assert invalid_argument in emulator.log_path.read_text()[log_offset:]


def test_flow_propagates_nonfinite_loss_of_labeled_nodes_only(emulator):
    mask = [True, False, True, True]
    expected = emulator.call(run_on_path_graph, [1.0, 5.0, 2.0, 3.0], mask)
    assert emulator.call(run_on_path_graph, [1.0, NAN, 2.0, 3.0], mask) == expected
    weights = emulator.call(run_on_path_graph, [1.0, 5.0, float("inf"), 3.0], mask)
    assert torch.tensor(weights).isnan().tolist() == mask


def run_with_corrupt_layout(field, value):
    args, topology = make_args("small_power_law")
    getattr(topology.get_cached(cuda.build_layout, False), field)[::3] = value
    _, launched_variant = cuda.launch_kernel(args, topology, variant="cooperative")
    return launched_variant


@pytest.mark.parametrize("value", [-7, 2**31 - 1])
@pytest.mark.parametrize("field", ["node_perm", "rowptr", "col"])
def test_flow_corrupt_layout_passes_address_sanitizer(emulator, field, value):
    assert emulator.call(run_with_corrupt_layout, field, value) == "cooperative"


def test_flow_self_test_does_not_raise(emulator):
    emulator.call(verify_flow, CPU)


@pytest.mark.parametrize(
    ("source_path", "barrier"),
    [
        ("flow/flow_cuda.cu", "cooperative_groups::this_grid().sync();"),
        ("flow/flow_cuda.cu", "__syncthreads();"),
        ("common/collectives.cuh", "__syncthreads();  // the next call overwrites warp_counts"),
    ],
)
def test_flow_self_test_detects_removed_barrier(mutant, source_path, barrier):
    expected_message = r"variant is off by|AddressSanitizer.*csrc/flow"
    with (
        mutant("flow", source_path, barrier, ";") as emulator,
        pytest.raises((RuntimeError, Crash), match=expected_message),
    ):
        emulator.call(verify_flow, CPU)


def test_address_sanitizer_detects_off_by_one_in_flow(mutant):
    original = "entry < end ? csr.clamp_row"
    replacement = "entry <= end ? csr.clamp_row"
    with (
        mutant("flow", "flow/tiered_csr.cuh", original, replacement) as emulator,
        pytest.raises(Crash, match="heap-buffer-overflow"),
    ):
        emulator.call(run_comparison, "cooperative", "path_1409")
