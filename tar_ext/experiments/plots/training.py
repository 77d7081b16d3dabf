"""Plots of runs and comparisons."""

from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from torch import Tensor

from tar_ext.datasets import NodeTask
from tar_ext.datasets.splits import count_neighbors
from tar_ext.experiments.plots.common import format_label, save_figure
from tar_ext.experiments.plots.communities import plot_communities
from tar_ext.experiments.results import ComparisonResult, RunResult, Summary
from tar_ext.experiments.run_directory import RunDirectory
from tar_ext.experiments.task_types import Task

_CURVE_LABELS = {
    "train": "training",
    "id_val": "validation, same distribution",
    "val": "validation, shifted",
    "test": "test",
}


def save_run_plots(task: Task, result: RunResult, directory: RunDirectory) -> list[Path]:
    """Writes PNG files and returns their paths. Per-node values are those of seed 0."""
    summary = result.summarize()
    figures = {"curves": _plot_learning_curves(result)}
    if task.test_environments and "average_score" in summary["scores"]:
        figures["environments"] = Figure(figsize=(11, 3.8), layout="constrained")
        summaries = {result.config.method_name: summary}
        draw_stability(figures["environments"], summaries, result.config.data["metric"])
    if isinstance(task, NodeTask):
        checkpoint = directory.read_best_checkpoint(seed=0)
        weights = checkpoint.get("weights")
        if weights is not None:
            figures["weights"] = _plot_weights(task, weights, checkpoint["node_losses"])
        figures["graph"] = plot_communities(task, checkpoint["logits"], weights)
    return [save_figure(figure, directory.path / f"{name}.png") for name, figure in figures.items()]


def draw_stability(figure: FigureBase, summaries: Mapping[str, Summary], metric: str) -> None:
    """Draws each method's score per test environment, and its average with the stability error."""
    curve_axes, bar_axes = figure.subplots(1, 2)
    for index, (name, summary) in enumerate(summaries.items()):
        environments = summary["test_environments"]
        means = [100 * score.mean for score in environments.values()]
        label = format_label(name)
        curve_axes.plot([format_label(key) for key in environments], means, marker=".", label=label)
        average = 100 * summary["scores"]["average_score"].mean
        error = 100 * summary["scores"]["stability_error"].mean
        bars = bar_axes.bar(label, average, yerr=error, capsize=4, color=f"C{index}")
        bar_axes.bar_label(bars, [f"{average:.1f}\n± {error:.1f}"], fontsize=8)
    is_named_by_bias = "0.5" in environments
    curve_axes.set(xlabel="test bias" if is_named_by_bias else "", ylabel=f"{metric} (%)")
    curve_axes.legend(frameon=False, fontsize=8, ncols=2)
    bar_axes.set(ylabel="average score ± stability error (%)")
    bar_axes.tick_params("x", labelsize=8)
    bar_axes.margins(y=0.15)


def plot_comparison(comparison: ComparisonResult) -> Figure:
    """Plots each seed's test score, and the paired differences with their 95 % intervals."""
    candidates = comparison.candidates
    figure = Figure(figsize=(10, 1.4 + 0.35 * len(candidates)), layout="constrained")
    score_axes, difference_axes = figure.subplots(1, 2, sharey=True)
    for index, candidate in enumerate(candidates.values()):
        scores = [100 * result.scores["test"] for result in candidate.run.seeds]
        score_axes.plot(scores, [index] * len(scores), "o", color="C0", alpha=0.4)
        score_axes.plot(np.mean(scores), index, "|", color="black", markersize=14)
        if candidate.difference is not None:
            mean = 100 * candidate.difference.mean
            margin = 100 * (candidate.difference.margin or 0)
            difference_axes.errorbar(mean, index, xerr=margin, fmt="o", color="C0", capsize=3)
    score_axes.set_yticks(range(len(candidates)), [format_label(name) for name in candidates])
    score_axes.set_xlabel(f"test {comparison.data['metric']} (%)")
    score_axes.set_ylim(len(candidates) - 0.5, -0.5)
    difference_axes.axvline(0, color="gray", linewidth=0.8)
    baseline = format_label(comparison.baseline)
    difference_axes.set_xlabel(f"points above {baseline}, with the 95 % interval")
    return figure


def _plot_learning_curves(result: RunResult) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    loss_axes, score_axes = figure.subplots(1, 2)
    histories = [seed.history for seed in result.seeds if seed.history is not None]
    _draw_mean_and_range(loss_axes, [history["loss"] for history in histories], "loss")
    for split, label in _CURVE_LABELS.items():
        if split in histories[0]:
            _draw_mean_and_range(score_axes, [history[split] for history in histories], label)
    loss_axes.set(xlabel="epoch", ylabel="training loss")
    score_axes.set(xlabel="epoch", ylabel=result.config.data["metric"])
    score_axes.legend(frameon=False)
    figure.suptitle(f"Mean and range over {len(histories)} seeds")
    return figure


def _draw_mean_and_range(axes: Axes, curves: list[list[float | None]], label: str) -> None:
    # Early stopping makes the curves differ in length. Missing values become NaN, and are masked.
    values = np.ma.masked_invalid(np.array(list(zip_longest(*curves)), dtype=float))
    epochs = np.arange(1, len(values) + 1)
    axes.plot(epochs, values.mean(axis=1), label=label)
    axes.fill_between(epochs, values.min(axis=1), values.max(axis=1), alpha=0.15)


def _plot_weights(task: NodeTask, weights: Tensor, node_losses: Tensor) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    train_mask = task.data.train_mask
    relative_weights = weights[train_mask] * train_mask.sum()
    loss_axes, degree_axes = figure.subplots(1, 2, sharey=True)
    for axes, values in ((loss_axes, node_losses), (degree_axes, count_neighbors(task.data))):
        axes.scatter(values[train_mask], relative_weights, s=10, alpha=0.5, linewidths=0)
        axes.axhline(1, color="gray", linewidth=0.8)
    loss_axes.set(xlabel="loss", ylabel="weight, relative to uniform weights", yscale="log")
    degree_axes.set_xscale("symlog", linthresh=1)
    degree_axes.set(xlabel="degree")
    degree_axes.autoscale(axis="x")  # the limits were computed for a linear axis
    return figure
