"""The flow with autograd, autocast, `torch.compile`, threads and DataLoader workers."""

import dataclasses
import os
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

from benchmarks.kernels.workloads import load_workload
from sample_graphs import make_flow_inputs, path, power_law
from tar_ext import Graph, geometric_reweight
from tar_ext.ops.flow import cpu
from tar_ext.testing import measure_peak_bytes


def test_flow_weights_are_gradient_of_weighted_loss(backend, device):
    loss, graph, options = make_flow_inputs("small_power_law", "bool", "float", device=device)
    options["edge_weight"].requires_grad_()
    weights = geometric_reweight(loss.requires_grad_(), graph, **options)
    assert not weights.requires_grad
    (weights * loss).sum().backward()
    assert torch.equal(loss.grad, weights)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_flow_returns_float32_for_half_precision(backend, device, dtype, autocast):
    edge_index, num_nodes = path(1_000_000)
    loss = (torch.arange(num_nodes, device=device) % 7).to(dtype)
    with torch.autocast(device.type, dtype, enabled=autocast):
        weights = geometric_reweight(loss, edge_index.to(device), steps=2)
    assert weights.dtype == torch.float32
    assert float(weights.double().sum()) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("all_nodes", [False, True])
@pytest.mark.parametrize(
    ("mask_type", "weight_type"), [("none", "none"), ("bool", "bool"), ("index", "float")]
)
def test_flow_operator_passes_opcheck(device, mask_type, weight_type, all_nodes):
    loss, graph, options = make_flow_inputs(
        "small_power_law", mask_type, weight_type, device=device
    )
    arguments = {
        "loss": loss,
        "edge_index": graph.edge_index,
        "mask": options["mask"],
        "edge_weight": options["edge_weight"],
        "num_nodes": graph.num_nodes,
        "steps": 3,
        "beta": 0.1,
        "step_size": 0.01,
        "all_nodes": all_nodes,
    }
    results = torch.library.opcheck(torch.ops.tar_ext.flow, (), arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "make_graph",
    [
        lambda edge_index, num_nodes: edge_index,
        lambda edge_index, num_nodes: EdgeIndex(edge_index),
        lambda edge_index, num_nodes: Data(edge_index=edge_index, num_nodes=num_nodes),
        lambda edge_index, num_nodes: Graph(edge_index, num_nodes, edge_index[0] % 3),
    ],
    ids=["edge_index", "EdgeIndex", "Data", "Graph"],
)
def test_compiled_flow_supports_dynamic_graph_sizes(device, make_graph):
    def compute_weighted_loss(loss, graph, mask):
        return (geometric_reweight(loss, graph, mask=mask) * loss).sum()

    torch.compiler.reset()
    compiled = torch.compile(
        compute_weighted_loss, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for seed, num_nodes in enumerate([90, 90, 131]):
        graph = make_graph(power_law(num_nodes, 5 * num_nodes, seed)[0].to(device), num_nodes)
        mask = torch.arange(num_nodes, device=device) % 2 == 0
        loss = torch.linspace(0, 3, int(mask.sum()), device=device).requires_grad_()
        (gradient,) = torch.autograd.grad(compiled(loss, graph, mask), loss)
        assert torch.equal(gradient, geometric_reweight(loss, graph, mask=mask))


def test_compiled_flow_works_as_first_call_in_process(run_python):
    script = """
import torch, tar_ext
edge_index = torch.tensor([[0], [1]])
loss = torch.tensor([0.0, 1.0])
def compute_weights(loss, graph):
    return 2 * tar_ext.geometric_reweight(loss, graph, steps=1, beta=0.0, step_size=0.1)
compiled = torch.compile(compute_weights, fullgraph=True, dynamic=True)
print(compiled(loss, edge_index))
graph = tar_ext.Graph(edge_index, 2)
print(compiled(loss, graph), len(graph.topology._layouts))
"""
    lines = run_python("-c", script).stdout.splitlines()
    assert lines == ["tensor([0.9000, 1.1000])", "tensor([0.9000, 1.1000]) 1"]


@pytest.mark.parametrize("weight_type", ["none", "float", "bool"])
@pytest.mark.parametrize("graph_name", ["power_law", "hubs_of_50000_and_70000"])
def test_flow_is_bitwise_equal_across_thread_counts(
    device, set_num_threads, graph_name, weight_type
):
    results = []
    for num_threads in (1, 2, 2, 5):
        set_num_threads(num_threads)
        loss, graph, options = make_flow_inputs(graph_name, "bool", weight_type, device=device)
        results.append(geometric_reweight(loss, graph, **options, step_size=0.03))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="requires /proc")
