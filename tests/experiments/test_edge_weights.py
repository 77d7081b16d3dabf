from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.nn.models import GCN, GraphSAGE

from experiment_cases import SMALL_GCN
from sample_graphs import power_law
from tar_ext import Graph, geometric_reweight
from tar_ext.errors import InputError
from tar_ext.experiments import Neighbours, RandomWalks, Settings, hide_test_nodes, load_model, run
from tar_ext.experiments.node_trainer import NodeTrainer
from tar_ext.methods import ERM, TAR
from tar_ext.methods.baselines.eerm import toggle_edges
from tar_ext.models import MODELS


def compute_edge_weight(edge_index):
    return 0.5 + edge_index.sum(dim=0) % 5


@pytest.fixture(scope="module")
def weighted_task(task):
    data = task.data.clone()
    data.edge_weight = compute_edge_weight(data.edge_index)
    return replace(task, data=data)


@pytest.mark.parametrize("name", MODELS)
def test_backbone_treats_integer_weights_as_duplicate_edges(name):
    torch.manual_seed(0)
    edge_index, num_nodes = power_law(30, 100)
    edge_index = edge_index[:, edge_index[0] != edge_index[1]]
    edge_weight = torch.randint(4, edge_index.shape[1:])
    x = torch.randn(num_nodes, 5, requires_grad=True)
    model = replace(SMALL_GCN, name=name, heads=2).build(5, 3, weighted=True).eval()

    actual = model(x, Graph(edge_index, num_nodes, edge_weight.float()))
    expected = model(x, edge_index.repeat_interleave(edge_weight, dim=1))

    assert_close(actual, expected)
    assert_close(
        torch.autograd.grad(actual.square().sum(), x),
        torch.autograd.grad(expected.square().sum(), x),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("name", ["gcn", "gat"])
def test_run_evaluates_and_weights_losses_with_edge_weights(weighted_task, tmp_path, name):
    run(weighted_task, Settings(TAR(), replace(SMALL_GCN, name=name), epochs=2), folder=tmp_path)

    data = weighted_task.data
    graph = Graph(data.edge_index, data.num_nodes, data.edge_weight)
    checkpoint = torch.load(tmp_path / "seed-0/best.pt")
    model = load_model(tmp_path)
    assert_close(checkpoint["logits"], model(data.x, graph))
    unit_graph = graph.with_edge_weight(torch.ones_like(data.edge_weight))
    assert not torch.allclose(checkpoint["logits"], model(data.x, unit_graph), atol=1e-3)
    for unweighted_graph in (data.edge_index, Graph(data.edge_index, data.num_nodes)):
        with pytest.raises(InputError, match="trained with edge weights"):
            model(data.x, unweighted_graph)
    expected = geometric_reweight(checkpoint["node_losses"], graph, mask=data.train_mask)
    assert_close(checkpoint["weights"], expected, atol=1e-8, rtol=1e-5)


def test_inductive_training_graph_keeps_edge_weights(weighted_task):
    trainer = NodeTrainer(hide_test_nodes(weighted_task), Settings(), 0, torch.device("cpu"))
    graph = trainer.full_batch.graph
    n_id = (~weighted_task.data.test_mask).nonzero().squeeze(1)
    assert torch.equal(graph.edge_weight, compute_edge_weight(n_id[graph.edge_index]))


@pytest.mark.parametrize("sampler", [Neighbours(50), RandomWalks(50, coverage=2)], ids=str)
def test_sampler_multiplies_by_edge_weights(weighted_task, sampler):
    data = weighted_task.data

    def sample_subgraph(edge_weight):
        graph = Graph(data.edge_index, data.num_nodes, edge_weight)
        return next(sampler.create_loader(graph, data.train_mask, 0, 0, 1).sample_epoch(1))

    n_id, graph, _ = sample_subgraph(data.edge_weight)
    correction = sample_subgraph(None).graph.edge_weight
    expected = compute_edge_weight(n_id[graph.edge_index])
    assert_close(graph.edge_weight, expected if correction is None else expected * correction)


def test_toggle_edges_keeps_edge_weights():
    graph = Graph(torch.tensor([[0, 0, 1], [1, 1, 2]]), 3, torch.tensor([1.0, 4.0, 1.0]))
    edited = toggle_edges(graph, src=torch.tensor([[2], [2], [1]]))
    assert edited.edge_index.tolist() == [[2, 0, 2], [0, 1, 1]]
    assert edited.edge_weight.tolist() == [2.0, 5.0, 2.0]


def test_custom_module_receives_edge_weights(weighted_task, tmp_path):
    run(weighted_task, Settings(ERM(), lambda: GCN(4, 8, 2, 4), epochs=1), folder=tmp_path)
    data = weighted_task.data
    model = load_model(tmp_path, module=GCN(4, 8, 2, 4))
    expected = model(data.x, data.edge_index, edge_weight=data.edge_weight)
    assert_close(torch.load(tmp_path / "seed-0/best.pt")["logits"], expected)


def test_custom_module_that_discards_edge_weights_raises(weighted_task):
    with pytest.raises(InputError, match=r"GraphSAGE does not use them.*del data.edge_weight"):
        run(weighted_task, Settings(ERM(), lambda: GraphSAGE(4, 8, 2, 4), epochs=1))
