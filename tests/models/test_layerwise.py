import pytest
import torch
from torch.testing import assert_close

from sample_graphs import power_law
from tar_ext import Graph
from tar_ext.models import MODELS, Backbone, predict_by_layers
from tar_ext.testing import generate_grid_graph, measure_peak_bytes

EDGE_INDEX, NUM_NODES = power_law(200, 1500)
CHUNK_SIZE = 40


@pytest.mark.parametrize(
    "edge_index", [EDGE_INDEX.flip(0), EDGE_INDEX], ids=["src_hubs", "dst_hubs"]
)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("classifier", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_predict_by_layers_matches_forward_with_bounded_chunks(
    device, name, classifier, weighted, edge_index
):
    torch.manual_seed(0)
    backbone = Backbone(name, hidden=70, layers=2, heads=2, classifier=classifier)
    model = backbone.build(70, 3, weighted=weighted).to(device)
    if name == "polynormer":
        model.set_progress(float(classifier))
    x = torch.randn(NUM_NODES, 70)
    original_x = x.clone()
    edge_weight = torch.randint(4, edge_index.shape[1:]) / 2 if weighted else None
    graph = Graph(edge_index, NUM_NODES, edge_weight)
    model(x.to(device), graph.to(device))  # updates the running statistics of batch norm
    expected = model.eval()(x.to(device), graph.to(device)).cpu()
    row_counts = []
    for module in model.modules():
        module.register_forward_pre_hook(lambda _, inputs: row_counts.append(len(inputs[0])))

    actual = predict_by_layers(model, x, graph, size=CHUNK_SIZE)

    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert max(row_counts) <= CHUNK_SIZE + torch.bincount(edge_index[1]).max()
    assert torch.equal(x, original_x)


@pytest.mark.parametrize(
    ("name", "matrix_count"), [("gcn", 1), ("sgc", 1), ("appnp", 1), ("gat", 2), ("polynormer", 4)]
)
def test_predict_by_layers_stores_documented_number_of_matrices(name, matrix_count):
    edge_index, num_nodes = generate_grid_graph(60)
    graph = Graph(edge_index, num_nodes)
    x = torch.randn(num_nodes, 4)
    model = Backbone(name, hidden=512, layers=2).build(4, 3)
    peak_bytes = measure_peak_bytes(lambda: predict_by_layers(model, x, graph, 250), x.device)
    assert peak_bytes / (4 * num_nodes * 512) < matrix_count + 0.7
