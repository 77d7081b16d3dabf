"""When training stops, which `progress` methods receive, and when a run counts as unconverged."""

import warnings
from dataclasses import replace

import pytest
import torch

from experiment_cases import SMALL_GCN
from tar_ext.errors import ConvergenceWarning
from tar_ext.experiments import Settings, run
from tar_ext.experiments.node_trainer import NodeTrainer
from tar_ext.experiments.trainer import Evaluation


@pytest.fixture
def run_until_peak(task, monkeypatch):
    """Runs without gradient steps, with a validation score that rises until `peak_epoch`."""

    def run_with_peak(peak_epoch, **options):
        progress_values = []

        def record_progress(trainer, batch, epoch, progress):
            progress_values.append(progress)
            return iter([])

        def evaluate(trainer):
            logits = torch.zeros(task.data.num_nodes, task.num_classes)
            return Evaluation({"val": min(len(progress_values), peak_epoch)}, {"logits": logits})

        monkeypatch.setattr(NodeTrainer, "compute_losses", record_progress)
        monkeypatch.setattr(NodeTrainer, "evaluate", evaluate)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            report = run(task, replace(Settings(model=SMALL_GCN), **options))
        has_warned = any(warning.category is ConvergenceWarning for warning in caught)
        assert report["unconverged_seeds"] == ([0] if has_warned else [])
        return progress_values, has_warned

    return run_with_peak


@pytest.mark.parametrize(
    ("peak_epoch", "options", "expected_epochs", "expects_warning"),
    [
        (5, {}, 200, False),  # the schedule is completed
        (250, {}, 350, False),
        (950, {}, 1000, True),
        (5, {"patience": 10}, 15, False),
        (5, {"epochs": 300}, 300, False),
        (45, {"epochs": 50}, 50, True),
        (45, {"epochs": 50, "patience": 3}, 48, False),
    ],
)
def test_run_stops_and_warns_as_documented(
    run_until_peak, peak_epoch, options, expected_epochs, expects_warning
):
    progress_values, has_warned = run_until_peak(peak_epoch, **options)
    assert len(progress_values) == expected_epochs
    assert has_warned == expects_warning


def test_progress_rises_over_200_epochs_by_default(run_until_peak):
    progress_values, _ = run_until_peak(110)
    assert progress_values == [epoch / 200 for epoch in range(200)] + [199 / 200] * 10


def test_progress_rises_over_explicit_epochs(run_until_peak):
    progress_values, _ = run_until_peak(1, epochs=4)
    assert progress_values == [0, 0.25, 0.5, 0.75]
