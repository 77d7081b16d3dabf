"""The flow's values, compared with independent results and checked for invariants."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sample_graphs import GRAPHS, MASK_TYPES, WEIGHT_TYPES, make_flow_inputs, path, power_law, stars
from tar_ext import Graph, flow_densities, geometric_reweight, geometric_reweight_reference
from tar_ext.datasets import edges

PATH_EDGES = [[0, 1, 2], [1, 2, 3]]


def compute_l1_distance(actual, expected):
    return float((actual.double().cpu() - expected.double().cpu()).abs().sum())


@pytest.mark.parametrize(
    ("loss", "edge_index", "steps", "beta", "step_size", "expected"),
    [
        ([0, 1], [[0], [1]], 1, 0, 0.1, [0.45, 0.55]),
        (
            [0.2, 1.5, 0.7, 3],
            PATH_EDGES,
            3,
            0.1,
            0.1,
            [0.16637193, 0.3748781, 0.0860161, 0.37273386],
        ),
        ([0.2, math.nan, 0.7, 3], PATH_EDGES, 3, 0.1, 0.1, [0.27495859, 0, 0.14426999, 0.58077142]),
        ([0.2, 1.5, 0.7, 3], PATH_EDGES, 5, 1, 1, [0.10950177, 0.3613784, 0.11814243, 0.41097739]),
        ([0] + [1] * 200, stars(200)[0], 2, 0.1, 0.01, [0.00124378] + [0.00499378] * 200),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-7), (torch.float64, 1e-8)])
def test_flow_matches_worked_example(
    backend, device, loss, edge_index, steps, beta, step_size, expected, dtype, tolerance
):
    loss = torch.tensor(loss, dtype=dtype, device=device)
    options = {"steps": steps, "beta": beta, "step_size": step_size}
    weights = geometric_reweight(
        loss, torch.as_tensor(edge_index, device=device), mask=~loss.isnan(), **options
    )
    assert weights.dtype == dtype
    assert weights.tolist() == pytest.approx(expected, abs=tolerance)


@st.composite
def weighted_graph_inputs(draw):
    num_nodes = draw(st.integers(2, 40))
    node = st.integers(0, num_nodes - 1)
    weighted_edges = draw(
        st.lists(st.tuples(node, node, st.floats(0, 5)), min_size=1, max_size=120)
    )
    loss = draw(st.lists(st.floats(-20, 20), min_size=num_nodes, max_size=num_nodes))
    return loss, weighted_edges


def compute_densities(inputs, device, **options):
    loss, weighted_edges = inputs
    table = torch.tensor(weighted_edges, dtype=torch.float64, device=device).t()
    loss = torch.tensor(loss, dtype=torch.float64, device=device)
    edge_index = table[:2].long()
    options["num_nodes"] = len(loss)
    return flow_densities(loss, edge_index, edge_weight=table[2], **options).cpu()


COEFFICIENTS = st.sampled_from([0.0, 1e-3, 0.1, 1.0, 30.0, 1e6])


@given(weighted_graph_inputs(), st.floats(0, 2), st.integers(1, 4))
def test_flow_small_step_matches_paper_equation(backend, device, inputs, beta, steps):
    loss, weighted_edges = inputs
    weight = {}
    for a, b, w in weighted_edges:
        weight[a, b] = weight[b, a] = max(w, weight.get((a, b), 0))
    step_size = 0.4 / (5 * len(loss) * 60)  # keeps every R and S below 1/2, so no limiter is active
    q = [1 / len(loss)] * len(loss)
    for _ in range(steps):
        change = [0.0] * len(q)
        for (i, j), w in weight.items():
            v = loss[i] - loss[j] + beta * (math.log(q[j]) - math.log(q[i]))
            change[i] += w * v * (q[j] if v > 0 else q[i])
        q = [mass + step_size * delta for mass, delta in zip(q, change, strict=True)]
    result = compute_densities(inputs, device, steps=steps, beta=beta, step_size=step_size)
    assert result.tolist() == pytest.approx(q, abs=1e-14)


@given(weighted_graph_inputs(), COEFFICIENTS, COEFFICIENTS, st.integers(0, 6))
def test_flow_step_bounds_outflow_and_never_decreases_objective(
    backend, device, inputs, beta, step_size, steps
):
    before = compute_densities(inputs, device, steps=steps, beta=beta, step_size=step_size)
    after = compute_densities(inputs, device, steps=steps + 1, beta=beta, step_size=step_size)
    assert (after >= before * (0.5 - 1e-12)).all()
    loss = torch.tensor(inputs[0], dtype=torch.float64)
    gain = (after - before) @ loss - beta * (after @ after.log() - before @ before.log())
    assert gain >= -1e-12 * (1 + beta)


@given(weighted_graph_inputs(), COEFFICIENTS, COEFFICIENTS)
def test_flow_conserves_mass(backend, device, inputs, beta, step_size):
    """The result is normalized, so lost mass would change the density of an isolated node."""
    loss, weighted_edges = inputs
    result = compute_densities(
        ([*loss, 0.0], weighted_edges), device, steps=8, beta=beta, step_size=step_size
    )
    assert float(result[-1]) == pytest.approx(1 / len(result), rel=1e-12)


@given(st.lists(st.floats(0, 1), min_size=2, max_size=5), st.sampled_from([0.5, 2.0]))
def test_flow_converges_to_softmax_on_connected_graph(device, loss, beta):
    loss = torch.tensor(loss, dtype=torch.float64, device=device)
    edge_index = path(len(loss))[0].to(device)
    weights = geometric_reweight(loss, edge_index, steps=2000, beta=beta, step_size=0.2)
    assert compute_l1_distance(weights, (loss / beta).softmax(0)) < 1e-9


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
@pytest.mark.parametrize("graph_name", GRAPHS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-12)])
def test_flow_kernels_match_reference(device, graph_name, weight_type, dtype, tolerance):
    for mask_type in MASK_TYPES:
        loss, graph, options = make_flow_inputs(graph_name, mask_type, weight_type, dtype, device)
        options |= {"steps": 4, "beta": 0.1, "step_size": 0.01}
        expected = geometric_reweight_reference(loss, graph, **options)
        assert compute_l1_distance(geometric_reweight(loss, graph, **options), expected) < tolerance


@pytest.mark.parametrize("step_size", [0.003, 0.03, 0.3])
@pytest.mark.parametrize("beta", [0.01, 1.0])
def test_flow_kernels_match_reference_after_limiter_misprediction(device, beta, step_size):
    """Rare outliers make the CPU kernel skip the limiter pass on rows that need it."""
    edge_index, num_nodes = power_law(20_000, 60_000)
    generator = torch.Generator().manual_seed(2)
    loss = torch.rand(num_nodes, generator=generator, dtype=torch.float64) * 0.1
    loss[torch.rand(num_nodes, generator=generator) < 0.002] = 60
    loss = loss.to(device)
    edge_index = edge_index.to(device)
    options = {"steps": 12, "beta": beta, "step_size": step_size}
    expected = geometric_reweight_reference(loss, edge_index, **options)
    assert compute_l1_distance(geometric_reweight(loss, edge_index, **options), expected) < 1e-11


@pytest.mark.parametrize("load_edges", [edges.twitch_edges, edges.epinions_edges])
def test_flow_float32_matches_float64_on_real_graph(device, load_edges):
    try:
        graph = Graph(*load_edges()).to(device)
    except FileNotFoundError:
        pytest.skip("TAR_EXT_DATA does not contain this graph")
    generator = torch.Generator().manual_seed(0)
    mask = torch.rand(graph.num_nodes, generator=generator) < 0.5
    loss = torch.empty(int(mask.sum())).exponential_(generator=generator).to(device)
    for beta, step_size in [(0.1, 0.01), (1.0, 0.001), (0.01, 0.1)]:
        options = {"mask": mask.to(device), "steps": 20, "beta": beta, "step_size": step_size}
        expected = geometric_reweight_reference(loss.double(), graph, **options)
        assert compute_l1_distance(geometric_reweight(loss, graph, **options), expected) < 1e-5


def test_flow_is_accurate_on_star_with_million_leaves(device):
    num_leaves = 1_000_000
    loss = torch.zeros(num_leaves + 1, device=device)
    loss[0] = 1
    weights = geometric_reweight(
        loss, stars(num_leaves)[0].to(device), steps=2, beta=0, step_size=0.1
    )
    assert float(weights[0]) == pytest.approx((1 + 0.19 * num_leaves) / (num_leaves + 1), rel=1e-5)


@pytest.mark.parametrize("scale", [1.0, 1e4, 1e20, 3e38])
@pytest.mark.parametrize(("beta", "step_size"), [(0, 1e6), (1e6, 1e6), (1e6, 1e-9), (0.1, 0.01)])
def test_flow_returns_distribution_for_extreme_finite_inputs(
    backend, device, scale, beta, step_size
):
    edge_index, num_nodes = power_law(300, 3000)
    loss = torch.linspace(-1, 1, num_nodes, device=device) * scale
    max_edge_weight = torch.full((3000,), 1e6, device=device)
    for edge_weight in (None, max_edge_weight):
        weights = geometric_reweight(
            loss,
            edge_index.to(device),
            edge_weight=edge_weight,
            steps=130,
            beta=beta,
            step_size=step_size,
        )
        assert (weights >= 0).all()
        assert float(weights.sum()) == pytest.approx(1, abs=1e-5)


def test_flow_does_not_overflow_on_largest_float64_losses(backend, device):
    loss = torch.tensor([1.7e308, 1.7e308, -1.7e308], dtype=torch.float64, device=device)
    weights = geometric_reweight(loss, path(3)[0].to(device), steps=1, beta=0, step_size=1)
    assert weights.tolist() == pytest.approx([1 / 3, 1 / 2, 1 / 6])


def test_flow_is_invariant_to_loss_offset(backend, device):
    edge_index, num_nodes = power_law(500, 2000)
    loss = (torch.arange(num_nodes, device=device) % 16) / 4
    expected = geometric_reweight(loss, edge_index.to(device))
    assert (
        compute_l1_distance(geometric_reweight(loss + 2**20, edge_index.to(device)), expected)
        < 1e-6
    )
