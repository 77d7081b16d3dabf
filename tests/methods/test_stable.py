import copy
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from sample_graphs import power_law
from tar_ext import geometric_reweight, geometric_reweight_reference
from tar_ext.errors import InputError
from tar_ext.methods import StableLearning, biased_selection
from tar_ext.methods.stable_learning import compute_global_term
from tar_ext.models import GAT, GCN

EDGE_INDEX, NUM_NODES = power_law(60, 400)
EDGE_INDEX = EDGE_INDEX[:, EDGE_INDEX[0] != EDGE_INDEX[1]]
X = torch.randn(NUM_NODES, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Y = torch.arange(NUM_NODES) % 3
MASK = torch.arange(NUM_NODES) < 40
ENV_MASKS = biased_selection(Y > 0, [0.2, 0.5, 0.8], MASK, torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return GAT(5, 3, hidden=8, layers=2, heads=2, dropout=0, classifier=False, num_envs=4).double()


def compute_node_losses(model, env):
    return functional.cross_entropy(model(X, EDGE_INDEX, env=env)[MASK], Y[MASK], reduction="none")


def generate_losses(model, local_weight=1.0, global_weight=1.0, reweight=None):
    stable_learning = StableLearning(model, local_weight, global_weight)
    return stable_learning.updates(partial(compute_node_losses, model), MASK, ENV_MASKS, reweight)


def compute_backbone_loss(model, local_weight, global_weight=1.0):
    _, backbone_loss, _ = generate_losses(model, local_weight, global_weight)
    return backbone_loss


def compute_gradients(model, loss):
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    return dict(zip(parameters, gradients, strict=True))


def test_stable_learning_update_changes_only_its_parameters(model):
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.1)
    # The bias that precedes a batch norm is initially 0, and its gradient is 0.
    names = set(model.state_dict()) - {"convs.0.bias"}
    constructed_names = {name for name in names if "env_att" in name}
    for _ in range(2):  # in the second iteration, every parameter has momentum
        changed_names = []
        before = copy.deepcopy(model.state_dict())
        for loss in generate_losses(model):
            optimizer.zero_grad(set_to_none=False)
            loss.backward()
            optimizer.step()
            after = copy.deepcopy(model.state_dict())
            changed_names.append({name for name in names if not before[name].equal(after[name])})
            before = after
        assert changed_names == [constructed_names, names - constructed_names, constructed_names]
    assert model.norms[0].num_batches_tracked == 2
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("use_flow", [False, True])
def test_stable_learning_losses_match_paper(model, use_flow):
    def compute_risk(env, env_mask):
        losses = compute_node_losses(model, env)[env_mask[MASK]]
        if use_flow:
            return geometric_reweight_reference(losses, EDGE_INDEX, mask=env_mask) @ losses
        return losses.mean()

    def compute_attention(env):
        hidden, (_, first) = model.convs[0](X, EDGE_INDEX, env=env, return_attention_weights=True)
        hidden = model.norms[0](hidden).relu()
        _, (_, second) = model.convs[1](hidden, EDGE_INDEX, env=env, return_attention_weights=True)
        return first, second

    risks = torch.stack([compute_risk(env, mask) for env, mask in enumerate(ENV_MASKS, start=1)])
    local_term = sum(
        (observed - constructed).square().mean()
        for env in (1, 2, 3)
        for observed, constructed in zip(compute_attention(0), compute_attention(env), strict=True)
    )
    expected = [risks.sum(), compute_risk(0, MASK) + 2 * local_term + 3 * risks.std(), risks.std()]
    reweight = partial(geometric_reweight, graph=EDGE_INDEX) if use_flow else None
    assert_close(list(generate_losses(model, 2.0, 3.0, reweight)), expected)


def test_local_term_gradient_reaches_only_observed_attention(model):
    disabled = compute_gradients(model, compute_backbone_loss(model, local_weight=0.0))
    enabled = compute_gradients(model, compute_backbone_loss(model, local_weight=1.0))
    affected = {name for name in enabled if not disabled[name].allclose(enabled[name], atol=1e-12)}
    assert affected == {f"convs.{layer}.att_{end}" for layer in (0, 1) for end in ("src", "dst")}


def test_local_term_ignores_attention_dropout():
    model = GAT(5, 3, layers=1, classifier=False, num_envs=4).double()

    def compute_local_term(dropout):
        model.convs[0].dropout = dropout
        torch.manual_seed(0)
        disabled = compute_backbone_loss(model, local_weight=0.0)
        torch.manual_seed(0)
        return compute_backbone_loss(model, local_weight=1.0) - disabled

    expected = compute_local_term(dropout=0.0)
    assert expected > 0
    assert_close(compute_local_term(dropout=0.5), expected)


def test_global_term_gradient_reaches_backbone(model):
    disabled = compute_gradients(model, compute_backbone_loss(model, 0.0, global_weight=0.0))
    enabled = compute_gradients(model, compute_backbone_loss(model, 0.0, global_weight=1.0))
    assert not torch.allclose(disabled["convs.0.lin.weight"], enabled["convs.0.lin.weight"])


def test_global_term_gradient_is_zero_for_equal_risks():
    risks = torch.ones(3, requires_grad=True)
    compute_global_term(risks).backward()
    assert not risks.grad.any()


@pytest.mark.parametrize("active_envs", [[], [2], [1, 3]])
def test_stable_learning_skips_empty_environment(model, active_envs):
    env_masks = ENV_MASKS & torch.tensor([[env in active_envs] for env in (1, 2, 3)])
    risks = [
        compute_node_losses(model, env)[env_masks[env - 1][MASK]].mean() for env in active_envs
    ]
    observed_risk = compute_node_losses(model, 0).mean()
    if len(risks) == 0:
        expected = [observed_risk]
    elif len(risks) == 1:
        expected = [risks[0], observed_risk]
    else:
        std = torch.stack(risks).std()
        expected = [sum(risks), observed_risk + std, std]
    stable_learning = StableLearning(model, local_weight=0)
    actual = stable_learning.updates(partial(compute_node_losses, model), MASK, env_masks)
    assert_close(list(actual), expected)


@pytest.mark.parametrize("create_model", [GCN, partial(GAT, num_envs=2)], ids=["gcn", "gat"])
def test_stable_learning_too_few_attention_vectors_raises(create_model):
    with pytest.raises(InputError, match="num_envs of at least 3"):
        StableLearning(create_model(5, 3))


@pytest.mark.parametrize(
    ("node_losses", "env_masks", "message"),
    [
        (compute_node_losses, ENV_MASKS[:2], r"shape \[3, 60\]"),
        (compute_node_losses, ~ENV_MASKS, "outside mask"),
        (lambda model, env: compute_node_losses(model, env).mean(), ENV_MASKS, "reduction='none'"),
        (lambda model, env: compute_node_losses(model, env)[:7], ENV_MASKS, "returned 7 losses"),
        (lambda model, env: compute_node_losses(model, 0), ENV_MASKS, "env="),
    ],
)
def test_stable_learning_invalid_arguments_raises(model, node_losses, env_masks, message):
    with pytest.raises(InputError, match=message):
        list(StableLearning(model).updates(partial(node_losses, model), MASK, env_masks))
    assert all(parameter.requires_grad for parameter in model.parameters())
