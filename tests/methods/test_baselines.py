"""Compares each baseline's loss with an independent implementation of its definition."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import optimize, spatial, stats
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch_geometric.nn import dense_mincut_pool
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_dense_adj

from sample_graphs import power_law
from tar_ext import Graph, methods
from tar_ext.datasets.edges import symmetrize_edges
from tar_ext.errors import InputError, InsufficientMemoryError
from tar_ext.methods import Batch
from tar_ext.methods.baselines import cit, debiasing, eerm, srgnn
from tar_ext.models import GCN

NUM_NODES = 40
HIDDEN_CHANNELS = 6
EDGE_INDEX = symmetrize_edges(*power_law(NUM_NODES, 150))
GRAPH = Graph(EDGE_INDEX, NUM_NODES)
NORMALIZED_EDGE_INDEX, EDGE_NORM = gcn_norm(EDGE_INDEX.long(), num_nodes=NUM_NODES)
ADJACENCY = to_dense_adj(NORMALIZED_EDGE_INDEX, edge_attr=EDGE_NORM)[0]
MASK = torch.arange(NUM_NODES) < 30
Y = (torch.arange(NUM_NODES) % 3).masked_fill(~MASK, -1)
ENV_ID = (torch.arange(NUM_NODES) % 4).masked_fill(~MASK, -1)
ENV_MASKS = [env == ENV_ID for env in range(4)]
X = torch.randn(NUM_NODES, 5, generator=torch.Generator().manual_seed(0))
BATCH = Batch(X, GRAPH, Y, MASK, ENV_ID, ENV_ID, num_classes=3)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return GCN(5, 3, hidden=HIDDEN_CHANNELS, layers=2, dropout=0).eval()


def compute_first_loss(method, model, batch=BATCH):
    method.start(batch)
    method.attach(model, batch)
    return next(method.losses(model, batch))


def compute_node_losses(model):
    return cross_entropy(model(X, GRAPH)[MASK], Y[MASK], reduction="none")


def compute_risk(model, mask=MASK, scale=1):
    return cross_entropy(scale * model(X, GRAPH)[mask], Y[mask])


def compute_first_layer(model):
    return model.norms[0](model.convs[0](X, GRAPH)).relu()


def compute_hidden(model):
    return model.norms[1](model.convs[1](compute_first_layer(model), GRAPH))


def compute_gradient(loss, parameter):
    return torch.autograd.grad(loss, parameter, retain_graph=True)


def assert_same_gradients(model, actual, expected):
    parameters = list(model.parameters())
    assert_close(compute_gradient(actual, parameters), compute_gradient(expected, parameters))


def get_edge_set(graph):
    return set(map(tuple, graph.edge_index.t().tolist()))


def test_irm_penalizes_gradient_with_respect_to_logit_scale(model):
    scale = torch.ones((), requires_grad=True)
    gradients = [
        torch.autograd.grad(compute_risk(model, mask, scale), scale, create_graph=True)[0]
        for mask in ENV_MASKS
    ]
    expected = compute_risk(model) + 7 * torch.stack(gradients).square().mean()
    assert_same_gradients(model, compute_first_loss(methods.IRM(7.0), model), expected)


def test_vrex_penalizes_risk_variance(model):
    risks = torch.stack([compute_risk(model, mask) for mask in ENV_MASKS])
    expected = compute_risk(model) + 7 * risks.var()
    assert_same_gradients(model, compute_first_loss(methods.VREx(7.0), model), expected)


def test_vrex_single_environment_raises():
    with pytest.raises(InputError, match="at least 2 training environments, but env_id has 1"):
        methods.VREx().start(replace(BATCH, env_id=MASK.long() - 1))


@pytest.mark.parametrize("memory", [True, False])
def test_groupdro_updates_weights_multiplicatively(model, memory):
    method = methods.GroupDRO(rate=2.0, memory=memory)
    method.start(BATCH)
    weights = torch.ones(4)
    for _ in range(3):
        risks = torch.stack([compute_risk(model, mask) for mask in ENV_MASKS])
        weights = (weights if memory else 1) * (2 * risks.detach()).exp()
        expected = weights / weights.sum() @ risks
        assert_same_gradients(model, next(method.losses(model, BATCH)), expected)


def test_kl_dro_minimizes_log_mean_exp(model):
    expected = 0.3 * (compute_node_losses(model) / 0.3).exp().mean().log()
    assert_same_gradients(model, compute_first_loss(methods.KLDRO(0.3), model), expected)


def test_coral_penalizes_covariance_differences(model):
    hidden = compute_hidden(model).detach()
    covariances = [np.cov(hidden[mask].numpy().T) for mask in ENV_MASKS]
    distances = [((first - second) ** 2).sum() for first, second in combinations(covariances, 2)]
    expected = 1e4 * np.mean(distances) / (4 * HIDDEN_CHANNELS**2)
    penalty = compute_first_loss(methods.Coral(1e4), model) - compute_risk(model)
    assert penalty.item() == pytest.approx(expected, rel=1e-4)


def test_dann_reverses_gradient_only_for_backbone(model):
    method = methods.DANN(0.5)
    loss = compute_first_loss(method, model, replace(BATCH, progress=0.1))
    critic = method.state["critic"]
    critic_loss = 0.5 * cross_entropy(critic(compute_hidden(model)[MASK]), ENV_ID[MASK])
    reversal_scale = 2 / (1 + np.exp(-10 * 0.1)) - 1
    assert_same_gradients(critic, loss, critic_loss)
    assert_same_gradients(model, loss, compute_risk(model) - reversal_scale * critic_loss)


def assert_solves_kernel_mean_matching(weights, train, reference, y):
    def compute_kernel(first, second):
        squared_distance = spatial.distance.cdist(first, second, "sqeuclidean")
        return np.mean([np.exp(-gamma * squared_distance) for gamma in (1, 0.1, 0.001)], axis=0)

    gram = compute_kernel(train, train)
    linear_term = len(train) / len(reference) * compute_kernel(train, reference).sum(axis=1)

    def compute_objective(weights):
        return weights @ gram @ weights / 2 - linear_term @ weights

    one_hot = np.eye(3)[y.numpy()].T
    class_counts = one_hot.sum(axis=1)
    uniform = np.ones(len(train))
    optimum = optimize.minimize(
        compute_objective,
        uniform,
        jac=lambda weights: gram @ weights - linear_term,
        bounds=[(0.2, None)] * len(train),
        constraints=optimize.LinearConstraint(one_hot, class_counts, class_counts),
        tol=1e-12,
    ).fun
    weights = weights.double().numpy()
    assert weights.min() >= 0.2 - 1e-6
    assert one_hot @ weights == pytest.approx(class_counts, rel=1e-5)
    tolerance = min(1e-3, 0.01 * (compute_objective(uniform) - optimum))
    assert compute_objective(weights) == pytest.approx(optimum, abs=tolerance)


def test_srgnn_kernel_mean_matching_reaches_optimum():
    train = X[:18, :2].double()
    reference = X[18:, :2].double() + 1
    weights = srgnn.match_kernel_means(train, reference, Y[:18])
    assert_solves_kernel_mean_matching(weights, train.numpy(), reference.numpy(), Y[:18])
    assert weights.min() == pytest.approx(0.2)


def test_srgnn_loss_is_weighted_risk_plus_moment_discrepancy(model):
    method = methods.SRGNN(strength=3.0)
    loss = compute_first_loss(method, model)
    reference_index = method.state.reference_index
    assert len(reference_index.unique()) == 30
    assert not MASK[reference_index].all()

    pagerank = 0.01 * np.linalg.inv(np.eye(NUM_NODES) - 0.99 * ADJACENCY.double().numpy())
    weights = method.weights[MASK]
    assert_solves_kernel_mean_matching(
        30 * weights, pagerank[:30], pagerank[reference_index.numpy()], Y[MASK]
    )
    hidden = compute_hidden(model).detach()
    train, reference = hidden[MASK].numpy(), hidden[reference_index].numpy()
    discrepancy = np.linalg.norm(train.mean(axis=0) - reference.mean(axis=0))
    for order in range(2, 6):
        discrepancy += np.linalg.norm(stats.moment(train, order) - stats.moment(reference, order))
    expected = (weights @ compute_node_losses(model)).item() + 3 * discrepancy
    assert loss.item() == pytest.approx(expected, rel=1e-5)


def test_eerm_toggles_edges_and_rewards_editors_with_variance(model, monkeypatch):
    calls = []
    toggle_edges = eerm.toggle_edges

    def record_toggle_edges(graph, src):
        edited_graph = toggle_edges(graph, src)
        calls.append((src, edited_graph))
        return edited_graph

    monkeypatch.setattr(eerm, "toggle_edges", record_toggle_edges)
    method = methods.EERM(mean_weight=2.0, edits=2)
    loss = compute_first_loss(method, model)
    logits = method.state.logits
    log_prob = 0
    for editor, (edited_src, graph) in enumerate(calls):
        edits = {(src, dst) for dst, row in enumerate(edited_src.tolist()) for src in row}
        assert len(edits) == 2 * NUM_NODES
        assert get_edge_set(graph) == get_edge_set(GRAPH) ^ edits
        log_prob += sum(logits[editor, dst].softmax(0)[src].log() for src, dst in edits)
    risks = torch.stack([cross_entropy(model(X, graph)[MASK], Y[MASK]) for _, graph in calls])
    expected = compute_gradient(-risks.var().detach() * log_prob, logits)
    assert_close(compute_gradient(loss, logits), expected, atol=1e-10, rtol=1e-4)
    assert_same_gradients(model, loss, risks.var() + 2 * risks.mean())


@pytest.mark.parametrize("method_class", [methods.EERM, methods.SRGNN])
def test_dense_method_with_insufficient_memory_raises(method_class):
    num_nodes = 3_000_000
    mask = torch.ones(num_nodes, dtype=torch.bool)
    batch = replace(BATCH, graph=Graph(EDGE_INDEX, num_nodes), mask=mask)
    with pytest.raises(InsufficientMemoryError, match=r"needs about [\d,.]+ GB"):
        method_class().start(batch)


def test_flood_bootstraps_from_moving_average(model):
    method = methods.Flood(drop=0.0, bootstrap_weight=0.5)
    loss = compute_first_loss(method, model)
    hidden = compute_hidden(model)
    similarity = torch.cosine_similarity(method.state["predictor"](hidden), hidden.detach())
    assert_same_gradients(model, loss, compute_risk(model) + 0.5 * (2 - 2 * similarity).mean())

    initial_bias = model.classifier.bias.detach().clone()
    model.classifier.bias.data += 1
    next(method.losses(model, BATCH))
    assert_close(method.state["target"].classifier.bias, initial_bias + 0.01)


@pytest.mark.parametrize(("epoch", "is_transfer_epoch"), [(2, False), (3, True)])
def test_cit_loss_adds_pyg_mincut_losses_and_transfers_periodically(
    model, epoch, is_transfer_epoch
):
    method = methods.CIT(clusters=4, share=0.5, every=3)
    method.attach(model, BATCH)
    torch.manual_seed(1)
    loss = next(method.losses(model, replace(BATCH, epoch=epoch)))

    hidden = compute_first_layer(model)
    scores = method.state["assign"](hidden)
    _, _, cut_loss, orthogonality_loss = dense_mincut_pool(hidden, ADJACENCY, scores)
    if is_transfer_epoch:
        torch.manual_seed(1)
        hidden = cit.transfer_nodes(hidden, scores.softmax(dim=1), 0.5)
    logits = model.classifier(model.norms[1](model.convs[1](hidden, GRAPH)))
    risk = cross_entropy(logits[MASK], Y[MASK])
    expected = 0.5 * risk + 0.3 * cut_loss + 0.2 * orthogonality_loss
    assert_close(loss, expected)
    assert_same_gradients(model, loss, expected)
    assert_same_gradients(method.state, loss, expected)


def test_cit_transfer_applies_other_cluster_mean_and_std(monkeypatch):
    monkeypatch.setattr(torch, "randn", torch.zeros)
    hidden = torch.cat([X[:20], 10 + 3 * X[20:]]).double()
    assignment = torch.eye(2).double().repeat_interleave(20, dim=0)
    transferred = cit.transfer_nodes(hidden, assignment, 1.0)
    assert_close(torch.std_mean(transferred[:20], dim=0), torch.std_mean(hidden[20:], dim=0))
    assert (cit.transfer_nodes(hidden, assignment, 0.25) != hidden).any(dim=1).sum() == 10


def test_gnm_inverse_propensity_weights_match_worked_example():
    labels = torch.tensor([0, 0, 0, 1, 1, 1, 1, 1])
    mask = torch.tensor([1, 1, 0, 1, 0, 0, 0, 0]).bool()
    weights = debiasing.compute_inverse_propensity_weights(labels, mask)
    assert (16 * weights).tolist() == [3, 3, 0, 10, 0, 0, 0, 0]


def test_gnm_weights_classes_by_imputed_frequency():
    # Each class has 10 labeled nodes. The features reveal that 8 unlabeled nodes are in class 0
    # and 2 are in class 1, so the classes have 18, 12 and 10 of the 40 nodes.
    labels = torch.cat([Y[MASK], torch.tensor([0] * 8 + [1] * 2)])
    no_edges = Graph(EDGE_INDEX[:, :0], NUM_NODES)
    batch = replace(BATCH, x=10 * torch.eye(3)[labels], graph=no_edges)
    torch.manual_seed(0)
    model = GCN(3, 3, hidden=16, layers=1, dropout=0).eval()
    initial_losses = batch.node_losses(model)

    method = methods.GNM(rounds=2, round_epochs=60)
    loss = compute_first_loss(method, model, batch)

    expected_weights = (torch.tensor([18, 12, 10]) / 40 / 10)[labels] * MASK
    assert_close(method.weights, expected_weights)
    assert_close(loss, expected_weights @ initial_losses)
    assert torch.equal(batch.node_losses(model), initial_losses)


def test_gat_dvd_alternates_between_model_and_weights(model):
    method = methods.GATDVD(size_weight=0.3, mean_weight=0.7)
    method.start(BATCH)
    method.state.roots.data.uniform_(0.5, 1.5)
    model_loss, weight_loss = method.losses(model, BATCH)
    weights = method.state.roots.detach().square()
    assert_same_gradients(model, model_loss, (weights * compute_node_losses(model)).mean())

    channels = compute_hidden(model)[MASK].detach().t()
    importance = model.classifier.weight.detach().var(dim=0)
    importance /= importance.sum()

    def compute_covariance(i, j):
        second_moment = (weights * channels[i] * channels[j]).mean()
        return second_moment - (weights * channels[i]).mean() * (weights * channels[j]).mean()

    expected = 0.3 * weights.square().mean() + 0.7 * (weights.mean() - 1) ** 2
    for i in range(HIDDEN_CHANNELS):
        others = [j for j in range(HIDDEN_CHANNELS) if j != i]
        expected += sum(importance[j] * compute_covariance(i, j).abs() for j in others) ** 2
    assert_close(weight_loss.detach(), expected)
    weight_loss.backward()
    assert all(parameter.grad is None for parameter in model.parameters())
