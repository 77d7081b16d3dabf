"""The runs and the figure of `tar-ext demo`."""

import numpy as np
import torch
from matplotlib.figure import Figure

from tar_ext.datasets.minority_region import generate_minority_region_task
from tar_ext.experiments.results import RunResult
from tar_ext.experiments.runs import train_seeds
from tar_ext.experiments.settings import Settings
from tar_ext.methods import ERM, Diffusion, PaperTAR
from tar_ext.models import Backbone

REGIONS = ("majority", "minority")
_BAR_WIDTH = 0.27


def train_demo_methods(num_seeds: int, device: torch.device) -> dict[str, RunResult]:
    """Trains each method with the same settings, until its validation score stops rising."""
    task = generate_minority_region_task(label_noise=0.0)
    results = {}
    for method in (ERM(), PaperTAR(), Diffusion()):
        settings = Settings(method, Backbone(hidden=16, layers=2), lr=0.03, patience=100)
        results[method.name] = train_seeds(task, settings, seeds=num_seeds, device=device)
    return results


def create_demo_figure(results: dict[str, RunResult]) -> Figure:
    """Plots each method's test accuracy by region, and the first seed's validation curve."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    bar_axes, curve_axes = figure.subplots(1, 2)
    positions = np.arange(len(REGIONS))
    for index, (name, result) in enumerate(results.items()):
        region_scores = result.summarize()["test_environments"]
        accuracies = [100 * region_scores[region].mean for region in REGIONS]
        bars = bar_axes.bar(positions + (index - 1) * _BAR_WIDTH, accuracies, _BAR_WIDTH)
        bar_axes.bar_label(bars, fmt="%.0f")
        history = result.seeds[0].history
        assert history is not None
        curve = 100 * np.array(history["val"], dtype=float)
        curve_axes.plot(np.arange(1, len(curve) + 1), curve, label=name)
    bar_axes.set_xticks(positions, ["majority region (90 % of nodes)", "minority region (10 %)"])
    bar_axes.set(ylabel="test accuracy (%)", ylim=(0, 105))
    curve_axes.set(xlabel="epoch", ylabel="validation accuracy, both regions equally (%)")
    curve_axes.legend(frameon=False)
    for axes in (bar_axes, curve_axes):
        axes.spines[["top", "right"]].set_visible(False)
    return figure
