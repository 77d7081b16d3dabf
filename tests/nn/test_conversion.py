"""`convert`, and stable learning on a converted model."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn import functional
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data

from sample_graphs import power_law
from tar_ext.experiments import Settings, run
from tar_ext.methods import Stable, StableLearning, biased_selection
from tar_ext.nn import EnvAttentionConv, GCNConv, convert

pytestmark = pytest.mark.requires_pyg_layers

EDGE_INDEX, NUM_NODES = power_law(40, 200)
GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(NUM_NODES, 5, generator=GENERATOR)
Y = torch.arange(NUM_NODES) % 2
MASK = torch.arange(NUM_NODES) < 30


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def train_step(model, optimizer, **arguments):
    optimizer.zero_grad()
    functional.cross_entropy(model(X, EDGE_INDEX, **arguments), Y).backward()
    optimizer.step()


def run_stable_iterations(model, compute_logits, optimizer=None):
    torch.manual_seed(1)
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.5)
    environments = biased_selection(Y == 1, [0.2, 0.8], MASK)

    def node_losses(env):
        return functional.cross_entropy(compute_logits(env), Y, reduction="none")

    for _ in range(2):
        for loss in StableLearning(model).updates(node_losses, MASK, environments):
            loss.backward()
            optimizer.step()


@pytest.mark.parametrize(
    ("model_class", "options", "argument", "fused_class"),
    [
        (pyg.GCN, {"jk": "cat", "improved": True}, "edge_weight", GCNConv),
        (pyg.GCN, {"cached": True}, "edge_weight", GCNConv),
        (pyg.GAT, {"heads": 2, "edge_dim": 1}, "edge_attr", EnvAttentionConv),
    ],
)
def test_convert_continues_training_with_same_optimizer(
    model_class, options, argument, fused_class
):
    model = model_class(5, 8, 2, 2, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    arguments = {argument: torch.rand(EDGE_INDEX.shape[1])}
    train_step(model, optimizer, **arguments)
    pyg_model, pyg_optimizer = copy.deepcopy((model, optimizer))
    parameters = list(model.parameters())
    assert convert(model) is model
    assert [type(conv) for conv in model.convs] == [fused_class] * 2
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    for _ in range(2):
        train_step(model, optimizer, **arguments)
        train_step(pyg_model, pyg_optimizer, **arguments)
    assert_close(model.state_dict(), pyg_model.state_dict())
    duplicate = pickle.loads(pickle.dumps(model))
    assert_close(duplicate(X, EDGE_INDEX, **arguments), pyg_model(X, EDGE_INDEX, **arguments))


def test_convert_retains_hooks_lazy_sizes_and_shared_layers():
    shared = pyg.GCNConv(4, 4)
    prune.l1_unstructured(shared.lin, "weight", 0.5)
    shared.register_forward_hook(lambda _, __, out: out.tanh())
    signature = "x, edge_index -> x"
    layers = [(pyg.GATConv(-1, 4), signature), (shared, signature), (shared, signature)]
    model = pyg.Sequential("x, edge_index", layers)
    convert(model[0])
    expected = model(X, EDGE_INDEX)
    convert(model)
    assert model[1] is model[2]
    assert type(model[1]) is GCNConv
    assert_close(model(X, EDGE_INDEX), expected)


def test_convert_skips_layers_that_it_cannot_reproduce():
    class NegatedConv(pyg.GCNConv):
        def message(self, x_j, edge_weight):
            return -super().message(x_j, edge_weight)

    hooked = pyg.GATConv(5, 3)
    hooked.register_message_forward_hook(lambda _, __, messages: -messages)
    patched = pyg.GCNConv(5, 3)
    patched.update = torch.neg
    layers = [NegatedConv(5, 3), pyg.GATv2Conv(5, 3), pyg.GCNConv(5, 3, aggr="max")]
    model = torch.nn.ModuleList([*layers, hooked, patched])
    expected_types = [type(layer) for layer in model]
    assert [type(layer) for layer in convert(model, num_envs=3)] == expected_types


def test_convert_with_environments_loads_pyg_checkpoint():
    trained = pyg.GAT(5, 8, 2, 2, heads=2)
    model = convert(pyg.GAT(5, 8, 2, 2, heads=2), num_envs=3)
    model.load_state_dict(trained.state_dict())
    assert_close(model(X, EDGE_INDEX), trained(X, EDGE_INDEX))
    assert_close(model.convs[0](X, EDGE_INDEX, env=2), trained.convs[0](X, EDGE_INDEX))


def test_convert_never_discards_environments():
    layer = EnvAttentionConv(5, 3, num_envs=3)
    vectors = layer.env_att_src
    assert convert(convert(layer), num_envs=3).env_att_src is vectors
    with pytest.raises(ValueError, match="already has 3"):
        convert(layer, num_envs=4)


def test_stable_learning_on_converted_model_matches_explicit_env():
    model = convert(pyg.GAT(5, 8, 2, 2, heads=2), num_envs=3)
    explicit = copy.deepcopy(model)

    def compute_explicit_logits(env):
        first, second = explicit.convs
        return second(first(X, EDGE_INDEX, env=env).relu(), EDGE_INDEX, env=env)

    run_stable_iterations(model, lambda _: model(X, EDGE_INDEX))
    run_stable_iterations(explicit, compute_explicit_logits)
    assert_close(model.state_dict(), explicit.state_dict())
    assert not torch.allclose(*model.convs[0].env_att_src)
    assert_close(model(X, EDGE_INDEX), compute_explicit_logits(0))


def test_stable_learning_with_optimizer_from_before_convert_raises():
    model = pyg.GAT(5, 8, 2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    convert(model, num_envs=3)
    with pytest.raises(ValueError, match="add_param_group"):
        run_stable_iterations(model, lambda _: model(X, EDGE_INDEX), optimizer)
    optimizer.add_param_group({"params": StableLearning(model).constructed_parameters})
    run_stable_iterations(model, lambda _: model(X, EDGE_INDEX), optimizer)
    assert not torch.allclose(*model.convs[0].env_att_src)


def test_stable_learning_with_checkpointing_and_implicit_env_raises():
    model = convert(pyg.GAT(5, 8, 2, 2), num_envs=3)
    with pytest.raises(RuntimeError, match="activation checkpointing"):
        run_stable_iterations(
            model, lambda _: checkpoint(model, X, EDGE_INDEX, use_reentrant=False)
        )


def test_trainer_runs_stable_learning_on_converted_model():
    index = torch.arange(NUM_NODES)
    masks = {"train_mask": MASK, "val_mask": ~MASK & (index < 35), "test_mask": index >= 35}
    data = Data(X, EDGE_INDEX, y=Y, **masks)
    models = []

    def create_model(num_envs):
        models.append(convert(pyg.GAT(5, 8, 2, 2), num_envs))
        return models[-1]

    run(data, Settings(Stable(), lambda: create_model(4), epochs=2), seeds=1)
    assert not torch.allclose(*models[-1].convs[0].env_att_src[:2])
    with pytest.raises(ValueError, match="with num_envs=4"):
        run(data, Settings(Stable(), lambda: create_model(3), epochs=2), seeds=1)
