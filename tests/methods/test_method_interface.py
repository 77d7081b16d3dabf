"""Properties that every built-in method has."""

import copy
import inspect
import re
from dataclasses import asdict, fields
from pathlib import Path

import pytest
import torch

from sample_graphs import power_law
from tar_ext import Graph, methods
from tar_ext.methods import METHODS, Batch
from tar_ext.models import Backbone

FLOW_OPTIONS = "steps beta step_size refresh"
TAR_OPTIONS = f"{FLOW_OPTIONS} edge_drop feature_mask feature_swap neighbours"
STABLE_OPTIONS = "local_weight global_weight by threshold biases redraw"
# Run directories store the names, and the order determines the trials that `compare` samples.
RELEASED_OPTIONS = {
    "erm": "",
    "tar": TAR_OPTIONS,
    "tar-paper": TAR_OPTIONS,
    "stable": STABLE_OPTIONS,
    "stable+tar": f"{FLOW_OPTIONS} {STABLE_OPTIONS}",
    "irm": "strength",
    "vrex": "strength",
    "groupdro": "rate memory",
    "kl-dro": "temperature",
    "coral": "strength",
    "dann": "strength",
    "srgnn": "strength",
    "eerm": "mean_weight editors edits editor_rate",
    "flood": "views drop strength bootstrap_weight test_steps",
    "cit": "clusters share every",
    "gnm": "rounds round_epochs",
    "gat-dvd": "size_weight mean_weight",
}
# Options that a format-1 run lacks. They must follow the released ones.
ADDED_OPTIONS = {"tar": ["donors"], "tar-paper": ["donors"]}
# The prefixes of the state_dict keys that released checkpoints contain, for full-batch training.
RELEASED_STATE = {
    "groupdro": {"log_weights"},
    "dann": {"critic"},
    "eerm": {"logits"},
    "flood": {"predictor", "target"},
    "cit": {"assign"},
    "gat-dvd": {"roots"},
}


@pytest.mark.parametrize("name", RELEASED_OPTIONS)
def test_method_has_released_options_in_order(name):
    expected = RELEASED_OPTIONS[name].split() + ADDED_OPTIONS.get(name, [])
    assert [option.name for option in fields(METHODS[name])] == expected


@pytest.mark.parametrize("name", RELEASED_OPTIONS)
def test_method_keeps_options_and_released_state_keys(name):
    torch.manual_seed(0)
    edge_index, num_nodes = power_law(20, 60)
    y = torch.arange(num_nodes) % 2
    mask = torch.ones(num_nodes, dtype=torch.bool)
    batch = Batch(torch.randn(num_nodes, 3), Graph(edge_index, num_nodes), y, mask, y, y, 2)
    original = methods.GNM(round_epochs=1) if name == "gnm" else METHODS[name]()

    method = copy.deepcopy(original)
    model = Backbone(method.default_model, hidden=4, layers=2).build(3, 2, method.num_envs(batch))
    method.start(batch)
    method.attach(model, batch)
    for loss in method.losses(model, batch):
        loss.backward()

    assert asdict(method) == asdict(original)
    prefixes = {key.partition(".")[0] for key in method.state.state_dict()}
    assert prefixes == RELEASED_STATE.get(name, set())
    assert original.weights is None
    assert not original.state.state_dict()


@pytest.mark.parametrize("name", METHODS)
def test_method_options_are_documented(name):
    method_class = METHODS[name]
    docstrings = "\n".join(inspect.getdoc(base) or "" for base in method_class.__mro__)
    manual = (Path(__file__).parents[2] / "docs/methods.md").read_text()
    _, _, table = manual.partition("## Options")
    rows = re.findall(rf"^\|[^|]*`{re.escape(name)}`[^|]*\| `(\w+)` \|", table, re.MULTILINE)
    option_names = [option.name for option in fields(method_class)]
    assert sorted(rows) == sorted(option_names)
    for option_name in option_names:
        assert f"\n    {option_name}: " in docstrings


def test_package_exports_resolve():
    assert all(getattr(methods, name) is not None for name in methods.__all__)
    assert set(methods.__all__) <= set(dir(methods))
    assert all(getattr(methods, value.__name__) is value for value in METHODS.values())
    assert not hasattr(methods, "Missing")


def test_tar_runs_without_other_dependencies(run_python):
    script = """
import sys
for name in ("torch_geometric", "psutil", "polars", "scipy", "networkx", "matplotlib", "tqdm"):
    sys.modules[name] = None  # makes the import raise ImportError
import torch
from tar_ext.methods import TAR, WholeGraphWeights
edge_index = torch.tensor([[0, 1, 2], [1, 2, 3]])
tar = TAR(edge_drop=0.2, feature_mask=0.2, neighbours=1)
tar.extrapolate(torch.eye(4).to_sparse_csr(), edge_index, 0.5)
loss = torch.full((4,), 2.0)
weights = WholeGraphWeights(edge_index, loss > 0, refresh=1)(loss, torch.arange(4))
print(float(tar.loss(loss)), float(weights @ loss))
"""
    losses = [float(word) for word in run_python("-c", script).stdout.split()]
    assert losses == pytest.approx([2, 2])
