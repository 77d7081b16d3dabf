"""Parsing of delimited UTF-8 text into a data frame."""

import csv
import io
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import polars as pl

from tar_ext.errors import InputError
from tar_ext.io.column_names import UNNAMED_PREFIX
from tar_ext.io.table_escaping import unescape_or_strip
from tar_ext.io.table_files import Content
from tar_ext.io.table_layout import (
    ExpectedColumns,
    Layout,
    detect_layout,
    has_expected_columns,
)

# The layout and the numeric columns are detected in this much of a file.
SAMPLE_BYTES = 2**18
_NUM_EXTRA_SAMPLE_LINES = 50  # for tables with very long rows
# A number whose point cannot be a thousands separator, as it can in 1.234.
DECIMAL_POINT_PATTERN = r"^[-+]?(0?\.\d+|\d{4,}\.\d+|\d+\.(\d\d?|\d{4,})|\d\.\d+[eE][-+]?\d+)$"


class TextParser:
    """Parses the content of a delimited text file.

    Attributes:
        layout: The separator and the first line of the table.
        first_row: The cells of that line, with "" for an empty one.
    """

    def __init__(self, path: Path, content: Content, expected_columns: ExpectedColumns) -> None:
        self._path = path
        self._content = content
        self._expected_columns = expected_columns
        sample_end = SAMPLE_BYTES
        for _ in range(_NUM_EXTRA_SAMPLE_LINES):
            sample_end = content.find(b"\n", sample_end) + 1 or len(content)
        self._is_sample_complete = sample_end == len(content)
        self._sample = content[:sample_end].decode()
        try:
            layout = detect_layout(self._sample, expected_columns)
        except csv.Error as error:
            raise InputError(f"{path} cannot be parsed as a table: {error}") from error
        if layout is None:
            raise InputError(f"{path} is empty")
        self.layout: Layout = layout
        line = layout.first_line
        self._newline = "\r" if self._sample[line.end - 1] == "\r" else "\n"
        cells = self._parse_text(self._sample[line.start : line.end], line.number)
        self.first_row = [cell or "" for cell in cells.row(0)[:-1]]
        if not any(self.first_row):
            raise InputError(f"{path} is empty")

    def get_header(self, is_data_row: Callable[[list[str]], bool]) -> list[str] | None:
        """Returns the column names, or None if the table has no header."""
        if self.layout.comment_header:
            return self.layout.comment_header
        if has_expected_columns(self.first_row, self._expected_columns):
            return self.first_row
        return None if is_data_row(self.first_row) else self.first_row

    def parse_rows(
        self,
        header: list[str] | None,
        keeps_text: Callable[[str], bool] | None,
        allow_equal_pair: bool,
    ) -> tuple[pl.DataFrame, pl.Series]:
        """Returns the `frame` and `row_numbers` of a `Table`. See `read_table` for the options."""
        line = self.layout.first_line
        starts_with_data = header is None or self.layout.comment_header is not None
        start = line.start if starts_with_data else line.end
        first_row_number = line.number if starts_with_data else line.number + 1
        names = header or [f"column {index + 1}" for index in range(len(self.first_row))]

        cells = None
        if keeps_text is not None and not self._is_sample_complete:
            cells = self._try_parse_typed(start, [keeps_text(name) for name in names])
        if cells is None:
            cells = self._parse_text(str(self._content, "utf-8")[start:], first_row_number)
            overflow_index = cells.to_series(-1).is_not_null().arg_true()
            if not overflow_index.is_empty():
                raise self._make_overflow_error(first_row_number + overflow_index[0])
            cells = cells[:, :-1]

        row_numbers = pl.int_range(cells.height, eager=True) + first_row_number
        is_data = pl.any_horizontal(pl.all().is_not_null())
        if header is not None and all(dtype == pl.String for dtype in cells.dtypes):
            # Concatenated files repeat their header.
            is_name = [pl.nth(index).eq_missing(name or None) for index, name in enumerate(header)]
            is_data &= ~pl.all_horizontal(is_name)
        data_mask = cells.select(is_data).to_series()
        if not data_mask.all():
            cells = cells.filter(data_mask)
            row_numbers = row_numbers.filter(data_mask)
        if allow_equal_pair and len(names) >= 2 and names[0] == names[1] != "":
            names = [names[0], f"{names[0]}.1", *names[2:]]
        return self._assign_column_names(cells, names), row_numbers

    def _assign_column_names(self, cells: pl.DataFrame, names: list[str]) -> pl.DataFrame:
        """Renames the columns of `cells`, and drops those with neither a name nor a value."""
        columns = [
            column.alias(name or f"{UNNAMED_PREFIX}{index}")
            for index, (column, name) in enumerate(zip(cells, names, strict=True))
            if name or column.count() > 0
        ]
        # pandas' second saved index has an empty name, next to the first one's "Unnamed: 0".
        if names[0] == "" and f"{UNNAMED_PREFIX}0" in names and cells.to_series().count() > 0:
            columns[0] = columns[0].alias(f"{UNNAMED_PREFIX}0.0")
        for name, count in Counter(column.name for column in columns).items():
            if count > 1:
                raise InputError(
                    f"{self._path} has {count} columns named {name!r}; rename or remove one. If "
                    f"row {self.layout.first_line.number} is data, the header is missing; add one"
                )
        return pl.DataFrame(columns)

    def _try_parse_typed(self, start: int, text_mask: list[bool]) -> pl.DataFrame | None:
        """Parses the columns that are numeric in the sample directly, which is much faster.

        Returns None if the file is irregular in any way, so that `_parse_text` must handle it.
        """
        content = self._content
        separator = self.layout.separator
        has_comments = content.find(b"#") >= 0 and content.find(b"\n#", max(start - 1, 0)) >= 0
        has_padded_quotes = content.find(b'"') >= 0 and content.find(f'{separator} "'.encode()) >= 0
        if separator == " " or has_comments or has_padded_quotes:
            return None
        try:
            sample = self._parse_text(self._sample[start:], 1)[:, :-1]
            schema = {
                column.name: pl.String if keeps_text else _infer_dtype(column.drop_nulls())
                for column, keeps_text in zip(sample, text_mask, strict=True)
            }
            cells = pl.read_csv(
                content if isinstance(content, bytes) else self._path,
                glob=False,
                has_header=False,
                separator=separator,
                skip_lines=self._sample.count("\n", 0, start),
                schema=schema,
            )
        except (InputError, pl.exceptions.PolarsError):
            return None
        return _strip_cells(cells, may_have_escapes=content.find(b"'") >= 0)

    def _parse_text(self, body: str, first_row_number: int) -> pl.DataFrame:
        """Returns the cells as strings, with one extra column that is null in a regular row."""
        separator = self.layout.separator
        body = _strip_comments_and_padding(body, separator, self._newline)
        # Polars takes the column count from the first line, so one of that width is added.
        width_line = separator * self.layout.num_columns + self._newline
        try:
            cells = pl.read_csv(
                (width_line + body).encode(),
                has_header=False,
                separator=separator,
                eol_char=self._newline,
                infer_schema=False,
            )[1:]
        except pl.exceptions.PolarsError as error:
            raise self._make_malformed_row_error(body, first_row_number) from error
        return _strip_cells(cells, may_have_escapes="'" in body)

    def _make_malformed_row_error(self, body: str, row_number: int) -> InputError:
        """Locates the malformed row with the `csv` module, since Polars' error has no number."""
        path = self._path
        stray_quote_row = None
        lines = io.StringIO(body, newline="")
        try:
            for cells in csv.reader(lines, delimiter=self.layout.separator, strict=True):
                if len(cells) > self.layout.num_columns + 1:
                    return self._make_overflow_error(row_number)
                if stray_quote_row is None and any(cell.count('"') % 2 == 1 for cell in cells):
                    stray_quote_row = row_number
                row_number += 1
        except csv.Error:
            return InputError(f'{path}, row {row_number}: a quoted cell has no closing quote (")')
        location = str(path) if stray_quote_row is None else f"{path}, row {stray_quote_row}"
        return InputError(
            f'{location} has a stray quote ("); enclose the cell in quotes and double the inner '
            "quote"
        )

    def _make_overflow_error(self, row_number: int) -> InputError:
        first_line = self.layout.first_line
        return InputError(
            f"{self._path}, row {row_number} has more cells than the {self.layout.num_columns} of "
            f"row {first_line.number}, which starts the table ({first_line.text[:60]!r}). Quote "
            f"any value that contains {self.layout.separator!r}; if the file is an adjacency list, "
            "save it with one row per edge or interaction"
        )


