"""Propagation, self-training, logit adjustment and community DRO, against their definitions."""

import copy
from dataclasses import fields, replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.testing import assert_close

from tar_ext import Graph
from tar_ext.errors import InputError
from tar_ext.methods import (
    METHODS,
    Batch,
    CommunityDRO,
    LogitAdjustment,
    Propagation,
    SelfTraining,
)
from tar_ext.methods.diffusion.targets import WARMUP_STEPS
from tar_ext.models import Backbone

NUM_NODES = 32
CLIQUE_ID = torch.arange(NUM_NODES) // 8
ADJACENCY = (CLIQUE_ID.unsqueeze(1) == CLIQUE_ID).fill_diagonal_(False)
# The four cliques have 6, 4, 2 and 1 training nodes.
MASK = torch.arange(NUM_NODES) % 8 < torch.tensor([6, 4, 2, 1])[CLIQUE_ID]
Y = (torch.arange(NUM_NODES) % 4).clamp(max=2).masked_fill(~MASK, -1)
X = torch.randn(NUM_NODES, 3, generator=torch.Generator().manual_seed(0)) * 2
ENV_ID = torch.where(MASK, 0, -1)
BATCH = Batch(X, Graph(ADJACENCY.nonzero().t(), NUM_NODES), Y, MASK, ENV_ID, ENV_ID, num_classes=3)
NODE_LOSSES = cross_entropy(X, Y, reduction="none", ignore_index=-1)
MEAN_LOSS = NODE_LOSSES[MASK].mean()


class FeatureModel(nn.Module):
    """Returns its features as logits, and scales them in training mode."""

    def __init__(self, training_scale=1.0):
        super().__init__()
        self.training_scale = training_scale

    def forward(self, x, graph):
        return x * self.training_scale if self.training else x


def compute_loss(method, batch=BATCH, model=None):
    return next(method.losses(model or FeatureModel(), batch))


@pytest.mark.parametrize(("hops", "teleport"), [(1, 0.0), (4, 0.3), (30, 0.1)])
def test_propagation_matches_dense_iteration(hops, teleport):
    adjacency = torch.rand(NUM_NODES, NUM_NODES, generator=torch.Generator().manual_seed(1)) < 0.05
    batch = replace(BATCH, graph=Graph(adjacency.nonzero().t(), NUM_NODES))
    walk = (adjacency | adjacency.t()).fill_diagonal_(True).float()
    walk /= walk.sum(dim=1, keepdim=True)
    initial = X.softmax(dim=1)
    initial[MASK] = one_hot(Y[MASK]).float()
    expected = initial
    for _ in range(hops):
        expected = (1 - teleport) * walk @ expected + teleport * initial

    logits = Propagation(hops, teleport).postprocess_logits(X, batch)

    assert logits.isfinite().all()
    assert_close(logits.softmax(dim=1), expected)


@pytest.mark.parametrize("balance", [False, True])
def test_self_training_adds_loss_of_confident_predictions(balance):
    method = SelfTraining(threshold=0.7, weight=0.5, warmup_epochs=2, balance=balance)
    method.start(BATCH)
    model = FeatureModel(training_scale=3.0)
    supervised_loss = cross_entropy(3 * X[MASK], Y[MASK])
    assert_close(compute_loss(method, replace(BATCH, epoch=2), model), supervised_loss)

    confident_x = X[~MASK & (X.softmax(dim=1).amax(dim=1) >= 0.7)]
    assert 0 < len(confident_x) < (~MASK).sum()
    labels = confident_x.argmax(dim=1)
    class_weights = 1 / labels.bincount() if balance else None
    expected = supervised_loss + 0.5 * cross_entropy(3 * confident_x, labels, class_weights)
    assert_close(compute_loss(method, replace(BATCH, epoch=3), model), expected)
    assert model.training


def test_self_training_keeps_pseudo_labels_until_refresh_after_resume():
    method = SelfTraining(threshold=0.0, warmup_epochs=0)
    method.start(BATCH)
    compute_loss(method)
    resumed = replace(method)
    resumed.start(BATCH)
    resumed.state.load_state_dict(method.state.state_dict())
    for epoch, labels in [(10, X.argmax(dim=1)), (11, X.argmin(dim=1))]:
        expected = cross_entropy(-X[MASK], Y[MASK]) + cross_entropy(-X[~MASK], labels[~MASK])
        assert_close(compute_loss(resumed, replace(BATCH, x=-X, epoch=epoch)), expected)


@pytest.mark.parametrize("num_classes", [3, 4])
def test_logit_adjustment_matches_pairwise_margin_loss(num_classes):
    logits = torch.cat([X, X], dim=1)[:, :num_classes]
    batch = replace(BATCH, x=logits, num_classes=num_classes)
    method = LogitAdjustment(temperature=1.5)
    method.start(batch)
    counts = torch.tensor([max(1, Y.tolist().count(label)) for label in range(num_classes)])
    losses = [
        ((counts / counts[label]) ** 1.5 * (row - row[label]).exp()).sum().log()
        for row, label in zip(logits[MASK], Y[MASK], strict=True)
    ]
    assert_close(compute_loss(method, batch), torch.stack(losses).mean())


