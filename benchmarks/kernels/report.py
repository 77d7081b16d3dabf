"""Runs a suite, and plots its measurements."""

import datetime
import importlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tar_ext.errors import InputError
from tar_ext.system_info import describe_machine

from .measure import Measurement, measure_case

_COLORS = {"tar_ext": "#d1495b", "baseline": "#00798c", "informational": "#b0b0b0"}
_LEGEND_LABELS = {"tar_ext": "tar_ext", "baseline": "baseline", "informational": "different result"}


class Report(TypedDict):
    """The content of `SUITE.json`."""

    suite: str
    date: str
    device: str
    machine: dict[str, Any]
    rows: list[Measurement]


def run_suite(
    suite_name: str,
    workload_names: Sequence[str],
    device: torch.device,
    seconds: float,
    include_compiled: bool,
    on_workload_start: Callable[[str], None],
    case_filters: Sequence[str] = (),
) -> Report:
    """Measures every case of a suite.

    Args:
        suite_name: the name of a suite's module in this package.
        workload_names: a subset of the suite's `WORKLOADS`. If empty, all of them run.
        device: the device to run on.
        seconds: the measurement time per implementation.
        include_compiled: whether to include the baselines that use `torch.compile`.
        on_workload_start: called with each workload's name before it is loaded.
        case_filters: if not empty, only the cases whose name contains one of these strings run.
    """
    suite = importlib.import_module(f".{suite_name}", __package__)
    for name in workload_names:
        if name not in suite.WORKLOADS:
            raise InputError(
                f"suite {suite_name!r} has no workload {name!r}; "
                f"choose from {', '.join(suite.WORKLOADS)}"
            )
    rows = []
    for name in workload_names or suite.WORKLOADS:
        on_workload_start(name)
        torch.manual_seed(0)
        if include_compiled:
            torch.compiler.reset()
        for case in suite.create_cases(name, device, include_compiled):
            if not case_filters or any(text in case.name for text in case_filters):
                rows += measure_case(case, device, seconds)
    if not rows:
        raise InputError(
            f"suite {suite_name!r} has no case whose name contains one of {list(case_filters)}"
        )
    return Report(
        suite=suite_name,
        date=datetime.date.today().isoformat(),
        device=str(device),
        machine=describe_machine(),
        rows=rows,
    )


def save_chart(report: Report, path: Path) -> None:
    """Saves one bar chart per case. Error bars span the 20th to the 80th percentile."""
    rows_by_title: dict[str, list[Measurement]] = {}
    for row in report["rows"]:
        rows_by_title.setdefault(f"{row['workload']}: {row['case']}", []).append(row)
    column_count = min(2, len(rows_by_title))
    row_count = math.ceil(len(rows_by_title) / column_count)
    figure = Figure(figsize=(6 * column_count, 2.1 * row_count + 0.6), layout="constrained")
    for index, (title, rows) in enumerate(rows_by_title.items(), start=1):
        _plot_case(figure.add_subplot(row_count, column_count, index), title, rows)
    categories = dict.fromkeys(row["category"] for row in report["rows"])
    patches = [Patch(color=_COLORS[name], label=_LEGEND_LABELS[name]) for name in categories]
    figure.legend(handles=patches, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)


def _plot_case(axes: Axes, title: str, rows: list[Measurement]) -> None:
    medians = [row["median_ms"] for row in rows]
    lower_errors = [row["median_ms"] - row["p20_ms"] for row in rows]
    upper_errors = [row["p80_ms"] - row["median_ms"] for row in rows]
    bars = axes.barh(
        [row["implementation"] for row in rows],
        medians,
        xerr=[lower_errors, upper_errors],
        color=[_COLORS[row["category"]] for row in rows],
    )
    axes.bar_label(bars, [f"{median:,.4g} ms" for median in medians], padding=3, fontsize=8)
    axes.set_title(title, loc="left", fontsize=10)
    axes.set_xticks([])
    axes.margins(x=0.18)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
