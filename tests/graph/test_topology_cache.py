"""The cache from tensors to topologies: its hits, its misses and the lifetime of its entries."""

import copy
import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

from sample_graphs import power_law
from tar_ext import Graph, geometric_reweight
from tar_ext.graph import Topology, cache, get_topology
from tar_ext.graph.csr import get_csr
from tar_ext.methods import TAR
from tar_ext.nn import EnvAttentionConv, GCNConv, propagate

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

EDGE_INDEX, NUM_NODES = power_law(30, 150)
NUM_EDGES = EDGE_INDEX.shape[1]

CALLS = {
    "flow": lambda x, graph: geometric_reweight(x[:, 0].abs(), graph),
    "propagate": propagate,
    "gcn": lambda x, graph: GCNConv(4, 3)(x, graph),
    "attention": lambda x, graph: EnvAttentionConv(4, 3)(x, graph),
}


@pytest.fixture
def _disable_gc():
    """Makes a reference cycle count as a leak, because it would delay freeing GPU memory."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_tar_ignores_weights_of_graph_that_owns_edge_index():
    edge_index = torch.tensor([[0, 1, 2], [1, 2, 3]])
    graph = Graph(edge_index, 4, torch.tensor([50.0, 0.0, 50.0]))
    tar = TAR(feature_swap=0)
    losses = []
    for argument in (graph.edge_index, edge_index, graph):
        tar.extrapolate(torch.zeros(4, 1), argument)
        losses.append(float(tar.loss(torch.arange(4.0))))
    assert losses == pytest.approx([1.522, 1.522, 1.882], abs=1e-3)


@pytest.mark.parametrize("name", CALLS)
def test_graph_edge_index_carries_no_weights(name):
    graph = Graph(EDGE_INDEX, NUM_NODES, torch.arange(NUM_EDGES) % 3)
    x = torch.linspace(-2, 2, NUM_NODES * 4).view(NUM_NODES, 4)
    results = []
    for argument in (graph, graph.edge_index, EDGE_INDEX):
        torch.manual_seed(0)
        results.append(CALLS[name](x, argument))
    weighted, actual, expected = results
    assert_close(actual, expected, rtol=0, atol=0)
    assert not torch.allclose(weighted, expected)


def test_get_topology_shares_topology_of_graph():
    graph = Graph(EDGE_INDEX, NUM_NODES)
    masked = graph.with_edge_weight(torch.arange(NUM_EDGES) > 9)
    assert masked.topology is graph.topology
    assert get_topology(masked.edge_index, NUM_NODES) is graph.topology
    assert get_topology(Graph.from_topology(graph.topology).edge_index, NUM_NODES) is graph.topology


def test_get_topology_other_num_nodes_preserves_entry_of_graph():
    graph = Graph(EDGE_INDEX, NUM_NODES)
    larger = get_topology(graph.edge_index, NUM_NODES + 1)
    assert larger.num_nodes == NUM_NODES + 1
    assert get_topology(graph.edge_index, NUM_NODES + 1) is larger
    assert get_topology(graph.edge_index, NUM_NODES) is graph.topology


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_get_topology_detects_write_through_numpy(backend, dtype):
    edge_index = EDGE_INDEX.to(dtype, copy=True)
    original = get_topology(edge_index, NUM_NODES)
    assert get_topology(edge_index, NUM_NODES) is original
    edge_index.numpy()[1, -1] = NUM_NODES - 1
    assert get_topology(edge_index, NUM_NODES).edge_index[1, -1] == NUM_NODES - 1
    assert torch.equal(original.edge_index.long(), EDGE_INDEX)


def create_sparse_matrix():
    size = (NUM_NODES, NUM_NODES)
    return torch.sparse_coo_tensor(EDGE_INDEX, torch.ones(NUM_EDGES), size).to_sparse_csr()


@pytest.mark.usefixtures("_disable_gc")
@pytest.mark.parametrize(
    "create_graph",
    [
        EDGE_INDEX.clone,
        create_sparse_matrix,
        lambda: Graph(EDGE_INDEX, NUM_NODES, torch.ones(NUM_EDGES)),
        lambda: Graph(EDGE_INDEX, NUM_NODES).edge_index,
    ],
    ids=["edge_index", "sparse_matrix", "Graph", "Graph.edge_index"],
)
def test_cache_entry_is_freed_with_its_key(create_graph):
    layers = [GCNConv(4, 3), EnvAttentionConv(4, 3)]
    x = torch.ones(NUM_NODES, 4, requires_grad=True)
    num_entries = len(cache._TOPOLOGIES)
    graph = create_graph()
    geometric_reweight(x[:, 0], graph)
    for layer in layers:
        layer(x, graph).sum().backward()
    assert len(cache._TOPOLOGIES) == num_entries + 1
    topology = weakref.ref(cache._TOPOLOGIES[getattr(graph, "edge_index", graph)])
    del graph
    assert topology() is None
    assert len(cache._TOPOLOGIES) == num_entries


def test_temporary_edge_index_is_validated_once_for_both_passes(monkeypatch):
    created = []

    def create_topology(edge_index, num_nodes):
        created.append(num_nodes)
        return Topology(edge_index, num_nodes)

    monkeypatch.setattr(cache, "Topology", create_topology)
    EnvAttentionConv(4, 3)(torch.ones(NUM_NODES, 4), EDGE_INDEX.clone()).sum().backward()
    assert created == [NUM_NODES]


def test_layout_cached_in_inference_mode_supports_training():
    layer = GCNConv(4, 3)
    x = torch.ones(NUM_NODES, 4)
    with torch.inference_mode():
        graph = Graph(EDGE_INDEX, NUM_NODES)
        layer(x, graph)
    actual = torch.autograd.grad(layer(x, graph).sum(), layer.lin.weight)
    expected = torch.autograd.grad(layer(x, EDGE_INDEX.clone()).sum(), layer.lin.weight)
    assert_close(actual, expected)


def test_topology_copy_omits_layouts():
    topology = Topology(EDGE_INDEX, NUM_NODES)
    get_csr(topology, "dst")
    duplicate = copy.deepcopy(topology)
    assert torch.equal(duplicate.edge_index, topology.edge_index)
    assert not duplicate._layouts


def test_topology_too_many_nodes_raises():
    with pytest.raises(ValueError, match="num_nodes is 2147483648"):
        get_topology(EDGE_INDEX.clone(), 2**31)
