"""Behavior of the flow that only a real GPU can test."""

import pytest
import torch
from torch.testing import assert_close

from sample_graphs import GRAPHS, WEIGHT_TYPES, get_expected_variant, make_flow_inputs
from tar_ext import geometric_reweight, geometric_reweight_reference, native
from tar_ext.ops.flow import cuda
from tar_ext.ops.flow.arguments import validate_flow_args

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("variant", cuda.VARIANTS)
@pytest.mark.parametrize("graph_name", GRAPHS)
def test_flow_variant_matches_reference(graph_name, variant):
    loss, graph, options = make_flow_inputs(graph_name, "bool", "float", device="cuda")
    options |= {"steps": 10, "beta": 0.1, "step_size": 0.01}
    native.load(loss.device)
    args = validate_flow_args(loss, graph, **options)
    actual, launched_variant = cuda.launch_kernel(args, graph.topology, variant=variant)
    assert launched_variant == get_expected_variant(graph_name, variant)
    expected = geometric_reweight_reference(loss, graph, **options)
    assert float((actual - expected).abs().sum()) < 1e-5


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
@pytest.mark.parametrize("graph_name", ["small_power_law", "power_law"])
def test_flow_uses_current_stream_without_synchronizing(graph_name, weight_type):
    loss, graph, options = make_flow_inputs(graph_name, "bool", weight_type, device="cuda")
    expected = geometric_reweight(loss, graph, **options)
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side_stream):
            torch.cuda._sleep(10**8)  # a launch on another stream would run before the clone
            actual = geometric_reweight(loss.clone(), graph, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    side_stream.synchronize()
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
@pytest.mark.parametrize("graph_name", ["small_power_law", "power_law"])
def test_flow_replays_in_cuda_graph(graph_name, weight_type):
    loss, graph, options = make_flow_inputs(graph_name, "bool", weight_type, device="cuda")
    geometric_reweight(loss, graph, **options)  # builds the layout, which synchronizes
    cuda_graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(cuda_graph):
        actual = geometric_reweight(loss, graph, **options)
    loss.copy_(loss.flip(0))
    cuda_graph.replay()
    assert torch.equal(actual, geometric_reweight(loss, graph, **options))


def test_flow_index_error_preserves_cuda_context():
    loss = torch.tensor([0.0, 1.0], device="cuda")
    with pytest.raises(IndexError, match="node 2"):
        geometric_reweight(loss, torch.tensor([[0], [2]], device="cuda"))
    assert geometric_reweight(loss, torch.tensor([[0], [1]], device="cuda"))[1] > 0.5


def test_flow_device_mismatch_raises():
    loss, graph, options = make_flow_inputs("small_power_law")
    with pytest.raises(ValueError, match="cuda:0 but the graph is on cpu"):
        geometric_reweight(loss.cuda(), graph, **options)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="requires two GPUs")
def test_flow_on_second_gpu_preserves_current_device():
    results = []
    for device in ("cuda:0", "cuda:1"):
        loss, graph, options = make_flow_inputs("power_law", device=device)
        results.append(geometric_reweight(loss, graph, **options).cpu())
        assert torch.cuda.current_device() == 0
    assert_close(results[1], results[0])