@pytest.mark.parametrize(
    ("min_size", "groups"), [(1, [[0], [1], [2], [3]]), (4, [[0], [1], [2, 3]])]
)
def test_community_dro_reweights_cliques(min_size, groups):
    method = CommunityDRO(rate=0.5, strength=0.75, min_size=min_size)
    method.start(BATCH)
    group_masks = [MASK & torch.isin(CLIQUE_ID, torch.tensor(group)) for group in groups]
    risks = torch.stack([NODE_LOSSES[mask].mean() for mask in group_masks])
    for step in (1, 2):
        robust_loss = (0.5 * step * risks).softmax(dim=0) @ risks
        assert_close(compute_loss(method), 0.75 * robust_loss + 0.25 * MEAN_LOSS)


@pytest.mark.parametrize(
    ("method", "option_name"),
    [
        (Propagation(hops=0), "hops"),
        (SelfTraining(weight=0.0, warmup_epochs=0), "weight"),
        (SelfTraining(threshold=1.0, warmup_epochs=0, balance=True), "balance"),
        (LogitAdjustment(temperature=0.0), "temperature"),
        (CommunityDRO(strength=0.0), "strength"),
        (CommunityDRO(min_size=30), "min_size"),
    ],
)
def test_method_reduces_to_erm_within_search_space(method, option_name):
    (option,) = [option for option in fields(method) if option.name == option_name]
    assert getattr(method, option_name) in option.metadata["choices"]
    method.start(BATCH)
    assert_close(compute_loss(method), MEAN_LOSS)
    assert torch.equal(method.postprocess_logits(X, BATCH), X)


@pytest.mark.parametrize(
    ("method_class", "option_name"),
    [(Propagation, "teleport"), (SelfTraining, "threshold"), (CommunityDRO, "strength")],
)
def test_fraction_above_one_raises(method_class, option_name):
    with pytest.raises(InputError, match=option_name):
        method_class(**{option_name: 1.5})


# Propagation reads the other nodes at inference, which a training loss cannot reveal.
@pytest.mark.parametrize("name", [name for name in METHODS if name != "propagation"])
def test_reads_unlabeled_nodes_matches_loss_dependence(name):
    """The unlabeled nodes are in other components, so no message passes to a training node."""
    mask = (CLIQUE_ID < 2) & MASK
    y = Y.masked_fill(~mask, -1)
    env_id = CLIQUE_ID.masked_fill(~mask, -1)
    num_steps = 1
    if name == "diffusion":  # its targets require homophilous labels, and start after a warm-up
        y = env_id
        num_steps = WARMUP_STEPS + 1
    options = {"feature_swap": 0.7, "warmup_epochs": 0, "threshold": 0.0, "round_epochs": 1}
    if name.startswith("stable"):
        del options["threshold"]
    option_names = {option.name for option in fields(METHODS[name])}
    original = METHODS[name](**{key: options[key] for key in option_names & options.keys()})

    def compute_losses(x):
        torch.manual_seed(0)
        batch = Batch(x, BATCH.graph, y, mask, env_id, env_id, 3, epoch=101, progress=0.9)
        method = copy.deepcopy(original)
        backbone = Backbone(method.default_model, hidden=8, layers=2, dropout=0.0)
        model = backbone.build(3, 3, method.num_envs(batch))
        for parent in list(model.modules()):
            for child_name, child in parent.named_children():
                if isinstance(child, nn.BatchNorm1d):  # its statistics include all nodes
                    setattr(parent, child_name, nn.Identity())
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)  # separates the attention vectors
        method.start(batch)
        method.attach(model, batch)
        return [loss.item() for _ in range(num_steps) for loss in method.losses(model, batch)]

    unlabeled_mask = (CLIQUE_ID >= 2).unsqueeze(1)
    offsets = [0, *(20 * torch.eye(3)), *(-20 * torch.eye(3))]
    distinct_losses = {tuple(compute_losses(X + unlabeled_mask * offset)) for offset in offsets}
    assert (len(distinct_losses) > 1) == original.reads_unlabeled_nodes


@pytest.mark.parametrize("name", METHODS)
def test_reads_unlabeled_nodes_is_documented(name):
    manual = (Path(__file__).parents[2] / "docs/methods.md").read_text()
    rows = [line.split("|") for line in manual.splitlines() if line.startswith("|")]
    header = next(row for row in rows if " Reads unlabeled nodes " in row)
    row = next(row for row in rows if len(row) == len(header) and f"`{name}`" in row[1])
    cell = row[header.index(" Reads unlabeled nodes ")]
    assert (cell.strip() == "yes") == METHODS[name].reads_unlabeled_nodes
