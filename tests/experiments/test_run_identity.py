"""A stored result is returned for the code that produced it, and for no other."""

import copy
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric import nn as pyg_nn

from experiment_cases import SMALL_GCN
from tar_ext.errors import InputError
from tar_ext.experiments import Settings, compare, run
from tar_ext.experiments.fingerprint import compute_method_fingerprint, compute_model_fingerprint
from tar_ext.experiments.identity import get_default_directory
from tar_ext.experiments.trainer import Trainer
from tar_ext.methods import ERM, METHODS, TAR

HELPER_SOURCE = """
OFFSET = 0.0

def shift(values):
    return values + OFFSET
"""
USER_SOURCE = """
import functools
from argparse import Namespace
from dataclasses import dataclass

import torch
from torch import nn

import user_helpers
from tar_ext.methods import Method

CONFIG = {"power": 2}
args = Namespace(scale=1.0, seeds=1)
loss_log = []
call_count = 0

@functools.cache
def get_margin():
    return 0.25

@torch.enable_grad()
def transform(losses, floor=0.5):
    return user_helpers.shift(losses.clamp(min=floor) ** CONFIG["power"]) + get_margin()

class Base(Method):
    coefficient = 3

    @property
    def factor(self):
        return self.coefficient * args.scale

@dataclass
class Custom(Base):
    def losses(self, model, batch):
        global call_count
        call_count += 1
        loss_log.append(batch.epoch)
        yield self.factor * batch.shares() @ transform(batch.node_losses(model))  # comment

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.activation = torch.relu
        self.rate = 0.1
        self.linear.register_forward_hook(lambda module, inputs, out: out * 7)
        nn.init.normal_(self.linear.bias, std=0.01)

    def forward(self, x, edge_index):
        from user_helpers import shift
        return shift(self.linear(self.activation(x - 1))) * self.rate
"""


@pytest.fixture
def load_user_code(monkeypatch):
    """Imports the sources above, with `old` replaced by `new`."""

    def load_modules(old="", new=""):
        assert old in HELPER_SOURCE + USER_SOURCE
        for name, source in (("user_helpers", HELPER_SOURCE), ("user_code", USER_SOURCE)):
            module = ModuleType(name)
            monkeypatch.setitem(sys.modules, name, module)
            exec(source.replace(old, new), vars(module))
        return module

    return load_modules


@pytest.mark.parametrize(
    ("old", "new", "expected_changes"),
    [
        ("# comment", "# other\n\n", set()),
        ("seeds=1", "seeds=5", set()),
        ("yield self.factor *", "yield self.factor +", {"method"}),
        ("floor=0.5", "floor=0.6", {"method"}),
        ("clamp(min", "clamp(max", {"method"}),
        ("return 0.25", "return 0.75", {"method"}),
        ('"power": 2', '"power": 3', {"method"}),
        ("scale=1.0", "scale=2.0", {"method"}),
        ("coefficient = 3", "coefficient = 4", {"method"}),
        ("coefficient * args", "coefficient / args", {"method"}),
        ("OFFSET = 0.0", "OFFSET = 1.0", {"method", "model"}),
        ("torch.relu", "torch.tanh", {"model"}),
        ("rate = 0.1", "rate = 0.2", {"model"}),
        ("out * 7", "out * 8", {"model"}),
        ("std=0.01", "std=0.02", {"model"}),
        ("x - 1", "x + 1", {"model"}),
    ],
)
def test_fingerprints_change_with_behavior_only(load_user_code, old, new, expected_changes):
    def compute_fingerprints(module):
        return {
            "method": compute_method_fingerprint(module.Custom()),
            "model": compute_model_fingerprint(module.Net),
        }

    original = compute_fingerprints(load_user_code())
    edited = compute_fingerprints(load_user_code(old, new))
    assert {name for name in original if edited[name] != original[name]} == expected_changes


@pytest.mark.requires_pyg_layers
def test_model_fingerprint_distinguishes_pyg_arguments_and_is_repeatable():
    def create_sequential(aggr):
        layers = [(pyg_nn.SAGEConv(-1, 4, aggr), "x, edge_index -> x"), nn.ReLU()]
        return pyg_nn.Sequential("x, edge_index", layers)

    factories = [
        lambda: pyg_nn.GraphSAGE(4, 8, 2, 4),
        lambda: pyg_nn.GraphSAGE(4, 16, 2, 4),
        lambda: pyg_nn.GraphSAGE(4, 8, 2, 4, act="tanh"),
        lambda: pyg_nn.GraphSAGE(4, 8, 2, 4, dropout=0.5),
        lambda: pyg_nn.GraphSAGE(4, 8, 2, 4, normalize=True),
        lambda: pyg_nn.GATConv(4, 4),
        lambda: pyg_nn.GATConv(4, 4, negative_slope=0.1),
        lambda: create_sequential("mean"),
        lambda: create_sequential("max"),
        lambda: torch.compile(nn.LeakyReLU(0.1)),
        lambda: torch.compile(nn.LeakyReLU(0.2)),
    ]
    fingerprints = [compute_model_fingerprint(factory) for factory in factories]
    assert len(set(fingerprints)) == len(factories)
    assert [compute_model_fingerprint(factory) for factory in factories] == fingerprints


