"""`DiffusionReweighter` against its equations, and in its corner cases."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

from sample_graphs import power_law
from tar_ext import DiffusionReweighter, Graph
from tar_ext.methods import StableLearning, biased_selection
from tar_ext.methods.diffusion import reweighter as reweighter_module
from tar_ext.models import GAT

NUM_NODES = 120


def create_problem(seed=0):
    """A ring of 100 nodes, a component without labels, and a labeled isolated node."""
    generator = torch.Generator().manual_seed(seed)
    ring = torch.arange(100)
    unlabeled_path = torch.arange(100, 110)
    edge_index = torch.cat(
        [torch.stack([ring, ring.roll(1)]), torch.stack([unlabeled_path, unlabeled_path + 1])], 1
    )
    mask = torch.rand(NUM_NODES, generator=generator) < 0.6
    mask[100:] = False
    mask[-1] = True
    loss = torch.rand(NUM_NODES, generator=generator)
    loss[:30] += 2
    return edge_index, mask, loss


def get_transition_matrix(edge_index):
    adjacency = torch.eye(NUM_NODES, dtype=torch.float64)
    adjacency[edge_index[0], edge_index[1]] = 1
    adjacency[edge_index[1], edge_index[0]] = 1
    return adjacency / adjacency.sum(dim=1, keepdim=True)


def test_weights_match_documented_equations(backend, device):
    edge_index, mask, loss = create_problem()
    reweighter = DiffusionReweighter(edge_index, mask).to(device)
    transition = get_transition_matrix(edge_index)
    prior = (transition.matrix_power(4) @ mask.double())[mask] ** -0.5
    kernel = transition.matrix_power(reweighter_module.ASCENT_HOPS)[mask][:, mask]
    # The exact noise level, which the module estimates from random probes.
    exact_noise_std = (kernel - kernel.mean(dim=1, keepdim=True)).norm(dim=1)
    noise_std = 1 / reweighter.inverse_noise_std.cpu().double()
    torch.testing.assert_close(noise_std, exact_noise_std, rtol=0.4, atol=0)

    ascent = torch.zeros_like(prior)
    for step in range(30):
        step_loss = loss.roll(step // 10)[mask]
        z_score = kernel @ ((step_loss - step_loss.mean()) / step_loss.std(correction=0)).double()
        z_score = z_score / noise_std
        excess = (z_score.abs() - reweighter_module.Z_SCORE_THRESHOLD).clamp(0, 3)
        ascent = 0.95 * ascent + 0.04 * z_score.sign() * excess
        expected = prior * (ascent.exp() / ascent.exp().mean()).clamp(max=10)
        actual = reweighter(step_loss.to(device))
        torch.testing.assert_close(actual.cpu(), (expected / expected.sum()).float())


def test_ascent_raises_hard_region_and_ignores_outlier():
    nodes = torch.arange(2000)
    edge_index = torch.cat([torch.stack([nodes, nodes.roll(shift)]) for shift in range(1, 9)], 1)
    loss = torch.rand(2000, generator=torch.Generator().manual_seed(0))
    loss[:200] += 0.5
    loss[1000] += 2
    reweighter = DiffusionReweighter(edge_index, torch.ones(2000, dtype=torch.bool))
    for _ in range(60):
        relative_weights = 2000 * reweighter(loss)
    assert relative_weights[50:150].min() > 3
    assert relative_weights[1000] < 1


@given(seed=st.integers(0, 100), exponent=st.integers(-30, 30), offset=st.floats(0, 3))
def test_weights_are_invariant_to_loss_scale_and_offset(seed, exponent, offset):
    edge_index, mask, loss = create_problem(seed)
    original = DiffusionReweighter(edge_index, mask)
    scaled = DiffusionReweighter(edge_index, mask)
    for _ in range(3):
        torch.testing.assert_close(scaled((loss + offset) * 10.0**exponent), original(loss))


@pytest.mark.parametrize("value", [0.0, 0.1, 7e30])
def test_equal_losses_keep_coverage_weights(value):
    edge_index, mask, _ = create_problem()
    reweighter = DiffusionReweighter(edge_index, mask)
    expected = reweighter.weights.clone()
    torch.testing.assert_close(reweighter(torch.full((NUM_NODES,), value)), expected)
    assert not reweighter.ascent.any()


def test_single_labeled_node_gets_all_weight():
    edge_index, _, loss = create_problem()
    mask = torch.arange(NUM_NODES) == 5
    assert torch.equal(DiffusionReweighter(edge_index, mask)(loss), mask.float())


def test_graph_without_edges_has_uniform_coverage_and_finite_weights():
    _, mask, loss = create_problem()
    reweighter = DiffusionReweighter(torch.empty(2, 0, dtype=torch.long), mask)
    torch.testing.assert_close(reweighter.weights, mask / mask.sum())
    assert float(reweighter(loss).sum()) == pytest.approx(1)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_loss_skips_step(value):
    edge_index, mask, loss = create_problem()
    clean = DiffusionReweighter(edge_index, mask)
    interrupted = DiffusionReweighter(edge_index, mask)
    previous = clean(loss)
    interrupted(loss)
    assert torch.equal(interrupted(loss.index_fill(0, torch.tensor([119]), value)), previous)
    assert torch.equal(interrupted(loss.masked_fill(~mask, value)), clean(loss))


def test_graph_mask_and_loss_forms_give_same_weights():
    edge_index, mask, loss = create_problem()
    expected = DiffusionReweighter(edge_index, mask)(loss)
    size = (NUM_NODES, NUM_NODES)
    matrix = torch.sparse_coo_tensor(edge_index, torch.ones(edge_index.shape[1]), size)
    for graph in (
        Graph(edge_index, NUM_NODES),
        Data(edge_index=edge_index, num_nodes=NUM_NODES),
        EdgeIndex(edge_index),
        matrix.to_sparse_csr(),
        torch.cat([edge_index.flip(0), edge_index], dim=1).int(),
    ):
        torch.testing.assert_close(DiffusionReweighter(graph, mask)(loss), expected)
    index = mask.nonzero().squeeze(1).flip(0)
    by_index = DiffusionReweighter(edge_index, index, num_nodes=NUM_NODES)
    actual = by_index(loss[index, None].double().requires_grad_())
    torch.testing.assert_close(actual.float(), expected[index, None])
    assert actual.dtype == torch.float64
    assert not actual.requires_grad


def test_evaluation_mode_and_half_precision_keep_state():
    edge_index, mask, loss = create_problem()
    reweighter = DiffusionReweighter(edge_index, mask)
    expected = reweighter(loss)
    assert torch.equal(reweighter.half().eval()(loss.flip(0)), expected)


def test_minibatches_of_one_epoch_equal_one_full_batch_step():
    edge_index, mask, loss = create_problem()
    reweighter = DiffusionReweighter(edge_index, mask, refresh=3)
    prior = reweighter.weights.clone()
    for n_id in mask.nonzero().squeeze(1).tensor_split(3):
        expected = prior[n_id] * mask.sum() / len(n_id)
        torch.testing.assert_close(reweighter(loss[n_id], n_id=n_id), expected)
    torch.testing.assert_close(reweighter.weights, DiffusionReweighter(edge_index, mask)(loss))


@pytest.mark.parametrize("use_index_mask", [False, True])
def test_stable_learning_advances_state_once_per_iteration(use_index_mask):
    torch.manual_seed(0)
    edge_index, num_nodes = power_law(NUM_NODES, 400)
    x = torch.randn(num_nodes, 4)
    y = (x[:, 0] > 0).long()
    mask = torch.arange(num_nodes) < 80
    model = GAT(4, 2, hidden=8, layers=2, num_envs=3)
    losses_by_env = {}

    def compute_node_losses(env):
        logits = model(x, edge_index, env=env)
        losses_by_env[env] = functional.cross_entropy(logits, y, reduction="none")
        return losses_by_env[env]

    train_nodes = torch.arange(80).flip(0) if use_index_mask else mask
    reweighter = DiffusionReweighter(edge_index, train_nodes, num_nodes=num_nodes)
    environments = biased_selection(y == 1, (0.2, 0.8), mask)
    for loss in StableLearning(model).updates(compute_node_losses, mask, environments, reweighter):
        loss.backward()

    expected = DiffusionReweighter(edge_index, mask)(losses_by_env[0])
    torch.testing.assert_close(reweighter.weights, expected)
    subset_weights = reweighter(losses_by_env[1], mask=environments[0])
    expected = expected * environments[0]
    torch.testing.assert_close(subset_weights, expected / expected.sum())


def test_invalid_arguments_raise():
    edge_index, mask, loss = create_problem()
    create = partial(DiffusionReweighter, edge_index)
    for call, message in [
        (lambda: create(torch.zeros_like(mask)), "mask selects 0"),
        (lambda: create(mask.long(), num_nodes=NUM_NODES), r"pass mask.bool\(\)"),
        (lambda: create(torch.tensor([1, 2])), "num_nodes is missing"),
        (lambda: create(mask, coverage=2), "coverage is 2"),
        (lambda: DiffusionReweighter(Graph(edge_index, 200), mask), "mask has 120 entries"),
        (lambda: create(mask)(loss[:7]), "loss has 7 entries"),
        (lambda: create(mask)(loss.mean()), "reduction='none'"),
        (lambda: create(mask)(loss[:1], n_id=torch.tensor([105])), "outside mask"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
