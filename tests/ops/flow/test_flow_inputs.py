"""The supported formats of `graph`, `mask` and `loss`, and the errors for invalid arguments."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData

from sample_graphs import no_edges, path, power_law
from tar_ext import Graph, flow_densities, geometric_reweight
from tar_ext.graph import get_topology

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

EDGE_INDEX, NUM_NODES = power_law(60, 300)
LOSS = torch.rand(NUM_NODES, generator=torch.Generator().manual_seed(0)) * 3
EDGE_WEIGHT = torch.rand(300, generator=torch.Generator().manual_seed(1))
MASK = torch.arange(NUM_NODES) % 3 == 0


def make_sparse_matrix(edge_index):
    return torch.sparse_coo_tensor(
        edge_index, EDGE_WEIGHT.to(edge_index.device), (NUM_NODES, NUM_NODES)
    )


GRAPH_FORMATS = {
    "int32": lambda e: e.int(),
    "transposed storage": lambda e: e.t().contiguous().t(),
    "shuffled": lambda e: e.flip(1),
    "reversed": lambda e: e.flip(0),
    "both directions": lambda e: torch.cat([e, e.flip(0)], dim=1),
    "repeated": lambda e: e.repeat(1, 3),
    "self self_loops": lambda e: torch.cat([e, e[:1].expand(2, -1)], dim=1),
    "EdgeIndex": EdgeIndex,
    "Data": lambda e: Data(edge_index=e, edge_weight=EDGE_WEIGHT, num_nodes=NUM_NODES),
    "Data without a node count": lambda e: Data(edge_index=e),
    "Data with adj_t": lambda e: Data(adj_t=make_sparse_matrix(e).to_sparse_csr()),
    "Batch": lambda e: Batch.from_data_list([Data(edge_index=e, num_nodes=NUM_NODES)]),
    "COO": make_sparse_matrix,
    "CSR": lambda e: make_sparse_matrix(e).to_sparse_csr(),
    "CSC": lambda e: make_sparse_matrix(e).to_sparse_csc(),
    "Graph": lambda e: Graph(e, NUM_NODES),
    "Graph from COO": lambda e: Graph(make_sparse_matrix(e)),
    "pickled Graph": lambda e: pickle.loads(pickle.dumps(Graph(e, NUM_NODES))),
    "copied Graph": lambda e: copy.deepcopy(Graph(e, NUM_NODES)),
    "moved Graph": lambda e: Graph(e.cpu(), NUM_NODES).to(e.device),
}


@pytest.mark.parametrize("graph_format", GRAPH_FORMATS)
def test_flow_accepts_graph_format(backend, device, graph_format):
    loss = LOSS.to(device)
    edge_index = EDGE_INDEX.to(device)
    expected = geometric_reweight(loss, edge_index)
    assert_close(
        geometric_reweight(loss, GRAPH_FORMATS[graph_format](edge_index)),
        expected,
        rtol=1e-5,
        atol=1e-8,
    )


def test_flow_accepts_mask_formats(backend, device):
    loss = LOSS.to(device)
    edge_index = EDGE_INDEX.to(device)
    mask = MASK.to(device)
    expected = geometric_reweight(loss[mask], edge_index, mask=mask)
    per_node = geometric_reweight(loss.masked_fill(~mask, torch.nan), edge_index, mask=mask)
    assert_close(per_node, torch.zeros_like(loss).masked_scatter(mask, expected))
    for index in (mask.nonzero()[:, 0].flip(0), mask.nonzero()[:, 0].flip(0).int()):
        actual = geometric_reweight(loss[index], edge_index, mask=index, num_nodes=NUM_NODES)
        assert_close(actual, expected.flip(0))
    strided = geometric_reweight(loss[::3, None], edge_index, mask=mask[:, None].repeat(1, 2)[:, 0])
    assert_close(strided, expected[:, None])
    densities = flow_densities(loss[mask], edge_index, mask=mask)
    assert_close(densities[mask] / densities[mask].sum(), expected)


def test_flow_empty_mask_returns_zeros(backend, device):
    loss = LOSS.to(device)
    edge_index = EDGE_INDEX.to(device)
    empty_mask = torch.zeros(NUM_NODES, dtype=torch.bool, device=device)
    assert not geometric_reweight(loss, edge_index, mask=empty_mask).any()
    assert geometric_reweight(loss[:0], edge_index, mask=empty_mask).shape == (0,)
    empty_index = edge_index[0, :0]
    assert geometric_reweight(
        loss[:0], edge_index, mask=empty_index, num_nodes=NUM_NODES
    ).shape == (0,)


def test_flow_is_uniform_for_isolated_nodes_and_zero_steps(backend, device):
    loss = LOSS.to(device)
    edge_index = EDGE_INDEX.to(device)
    uniform = torch.full_like(loss, 1 / NUM_NODES)
    assert_close(flow_densities(loss, Data(edge_index=edge_index))[-3:], uniform[-3:])
    assert_close(geometric_reweight(loss, no_edges(NUM_NODES)[0].to(device)), uniform)
    assert_close(geometric_reweight(loss, edge_index, steps=0), uniform)


def test_flow_masks_seed_nodes_of_sampled_batch(backend):
    batch = Data(edge_index=EDGE_INDEX, n_id=torch.arange(NUM_NODES), batch_size=8)
    expected = geometric_reweight(LOSS[:8], EDGE_INDEX, mask=torch.arange(NUM_NODES) < 8)
    assert_close(geometric_reweight(LOSS[:8], batch), expected)
    assert_close(geometric_reweight(LOSS, batch), torch.cat([expected, torch.zeros(NUM_NODES - 8)]))


def test_flow_uses_maximum_weight_of_duplicate_edges(backend, device):
    loss = torch.tensor([0.0, 1.0], device=device)
    edge_index = torch.tensor([[0, 1, 0, 1], [1, 0, 1, 1]], device=device)
    for weights, flux in [
        ([1, 2, 0, 9], 0.1),
        ([0.5, 0.1, 1, 9], 0.05),
        ([False, True, False, False], 0.05),
    ]:
        options = {"steps": 1, "beta": 0, "step_size": 0.1}
        edge_weight = torch.tensor(weights, device=device)
        result = geometric_reweight(loss, edge_index, edge_weight=edge_weight, **options)
        assert result.tolist() == pytest.approx([0.5 - flux, 0.5 + flux])


def test_flow_edge_weight_overrides_stored_weights_for_one_call(backend, device):
    loss = LOSS.to(device)
    edge_index = EDGE_INDEX.to(device)
    weight = EDGE_WEIGHT.to(device)
    graph = Graph(edge_index, NUM_NODES, weight)
    edge_mask = weight > 0.4
    expected_stored = geometric_reweight(loss, edge_index.flip(1), edge_weight=weight.flip(0))
    assert_close(geometric_reweight(loss, graph), expected_stored)
    expected_masked = geometric_reweight(loss, edge_index[:, edge_mask])
    assert_close(geometric_reweight(loss, graph, edge_weight=edge_mask), expected_masked)
    assert_close(geometric_reweight(loss, pickle.loads(pickle.dumps(graph))), expected_stored)
    assert_close(geometric_reweight(loss, graph.edge_index), geometric_reweight(loss, edge_index))


def test_sample_edge_mask_drops_both_directions(device):
    edge_index = path(20_000)[0]
    self_loops = torch.zeros(2, 5, dtype=torch.long)
    graph = Graph(torch.cat([edge_index, edge_index.flip(0), self_loops], dim=1).to(device), 20_000)
    edge_mask = graph.sample_edge_mask(0.2, torch.Generator(device).manual_seed(0))
    forward, backward = edge_mask[:-5].view(2, -1)
    assert torch.equal(forward, backward)
    assert float(forward.float().mean()) == pytest.approx(0.8, abs=0.01)
    assert graph.sample_edge_mask(1).nonzero().flatten().tolist() == list(range(39_998, 40_003))


@pytest.mark.parametrize("inference_mode", [False, True])
def test_flow_detects_modified_edge_index(backend, inference_mode):
    with torch.inference_mode(inference_mode):
        edge_index = EDGE_INDEX.clone()
        original = geometric_reweight(LOSS, edge_index)
        for modify in (
            lambda: edge_index[1].copy_(EDGE_INDEX[1].flip(0)),
            lambda: edge_index.numpy()[0].fill(1),
        ):
            modify()
            actual = geometric_reweight(LOSS, edge_index)
            assert torch.equal(actual, geometric_reweight(LOSS, edge_index.clone()))
            assert not torch.allclose(actual, original)
        edge_index[0, 0] += 2**32
        with pytest.raises(IndexError):
            geometric_reweight(LOSS, edge_index)


def test_topology_is_cached_until_edge_index_is_freed():
    edge_index = EDGE_INDEX.clone()
    topology_ref = weakref.ref(get_topology(edge_index, NUM_NODES))
    assert get_topology(edge_index, NUM_NODES) is topology_ref()
    del edge_index
    gc.collect()
    assert topology_ref() is None


def test_graph_copies_its_arguments():
    edge_index = EDGE_INDEX.int()
    weight = EDGE_WEIGHT.clone()
    graph = Graph(edge_index, NUM_NODES, weight)
    edge_index.zero_()
    weight.zero_()
    assert_close(
        geometric_reweight(LOSS, graph),
        geometric_reweight(LOSS, EDGE_INDEX, edge_weight=EDGE_WEIGHT),
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("steps", [0, 10])
def test_flow_nonfinite_loss_makes_labeled_weights_nan(backend, device, value, steps):
    loss = LOSS.to(device, copy=True).index_fill(0, torch.tensor(3, device=device), value)
    weights = geometric_reweight(loss, EDGE_INDEX.to(device), mask=MASK.to(device), steps=steps)
    assert torch.equal(weights.isnan().cpu(), MASK)
    assert not weights.cpu()[~MASK].any()


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"loss": LOSS.mean()}, ValueError, "scalar.*reduction='none'"),
        ({"loss": LOSS.view(-1, 2)}, ValueError, r"shape \[30, 2\].*mean"),
        ({"loss": LOSS.long()}, TypeError, "loss has dtype torch.int64"),
        ({"loss": LOSS.numpy()}, TypeError, "loss is a ndarray"),
        ({"loss": LOSS.to("meta")}, ValueError, "loss is on meta but the graph is on cpu"),
        ({"loss": LOSS[:9], "num_nodes": 60}, ValueError, "9 entries.*60 nodes.*mask="),
        ({"loss": LOSS[:9]}, IndexError, "node 56, but the graph has 9 nodes.*mask="),
        ({"loss": LOSS[:9], "mask": MASK}, ValueError, "9 entries, but mask selects 20 of 60"),
        ({"loss": LOSS[:30], "mask": MASK}, ValueError, "30 entries, but mask selects 20 of 60"),
        ({"mask": MASK[:9], "num_nodes": 60}, ValueError, "mask has 9 entries"),
        ({"mask": MASK.view(-1, 2)}, ValueError, r"mask\[:, 0\]"),
        ({"mask": MASK.byte()}, TypeError, r"mask.bool\(\)"),
        ({"mask": MASK.long()}, ValueError, r"num_nodes.*mask.bool\(\)"),
        ({"mask": MASK.long(), "num_nodes": 60}, ValueError, r"repeats 0.*mask.bool\(\)"),
        ({"mask": MASK.long(), "loss": LOSS[MASK]}, ValueError, r"mask.bool\(\)"),
        ({"mask": torch.arange(60) + 1, "num_nodes": 60}, IndexError, "mask contains node 60"),
        ({"mask": torch.arange(60) - 1, "num_nodes": 60}, IndexError, "mask contains node -1"),
        (
            {"graph": EDGE_INDEX - 1},
            IndexError,
            "edge_index contains node -1, but the graph has 60",
        ),
        ({"graph": EDGE_INDEX + 2**40}, IndexError, "edge_index contains node 1099511627776"),
        ({"graph": EDGE_INDEX.t()}, ValueError, r"shape \[300, 2\].*\.t\(\)"),
        ({"graph": EDGE_INDEX.float()}, TypeError, "edge_index has dtype torch.float32"),
        ({"graph": EDGE_INDEX.tolist()}, TypeError, "graph is a list"),
        ({"graph": Data(num_nodes=60)}, TypeError, "no edges"),
        ({"graph": HeteroData()}, TypeError, "to_homogeneous"),
        ({"graph": torch.ones(60, 3).to_sparse()}, ValueError, "square"),
        ({"graph": Graph(EDGE_INDEX, 60), "num_nodes": 61}, ValueError, "61 but the graph has 60"),
        ({"edge_weight": EDGE_WEIGHT[:9]}, ValueError, r"shape \[9\].*300 columns"),
        ({"edge_weight": -EDGE_WEIGHT}, ValueError, "edge_weight is -0.99"),
        ({"edge_weight": EDGE_WEIGHT * torch.nan}, ValueError, "edge_weight is nan"),
        ({"edge_weight": EDGE_WEIGHT * 1e9}, ValueError, "edge_weight.*0 to 1,000,000"),
        ({"steps": -1}, ValueError, "steps is -1"),
        ({"steps": 2.5}, TypeError, "steps is 2.5"),
        ({"steps": 10**7}, ValueError, "0 to 1,000,000"),
        ({"beta": float("nan")}, ValueError, "beta is nan"),
        ({"beta": "0.1"}, TypeError, "beta is '0.1'"),
        ({"step_size": -0.1}, ValueError, "step_size is -0.1"),
        ({"step_size": 1e7}, ValueError, "step_size is 10000000"),
        ({"num_nodes": 10**10}, ValueError, "0 to 1,000,000,000"),
    ],
)
def test_flow_invalid_argument_raises(backend, overrides, error, message):
    with pytest.raises(error, match=message):
        geometric_reweight(**({"loss": LOSS, "graph": EDGE_INDEX} | overrides))


def test_graph_without_num_nodes_raises():
    with pytest.raises(ValueError, match="num_nodes is missing"):
        Graph(Data(edge_index=EDGE_INDEX))


def test_flow_unknown_backend_raises(monkeypatch):
    monkeypatch.setenv("TAR_EXT_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"'fast'.*auto, native, reference"):
        geometric_reweight(LOSS, EDGE_INDEX)
