"""The plot of a diagnosis: the distances, and the distributions that they summarize."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import StrMethodFormatter

from tar_ext.experiments.diagnosis.report import DiagnosisReport, Shift
from tar_ext.experiments.diagnosis.text import QUANTITY_LABELS, get_target_label, rank_class_changes
from tar_ext.experiments.plots.common import MAX_PLOTTED_ROWS, format_label, set_row_labels

_TRAINING_COLOR = "C0"
_TARGET_COLOR = "C1"
_SIZE_COLORS = {"large": "#67000d", "medium": "#cb181d", "small": "#fc9272"}
_QUANTILE_LEVELS = np.linspace(0, 1, 501)


def plot_diagnosis(report: DiagnosisReport) -> Figure:
    figure = Figure(figsize=(15, 8), layout="constrained")
    top_row, bottom_row = figure.subplots(2, 3)
    summary_axes, feature_axes, class_axes = top_row
    shifts = {QUANTITY_LABELS[quantity]: shift for quantity, shift in report.shifts.items()}
    _draw_distances(summary_axes, list(shifts), list(shifts.values()), "Shifts")
    names = list(report.features)[:MAX_PLOTTED_ROWS]
    _draw_distances(
        feature_axes,
        [format_label(name) for name in names],
        [report.features[name] for name in names],
        _format_title("Features", report.features),
    )
    _draw_classes(class_axes, report)

    degree_axes, coverage_axes, homophily_axes = bottom_row
    degree_axes.set_xscale("symlog", linthresh=1, linscale=0.4)
    degree_axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    _draw_distributions(degree_axes, report.samples["degree"], scale=1)
    _draw_distributions(coverage_axes, report.samples["coverage"], scale=100)
    _draw_distributions(homophily_axes, report.samples.get("homophily"), scale=100)
    degree_axes.set(title="Degree", xlabel="neighbors", ylabel="nodes up to this value (%)")
    coverage_axes.set(title="Label coverage", xlabel="random walks that end at a training node (%)")
    homophily_axes.set(title="Homophily", xlabel="labeled neighbors of the same class (%)")

    handles = [Patch(color=_TRAINING_COLOR), Patch(color=_TARGET_COLOR)]
    labels = [
        f"{report.training_nodes:,} training nodes",
        f"{report.target_nodes:,} {get_target_label(report)} nodes",
    ]
    figure.legend(handles, labels, loc="outside upper center", ncols=2, frameon=False, fontsize=12)
    return figure


def _format_title(title: str, rows: Mapping[str, object]) -> str:
    if len(rows) <= MAX_PLOTTED_ROWS:
        return title
    return f"{title}: the {MAX_PLOTTED_ROWS} most shifted of {len(rows):,}"


def _draw_distances(axes: Axes, labels: list[str], shifts: list[Shift | None], title: str) -> None:
    distances = [0 if shift is None else shift.distance for shift in shifts]
    sizes = ["unknown" if shift is None else shift.size for shift in shifts]
    colors = [_SIZE_COLORS.get(size, "0.7") for size in sizes]
    bars = axes.barh(range(len(shifts)), distances, height=0.6, color=colors)
    axes.bar_label(bars, sizes, padding=3, fontsize=8)
    set_row_labels(axes, labels)
    axes.set(title=title, xlabel="distance", xlim=(0, 1.15), xticks=np.linspace(0, 1, 6))


def _draw_classes(axes: Axes, report: DiagnosisReport) -> None:
    axes.set(title=_format_title("Classes", report.classes), xlabel="nodes (%)")
    names = rank_class_changes(report)[:MAX_PLOTTED_ROWS]
    if not names:
        _draw_placeholder(axes)
        return
    rows = np.arange(len(names))
    training = [100 * report.classes[name].training for name in names]
    target = [100 * report.classes[name].target for name in names]
    axes.barh(rows - 0.18, training, height=0.36, color=_TRAINING_COLOR)
    axes.barh(rows + 0.18, target, height=0.36, color=_TARGET_COLOR)
    set_row_labels(axes, [format_label(name) for name in names])


def _draw_distributions(
    axes: Axes, samples: tuple[np.ndarray, np.ndarray] | None, scale: float
) -> None:
    if samples is None:
        _draw_placeholder(axes)
        return
    for values, color in zip(samples, (_TRAINING_COLOR, _TARGET_COLOR), strict=True):
        quantiles = np.quantile(values, _QUANTILE_LEVELS, method="inverted_cdf")
        axes.step(scale * quantiles, 100 * _QUANTILE_LEVELS, where="post", color=color)
    axes.grid(color="0.92")


def _draw_placeholder(axes: Axes) -> None:
    axes.text(0.5, 0.5, "cannot be measured", transform=axes.transAxes, ha="center", color="0.4")
    axes.tick_params(left=False, bottom=False, labelleft=False, labelbottom=False)