@pytest.mark.parametrize("num_threads", [1, 2])
def test_flow_uses_torch_thread_count(run_python, num_threads):
    """With OMP_WAIT_POLICY=passive idle threads sleep, so only working threads use CPU time."""
    script = f"""
import torch, pathlib
from sample_graphs import power_law
from tar_ext import Graph, geometric_reweight
def read_cpu_ticks():
    tasks = pathlib.Path("/proc/self/task").iterdir()
    return {{task.name: int((task / "stat").read_text().split()[13]) for task in tasks}}
torch.set_num_threads({num_threads})
graph = Graph(*power_law(100_000, 1_000_000))
loss = torch.rand(100_000)
geometric_reweight(loss, graph)
before = read_cpu_ticks()
geometric_reweight(loss, graph, steps=400)
elapsed_ticks = [now - before.get(task, 0) for task, now in read_cpu_ticks().items()]
print(sum(ticks > sum(elapsed_ticks) / 10 for ticks in elapsed_ticks))
"""
    tests_directory = Path(__file__).parents[2]
    python_path = os.pathsep.join([str(tests_directory), str(tests_directory.parent)])
    process = run_python("-c", script, OMP_WAIT_POLICY="passive", PYTHONPATH=python_path)
    assert int(process.stdout) == num_threads


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
def test_flow_runs_in_forked_workers_after_multithreaded_call(set_num_threads):
    set_num_threads(2)
    edge_index, num_nodes = power_law(50_000, 300_000)
    loss = torch.linspace(0, 2, num_nodes)
    expected = geometric_reweight(loss, edge_index)
    loader = torch.utils.data.DataLoader(
        range(2),
        collate_fn=lambda _: geometric_reweight(loss, edge_index.clone()),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert [torch.equal(weights, expected) for weights in loader] == [True, True]


@pytest.mark.parametrize("name", ["twitch", "epinions", "hubs", "dense", "grid"])
def test_flow_peak_memory_is_bounded(set_num_threads, name):
    """The peak_bytes includes the temporaries for building the layout from a raw edge_index."""
    set_num_threads(2)
    _, edge_index, num_nodes = load_workload(name)
    num_undirected_edges = Graph(edge_index, num_nodes).undirected_edges.edge_index.shape[1]
    loss = torch.rand(num_nodes)
    mask = torch.arange(num_nodes) % 2 == 0
    peak_bytes = measure_peak_bytes(
        lambda: geometric_reweight(loss, edge_index, mask=mask), loss.device
    )
    assert 8 * num_undirected_edges < peak_bytes <= 32 * num_undirected_edges + 64 * num_nodes


@pytest.mark.parametrize("value", [-7, 2**31 - 1])
@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(cpu.SlicedEll)])
def test_flow_corrupt_layout_raises(cpu_library, field, value):
    loss, graph, options = make_flow_inputs("power_law", "bool", "bool")
    getattr(graph.topology.get_cached(cpu.build_layout, True), field)[1:-1] = value
    with pytest.raises(RuntimeError, match=f"{field} is corrupt"):
        geometric_reweight(loss, graph, **options)


def test_flow_modified_graph_edge_index_raises():
    graph = Graph(*path(9))
    graph.edge_index[0, 0] = 9
    with pytest.raises(RuntimeError, match="out of range"):
        geometric_reweight(torch.ones(9), graph)


def test_graph_created_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        graph = Graph(*path(9))
        expected = geometric_reweight(torch.arange(9.0), graph)
    assert not graph.edge_index.is_inference()
    assert_close(geometric_reweight(torch.arange(9.0), graph), expected)
