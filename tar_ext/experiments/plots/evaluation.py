"""The plot of an evaluation: one row per score, class or group, with its interval."""

from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tar_ext.experiments.evaluation.intervals import Estimate
from tar_ext.experiments.evaluation.report import EvaluationReport, rank_classes, rank_groups
from tar_ext.experiments.evaluation.text import ATTRIBUTE_LABELS, SCORE_LABELS
from tar_ext.experiments.node_statistics import SPLIT_LABELS
from tar_ext.experiments.plots.common import MAX_PLOTTED_ROWS, format_label, set_row_labels


class _Row(NamedTuple):
    label: str
    estimate: Estimate | None
    baseline: float | None = None


def plot_evaluation(report: EvaluationReport) -> Figure:
    figure = Figure(figsize=(15, 8), layout="constrained")
    score_axes, class_axes, *group_axes = figure.subplots(2, 3).flat
    rows = [
        _Row(SCORE_LABELS[name], estimate, report.majority.scores[name])
        for name, estimate in report.scores.items()
    ]
    _draw_rows(score_axes, rows, "Overall", "score")
    _draw_classes(class_axes, report)
    for axes, attribute in zip(group_axes, report.groups, strict=True):
        _draw_groups(axes, report, attribute)

    handles, _ = score_axes.get_legend_handles_labels()
    labels = [
        f"always predicting {format_label(report.majority.prediction)}",
        "model, with its 95 % interval",
    ]
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(
        f"Scores on {report.nodes:,} {SPLIT_LABELS[report.split]} nodes. "
        "Node counts are in parentheses, and a dotted line is the overall score."
    )
    return figure


def _draw_classes(axes: Axes, report: EvaluationReport) -> None:
    classes = report.classes
    title = "By class"
    if len(classes) > MAX_PLOTTED_ROWS:
        title += f": the weakest {MAX_PLOTTED_ROWS} of {len(classes):,}"
        classes = rank_classes(classes)[:MAX_PLOTTED_ROWS]
    rows = [_Row(f"{format_label(x.name)} ({x.nodes:,})", x.f1) for x in classes]
    _draw_rows(axes, rows, title, "F1", overall=report.scores["macro_f1"])


def _draw_groups(axes: Axes, report: EvaluationReport, attribute: str) -> None:
    groups = report.groups[attribute]
    title = f"By {ATTRIBUTE_LABELS[attribute]}"
    if len(groups) > MAX_PLOTTED_ROWS:
        weakest_groups = rank_groups(groups)[:MAX_PLOTTED_ROWS]
        title += f": the weakest {len(weakest_groups)} of {len(groups):,}"
        groups = weakest_groups
    rows = [_Row(f"{format_label(x.name)} ({x.nodes:,})", x.score, x.baseline) for x in groups]
    _draw_rows(axes, rows, title, SCORE_LABELS[report.metric], report.scores[report.metric])


def _draw_rows(
    axes: Axes, rows: list[_Row], title: str, score_label: str, overall: Estimate | None = None
) -> None:
    baselines = {
        index: 100 * row.baseline for index, row in enumerate(rows) if row.baseline is not None
    }
    estimates = {index: row.estimate for index, row in enumerate(rows) if row.estimate is not None}
    values = [100 * estimate.value for estimate in estimates.values()]
    margins = [
        [100 * (estimate.value - estimate.lower) for estimate in estimates.values()],
        [100 * (estimate.upper - estimate.value) for estimate in estimates.values()],
    ]
    axes.plot(list(baselines.values()), list(baselines), "x", color="C3", label="baseline")
    axes.errorbar(values, list(estimates), xerr=margins, fmt="o", capsize=3, label="model")
    if overall is not None:
        axes.axvline(100 * overall.value, color="0.4", linestyle=":", linewidth=1)
    set_row_labels(axes, [row.label for row in rows])
    axes.set(title=title, xlabel=f"{score_label} (%)", xlim=(-3, 103))