def test_model_fingerprint_covers_code_of_unseeded_initialization():
    def make_factory(scale):
        def create_module():
            values = scale * np.random.default_rng().normal(size=(2, 2))
            return nn.Embedding.from_pretrained(torch.tensor(values))

        return create_module

    first, second, third = (compute_model_fingerprint(make_factory(scale)) for scale in (1, 1, 2))
    assert first == second != third


def test_built_in_method_has_fingerprint_only_if_patched(monkeypatch):
    assert {compute_method_fingerprint(method()) for method in METHODS.values()} == {None}
    monkeypatch.setattr(TAR, "losses", lambda self, model, batch: iter([]))
    assert compute_method_fingerprint(TAR()) is not None


def test_run_reuses_unchanged_code_and_rejects_edited_code(task, tmp_path, load_user_code):
    def train(module):
        return run(task, Settings(module.Custom(), module.Net, epochs=2), folder=tmp_path)

    module = load_user_code()
    expected = train(module)
    assert train(module) == expected
    assert train(load_user_code()) == expected
    with pytest.raises(FileExistsError, match=r"holds another run .*custom method have changed"):
        train(load_user_code("floor=0.5", "floor=5.0"))
    with pytest.raises(FileExistsError, match=r"holds another run .*custom model have changed"):
        train(load_user_code("torch.relu", "torch.tanh"))


def test_compare_retrains_edited_method(task, tmp_path, load_user_code):
    def get_summary(module, directory):
        candidates = [Settings(module.Custom(), SMALL_GCN, epochs=10, lr=0.1)]
        report = compare(task, candidates, trials=1, seeds=1, folder=directory)
        return report["methods"]["custom"]["summary"]["scores"]

    original = get_summary(load_user_code(), tmp_path)
    edited_module = load_user_code("coefficient = 3", "coefficient = -3")
    assert original != get_summary(edited_module, tmp_path) == get_summary(edited_module, None)


@pytest.mark.parametrize("stored_file", ["result.json", "progress.pt"])
def test_format_1_run_accepts_only_code_that_reproduces_it(
    task, tmp_path, load_user_code, stored_file
):
    def train(module, **options):
        return run(task, Settings(ERM(), module.Net, epochs=2), folder=tmp_path, **options)

    if stored_file == "progress.pt":
        with pytest.raises(TimeoutError):
            train(load_user_code(), deadline=0)
    else:
        train(load_user_code())
    config = json.loads((tmp_path / "run.json").read_text())
    del config["task_type"]
    fingerprints = config.pop("fingerprints")
    config["machine"]["gpus"] = []
    (tmp_path / "run.json").write_text(json.dumps(config | {"format": 1}))

    with pytest.raises(FileExistsError, match=r"holds another run .*first loss"):
        train(load_user_code("rate = 0.1", "rate = 2.0"))
    assert train(load_user_code())["fingerprints"] == fingerprints
    assert json.loads((tmp_path / "run.json").read_text())["fingerprints"] == fingerprints


def test_default_directory_finds_format_1_run_with_its_defaults(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = Settings(TAR(), replace(SMALL_GCN, hidden=4, layers=2))
    fixture = Path(__file__).parents[1] / "fixtures/format_1/node_tar_interrupted/run.json"
    config = json.loads(fixture.read_text()) | {"data": task.describe()}
    config["settings"]["epochs"] = 200
    directory = Path("runs/cbas-concept-tar-gcn-01234567")
    directory.mkdir(parents=True)
    (directory / "run.json").write_text(json.dumps(config))

    assert get_default_directory(task, settings) == directory
    assert get_default_directory(task, replace(settings, lr=0.5)) != directory
    with pytest.warns(UserWarning, match="earlier version"):
        report = run(task, settings, folder=directory)
    assert len(report["seeds"][0]["history"]["loss"]) == 200
    assert report["settings"]["method"]["donors"] == "all"
    shutil.rmtree(directory)
    assert get_default_directory(task, settings) != directory


class Wrapper(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.head = nn.Linear(4, 4)

    def forward(self, x, edge_index):
        return self.head(self.layer(x))


@pytest.mark.parametrize("shared", ["module", "layer", "memory", "statistics"])
def test_shared_weights_raise_before_training(task, monkeypatch, shared):
    module = Wrapper(nn.Linear(4, 4))
    norm = nn.BatchNorm1d(4, affine=False)
    weight = torch.eye(4)

    def create_module():
        layer = {"layer": module.layer, "statistics": norm}.get(shared, nn.Linear(4, 4))
        if shared == "memory":
            layer.weight = nn.Parameter(weight)
        return module if shared == "module" else Wrapper(layer)

    monkeypatch.delattr(Trainer, "run_epoch")
    settings = Settings(ERM(), create_module, epochs=1)
    with pytest.raises(InputError, match=r"'layer\..*deepcopy"):
        run(task, settings, seeds=2)
    with pytest.raises(InputError, match="deepcopy"):
        compare(task, [settings])


def test_module_serves_one_seed_and_frozen_layer_serves_several(task):
    module = Wrapper(nn.Linear(4, 4).requires_grad_(False))
    run(task, Settings(ERM(), lambda: module, epochs=1))
    with pytest.raises(InputError, match=r"head\.weight"):
        run(task, Settings(ERM(), lambda: module, epochs=1), first_seed=1)
    with pytest.raises(InputError, match="pass a function"):
        Settings(ERM(), module)
    for create_module in (lambda: Wrapper(module.layer), lambda: copy.deepcopy(module)):
        assert len(run(task, Settings(ERM(), create_module, epochs=1), seeds=2)["seeds"]) == 2
