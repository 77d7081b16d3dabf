"""The layers on torch_sparse's `SparseTensor`, and on a stub of the methods that they call."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close

from sample_graphs import power_law
from tar_ext import Graph
from tar_ext.nn import EnvAttentionConv, GCNConv

NUM_NODES = 20
ADJ_T_INDEX = power_law(NUM_NODES, 100)[0].unique(dim=1)  # sorted by row, with self loops
EDGE_INDEX = ADJ_T_INDEX.flip(0)


class SparseTensorStub:
    def __init__(self, index, value=None):
        self.index = index
        self.value = value

    def sparse_sizes(self):
        return NUM_NODES, NUM_NODES

    def coo(self):
        return self.index[0], self.index[1], self.value

    def set_diag(self):
        loop_index = torch.arange(NUM_NODES).expand(2, -1)
        return SparseTensorStub(torch.cat([self.index, loop_index], dim=1).unique(dim=1))

    def set_value(self, value, layout):
        assert layout == "coo"
        return SparseTensorStub(self.index, value)


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("has_values", [False, True])
def test_gcn_conv_overwrites_diagonal_of_sparse_tensor(has_values):
    values = torch.rand(EDGE_INDEX.shape[1]) if has_values else None
    dense = torch.zeros(NUM_NODES, NUM_NODES)
    dense[*ADJ_T_INDEX] = values if has_values else 1
    assert dense.diagonal().any()
    scale = dense.fill_diagonal_(2).sum(dim=1).rsqrt()
    layer = GCNConv(5, 3, improved=True)
    x = torch.randn(NUM_NODES, 5)
    expected = (scale[:, None] * dense * scale) @ layer.lin(x)
    assert_close(layer(x, SparseTensorStub(ADJ_T_INDEX, values)), expected)


@pytest.mark.parametrize("add_self_loops", [False, True])
def test_attention_conv_reads_and_returns_sparse_tensor(add_self_loops):
    layer = EnvAttentionConv(5, 3, 2, add_self_loops=add_self_loops, edge_dim=4)
    x = torch.randn(NUM_NODES, 5)
    edge_attr = torch.randn(EDGE_INDEX.shape[1], 4)
    expected, ((src, dst), alpha) = layer(x, EDGE_INDEX, edge_attr, return_attention_weights=True)
    out, matrix = layer(x, SparseTensorStub(ADJ_T_INDEX, edge_attr), return_attention_weights=True)
    assert_close(out, expected)
    row, col, values = matrix.coo()
    zeros = torch.zeros(NUM_NODES, NUM_NODES, 2)
    assert_close(zeros.index_put((row, col), values), zeros.index_put((dst, src), alpha))


def test_graph_reads_sparse_tensor():
    graph = Graph(SparseTensorStub(ADJ_T_INDEX))
    assert graph.num_nodes == NUM_NODES
    assert_close(graph.edge_index.long(), EDGE_INDEX)


@pytest.mark.requires_pyg_layers
@pytest.mark.parametrize("add_self_loops", [False, True])
def test_layers_match_pyg_on_sparse_tensor(add_self_loops):
    torch_sparse = pytest.importorskip("torch_sparse")
    x = torch.randn(NUM_NODES, 5)
    values = torch.rand(EDGE_INDEX.shape[1])
    adj_t = torch_sparse.SparseTensor.from_edge_index(ADJ_T_INDEX, values, (NUM_NODES, NUM_NODES))
    for cached in (False, True):
        pyg_layer = pyg.GCNConv(5, 3, True, cached, add_self_loops)
        fused_layer = GCNConv(5, 3, True, cached, add_self_loops)
        fused_layer.load_state_dict(pyg_layer.state_dict())
        assert_close(fused_layer(x, adj_t), pyg_layer(x, adj_t))
    pyg_layer = pyg.GATConv(5, 3, 2, add_self_loops=add_self_loops)
    expected, expected_matrix = pyg_layer(x, adj_t, return_attention_weights=True)
    out, matrix = EnvAttentionConv.from_gat(pyg_layer)(x, adj_t, return_attention_weights=True)
    assert_close((out, matrix.coo()), (expected, expected_matrix.coo()))
