"""Functions that several plots use."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tar_ext.formatting import MAX_NAME_LENGTH, format_name
from tar_ext.io.files import atomic_write

MAX_PLOTTED_ROWS = 12
_MIN_ROW_SLOTS = 4


def save_figure(figure: Figure, path: Path) -> Path:
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)
    return path


def format_label(name: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """Returns a user's `name` without quotes, in a form that Matplotlib does not parse as math."""
    return format_name(name, max_length)[1:-1].replace("$", r"\$")


def set_row_labels(axes: Axes, labels: Sequence[str]) -> None:
    """Names the rows at y = 0, 1, ... of a horizontal chart, from the top."""
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.set_ylim(max(len(labels), _MIN_ROW_SLOTS) - 0.5, -0.5)
    axes.grid(axis="x", color="0.92")
    axes.set_axisbelow(True)