def _infer_dtype(sample: pl.Series) -> type[pl.DataType]:
    """Returns a numeric dtype if the notation of `sample` is unambiguous and it is not a key."""
    if sample.is_empty():
        return pl.String
    if "." not in sample[0] and sample.str.contains(r"^-?(0|[1-9][0-9]{0,17})$").all():
        return pl.String if sample.is_unique().all() else pl.Int64
    numbers = sample.cast(pl.Float64, strict=False)
    if numbers.has_nulls() or not sample.str.contains(DECIMAL_POINT_PATTERN).any():
        return pl.String
    may_be_key = not (numbers.to_numpy() % 1).any() and sample.is_unique().all()
    return pl.String if may_be_key else pl.Float32


def _strip_cells(cells: pl.DataFrame, may_have_escapes: bool) -> pl.DataFrame:
    text = pl.col(pl.String)
    stripped = unescape_or_strip(text) if may_have_escapes else text.str.strip_chars()
    return cells.with_columns(stripped.replace("", None))


def _strip_comments_and_padding(body: str, separator: str, newline: str) -> str:
    """Removes the comment lines and the padding that Polars would parse as cell content."""
    patterns = []
    if body.startswith("#") or f"{newline}#" in body:
        patterns.append(r"^#(?:[ \t].*)?$")
    if separator == " ":
        body = body.replace("\t", " ")
        patterns.append(r"^ +| +$|( ) +")
    elif f'{separator} "' in body:
        patterns.append(rf"([{separator}]) +")
    if not patterns:
        return body
    # Group 1 matches quoted text, which is preserved. Group 2 is the separator before padding.
    pattern = '(?mR)("[^"]*")|' + "|".join(patterns)
    return pl.Series([body]).str.replace_all(pattern, "$1$2").item()
