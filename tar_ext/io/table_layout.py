"""Detection of the separator and the header from the first lines of a text table."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tar_ext.io.column_names import normalize_column_name

# The accepted names of each required column.
ExpectedColumns = Sequence[Collection[str]]

# In order of priority on a tie. The comma is late because numbers may contain commas.
SEPARATORS = ("\t", ";", ",", "|")
NUM_SAMPLE_LINES = 200
MAX_HEADER_LINE = 30  # comments and blank lines are not counted
_QUOTED_CELL = re.compile(r'(?<![^\s;,|])"(?:[^"]++|"")*+"')  # opens only at the start of a cell
_LINE = re.compile(rf"((?:{_QUOTED_CELL.pattern}|[^\r\n])*+)(?:\r\n|\r|\n|\Z)")
_COMMENT = re.compile(r"[#%](\s|$)")


@dataclass(frozen=True)
class Line:
    """A logical line, which may contain quoted line breaks.

    Attributes:
        number: The 1-based line number.
        start: The offset of the first character in the file's text.
        end: The offset after the line terminator.
        text: The content, with quoted line breaks replaced by spaces.
    """

    number: int
    start: int
    end: int
    text: str

    def split_cells(self, separator: str) -> list[str]:
        """Returns the cells. If `separator` is a space, any run of whitespace separates."""
        text = " ".join(self.text.split()) if separator == " " else self.text
        return next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])


@dataclass(frozen=True)
class Layout:
    """The format of a text table.

    Attributes:
        separator: The character between cells.
        first_line: The header line, or the first data line if there is none.
        comment_header: The column names, if they are in a comment above `first_line`.
    """

    separator: str
    first_line: Line
    comment_header: list[str] | None = None

    @property
    def num_columns(self) -> int:
        return len(self.first_line.split_cells(self.separator))


class _SeparatorFit(NamedTuple):
    """The most frequent column count above 1 under a separator, and its number of lines."""

    num_lines: int
    num_columns: int


def has_expected_columns(cells: Sequence[str], expected_columns: ExpectedColumns) -> bool:
    """Returns True if `expected_columns` is not empty and `cells` has a name of each column."""
    if not expected_columns:
        return False
    keys = {normalize_column_name(cell) for cell in cells}
    return all(
        any(normalize_column_name(name) in keys for name in names) for names in expected_columns
    )


def detect_layout(text: str, expected_columns: ExpectedColumns) -> Layout | None:
    """Returns the layout of `text`, or None if it has only comments and blank lines.

    The table starts at the line that has the `expected_columns`, or otherwise at the first line
    with at least two non-empty cells.
    """
    comments, lines = _sample_lines(text)
    if not lines:
        return None
    separator, num_columns = _detect_separator(lines)

    def is_header(cells: list[str]) -> bool:
        return len(cells) == num_columns and has_expected_columns(cells, expected_columns)

    for line in lines[:MAX_HEADER_LINE]:
        if is_header(line.split_cells(separator)):
            return Layout(separator, line)

    first_line = _find_first_table_line(lines, separator, min_cells=min(2, num_columns))
    if comments:  # SNAP and NumPy write the header in the last comment
        cells = [cell.lstrip("#% ") for cell in comments[-1].split_cells(separator)]
        names = [cell for cell in cells if cell]
        if is_header(names):
            return Layout(separator, first_line, comment_header=names)
    return Layout(separator, first_line)


def _sample_lines(text: str) -> tuple[list[Line], list[Line]]:
    """Returns the leading comments, and the first lines that are neither comments nor blank."""
    comments: list[Line] = []
    lines: list[Line] = []
    for number, match in enumerate(_LINE.finditer(text), start=1):
        line = Line(number, match.start(), match.end(), " ".join(match[1].splitlines()))
        if _COMMENT.match(line.text):
            if not lines:
                comments.append(line)
        elif line.text.strip():
            lines.append(line)
        if len(lines) == NUM_SAMPLE_LINES:
            break
    return comments, lines


def _find_first_table_line(lines: list[Line], separator: str, min_cells: int) -> Line:
    """Returns the first line with at least `min_cells` non-empty cells, or else `lines[0]`."""
    for line in lines:
        if sum(cell != "" for cell in line.split_cells(separator)) >= min_cells:
            return line
    return lines[0]


def _detect_separator(lines: list[Line]) -> tuple[str, int]:
    """Returns the separator that gives the most lines the same column count, and that count."""
    unquoted_lines = [replace(line, text=_QUOTED_CELL.sub("text", line.text)) for line in lines]
    fits = {separator: _fit_separator(unquoted_lines, separator) for separator in SEPARATORS}
    separator = max(SEPARATORS, key=lambda candidate: fits[candidate].num_lines)
    best_fit = fits[separator]
    # Spaces also occur inside values, so a space is the separator only if no other one fits.
    if 2 * best_fit.num_lines < len(lines):
        space_fit = _fit_separator(unquoted_lines, " ")
        if 2 * best_fit.num_lines < space_fit.num_lines:
            return " ", space_fit.num_columns
    return separator, best_fit.num_columns


def _fit_separator(lines: list[Line], separator: str) -> _SeparatorFit:
    line_counts = Counter(len(line.split_cells(separator)) for line in lines)
    fits = [
        _SeparatorFit(num_lines, num_columns)
        for num_columns, num_lines in line_counts.items()
        if num_columns > 1
    ]
    return max(fits, default=_SeparatorFit(num_lines=0, num_columns=1))
