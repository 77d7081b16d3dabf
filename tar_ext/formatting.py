"""Text formatting for scores and tables."""

from collections.abc import Iterable, Sequence

MAX_NAME_LENGTH = 32


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a Markdown table, with the columns padded so that it is readable in a terminal."""
    lines = [[cell.replace("|", r"\|") for cell in line] for line in (header, *rows)]
    widths = [max(len(cell) for cell in column) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(_format_row(line, widths) for line in lines)


def format_name(name: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """Quotes a user's text, escapes its control characters, and omits the middle of a long one."""
    if len(name) > max_length:
        kept_length = (max_length - 3) // 2
        name = f"{name[:kept_length]}...{name[-kept_length:]}"
    return repr(name)


def format_percent(mean: float, deviation: float | None = None) -> str:
    """Formats a fraction and its standard deviation as percentages, such as "71.1 ± 4.1"."""
    return f"{100 * mean:.1f}{_format_uncertainty(deviation)}"


def format_signed_percent(mean: float, margin: float | None = None) -> str:
    """Formats a difference and its margin of error as percentages, such as "+0.7 ± 4.0"."""
    return f"{100 * mean:+.1f}{_format_uncertainty(margin)}"


def _format_uncertainty(uncertainty: float | None) -> str:
    return "" if uncertainty is None else f" ± {100 * uncertainty:.1f}"


def _format_row(cells: Sequence[str], widths: Sequence[int]) -> str:
    padded_cells = [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)]
    return f"| {' | '.join(padded_cells)} |"
