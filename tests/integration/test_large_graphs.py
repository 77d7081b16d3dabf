import pytest
import torch

from sample_graphs import stars
from tar_ext import Graph, geometric_reweight, geometric_reweight_reference
from tar_ext.nn import EnvAttentionConv
from tar_ext.testing import measure_peak_bytes

ABOVE_LIMIT = 1_000_000_001
EDGE = torch.tensor([[0], [1]])
ZERO = torch.zeros(1)
# Expanded views have the oversized shapes without allocating memory.
OVERSIZED_CALLS = {
    "graph_edges": lambda: Graph(EDGE.expand(2, ABOVE_LIMIT), 2),
    "graph_nodes": lambda: Graph(EDGE, ABOVE_LIMIT),
    "flow_edges": lambda: geometric_reweight(ZERO.expand(2), EDGE.expand(2, ABOVE_LIMIT)),
    "flow_losses": lambda: geometric_reweight(ZERO.expand(ABOVE_LIMIT), EDGE),
    "flow_mask": lambda: geometric_reweight(ZERO, EDGE, mask=ZERO.bool().expand(ABOVE_LIMIT)),
    "layer_edges": lambda: EnvAttentionConv(1, 1)(ZERO.expand(2, 1), EDGE.expand(2, ABOVE_LIMIT)),
    "layer_nodes": lambda: EnvAttentionConv(1, 1)(ZERO.expand(ABOVE_LIMIT, 1), EDGE),
}


@pytest.mark.parametrize("center_loss", [0.0, 9.0])
def test_flow_on_star_with_five_million_leaves_matches_reference(device, center_loss):
    edge_index, num_nodes = stars(5_000_000)
    loss = torch.empty(num_nodes).exponential_(generator=torch.Generator().manual_seed(0))
    loss[0] = center_loss
    graph = Graph(edge_index.to(device), num_nodes)
    actual = geometric_reweight(loss.to(device), graph, steps=3)
    expected = geometric_reweight_reference(loss.to(device), graph, steps=3)
    assert (actual.double() - expected).abs().sum() < 1e-5
    assert float(actual[0]) == pytest.approx(float(expected[0]), rel=1e-4)


@pytest.mark.parametrize("name", OVERSIZED_CALLS)
def test_input_above_size_limit_raises_before_allocating(name):
    def assert_call_raises():
        with pytest.raises(ValueError, match="1,000,000,000"):
            OVERSIZED_CALLS[name]()

    assert measure_peak_bytes(assert_call_raises, torch.device("cpu")) < 10_000
