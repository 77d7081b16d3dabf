"""Reading of user-supplied tables, and writing of CSV files that are safe to open."""

import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from tar_ext.errors import ConfigError, InputError, Parameter
from tar_ext.io import table_files
from tar_ext.io.column_names import normalize_column_name
from tar_ext.io.files import StrPath, atomic_write
from tar_ext.io.table_escaping import escape_formula
from tar_ext.io.table_layout import ExpectedColumns
from tar_ext.io.table_parser import TextParser

_PARQUET_SUFFIXES = (".parquet", ".pq")
_VALUE_REPR = reprlib.Repr(maxstring=80, maxother=80)


@dataclass(frozen=True)
class Table:
    """A table without its empty rows.

    Attributes:
        path: The file that the table was read from.
        frame: The cells. Those of a text file are strings, or null if empty.
        row_numbers: [num_rows], the 1-based number of each row in the file, for error messages.
        has_header: False if the file has no header and the column names were generated.
        separator: The character between the cells of a text file.
    """

    path: Path
    frame: pl.DataFrame
    row_numbers: pl.Series
    has_header: bool = True
    separator: str | None = None

    @property
    def name(self) -> str:
        """The file name without any suffix."""
        return self.path.name.partition(".")[0]

    def find_column(self, names: Collection[str]) -> str | None:
        """Returns the column that matches the earliest of `names`, or None.

        An exact match is preferred; otherwise names are compared by `normalize_column_name`.
        """
        for name in names:
            if name in self.frame:
                return name
            key = normalize_column_name(name)
            matches = [
                column for column in self.frame.columns if normalize_column_name(column) == key
            ]
            if len(matches) > 1:
                raise InputError(f"{self.path}: {name!r} is ambiguous; it matches {matches}")
            if matches:
                return matches[0]
        return None

    def require_column(self, names: Collection[str], parameter: str) -> str:
        """Like `find_column`, but raises an error that names `parameter` if nothing matches."""
        column = self.find_column(names)
        if column is None:
            raise ConfigError(
                f"{self.path} has no column {' or '.join(map(repr, names))}. Its columns are "
                f"{self.frame.columns[:20]}; set ",
                Parameter(parameter),
                " to the correct column, or add a header if these are values",
            )
        return column

    def get_text(self, column: str) -> pl.Series:
        """Returns `column` as strings. Empty strings and NaN are null, and bytes hexadecimal."""
        values = self.frame[column]
        if values.dtype.is_nested():
            raise InputError(
                f"{self.path}: expected scalars in column {column!r}, but got {values.dtype}"
            )
        if values.dtype.is_float():
            values = values.fill_nan(None)
        elif values.dtype == pl.Binary:
            values = values.bin.encode("hex")
        elif values.dtype == pl.Duration:
            values = values.dt.to_string()
        text = values.cast(pl.String)
        return text.replace("", None) if self.separator is None else text

    def get_ids(self, column: str) -> pl.Series:
        """Like `get_text`, but raises an error for an empty cell."""
        ids = self.get_text(column)
        self.check_cells(column, ids.is_null(), "is not an id; fill it in or delete the row")
        return ids

    def filter_rows(self, mask: pl.Series) -> "Table":
        """Returns the rows where `mask` is True."""
        return replace(
            self, frame=self.frame.filter(mask), row_numbers=self.row_numbers.filter(mask)
        )

    def check_not_empty(self) -> None:
        """Raises an error if the table has no rows."""
        if self.frame.is_empty():
            raise InputError(f"{self.path} has no rows below its header")

    def check_cells(self, column: str, invalid_mask: pl.Series, *message_parts: str) -> None:
        """Raises an error for the first cell of `column` where `invalid_mask` is True, if any.

        `message_parts` are `ConfigError` parts that follow the cell's location and value.
        """
        invalid_index = invalid_mask.arg_true()
        if invalid_index.is_empty():
            return
        location = f"{self.path}, row {self.row_numbers[invalid_index[0]]}"
        if len(invalid_index) > 1:
            location += f" (and {len(invalid_index) - 1:,} more)"
        value = self.frame[column][invalid_index[0]]
        if isinstance(value, pl.Series):
            value = value.to_list()
        description = "an empty cell" if value is None else _VALUE_REPR.repr(value)
        raise ConfigError(f"{location}, column {column!r}: {description} ", *message_parts)


def read_table(
    path: StrPath,
    expected_columns: ExpectedColumns = (),
    *,
    is_data_row: Callable[[list[str]], bool] = lambda cells: False,
    keeps_text: Callable[[str], bool] | None = None,
    allow_equal_pair: bool = False,
    encoding: str = "utf-8",
) -> Table:
    """Reads a delimited text file, a Parquet file or a workbook.

    Args:
        path: The file. Its suffix selects the format, and the compression: `.gz`, `.bz2`,
            `.xz`, `.zst` or `.zip`.
        expected_columns: The accepted names of each required column. They distinguish the header
            from a title line above it.
        is_data_row: For a table that may have no header: given the cells of the first row,
            returns True if they are values and not column names.
        keeps_text: Given a column's name, returns True if its cells must remain strings. The
            other columns of a large file may be parsed as numbers. By default none is.
        allow_equal_pair: If True, the first two columns may have the same name.
        encoding: The encoding of a text file.

    Returns:
        The table. Its `frame` is a Polars `DataFrame`.

    Raises:
        InputError: The file is malformed. The message names the row, if one is at fault.
    """
    path = Path(path).expanduser()
    suffix = table_files.get_format_suffix(path)
    with _wrap_read_errors(path):
        content = table_files.read_decompressed(path)
        if suffix in _PARQUET_SUFFIXES:
            frame = pl.read_parquet(bytes(content))
            return Table(path, frame, pl.int_range(1, frame.height + 1, eager=True))
        if suffix in table_files.WORKBOOK_SUFFIXES:
            content = table_files.convert_workbook_to_csv(path, bytes(content), expected_columns)
        else:
            content = table_files.convert_to_utf8(content, encoding)
        if suffix == ".dat":
            content = bytes(content).replace(b"::", b"\t")  # MovieLens's separator
        if content[:14] == b"%%MatrixMarket":
            raise InputError(f"{path} is a Matrix Market file; save it with one row per entry")
        parser = TextParser(path, content, expected_columns)
        header = parser.get_header(is_data_row)
        frame, row_numbers = parser.parse_rows(header, keeps_text, allow_equal_pair)
    return Table(path, frame, row_numbers, header is not None, parser.layout.separator)


def write_table(path: StrPath, columns: Mapping[str, Any]) -> None:
    """Writes a CSV file atomically.

    Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe, which
    `read_table` removes.

    Args:
        path: The output file.
        columns: Maps each column name to a list, an array or a CPU tensor of shape [num_rows].
    """
    names = pl.Series(list(columns), dtype=pl.String)
    escaped_names = pl.select(escape_formula(pl.lit(names))).to_series()
    series = [pl.Series(values) for values in columns.values()]
    lengths = {len(values) for values in series}
    if len(lengths) > 1:
        raise ValueError(f"the columns for {path} differ in length: {sorted(lengths)}")
    frame = pl.DataFrame(dict(zip(escaped_names, series, strict=True)))
    frame = frame.with_columns(escape_formula(pl.col(pl.String)))
    with atomic_write(Path(path).expanduser()) as file:
        frame.write_csv(file, quote_style="non_numeric")


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not {error.encoding} text (byte {error.start}); save it as UTF-8, or set ",
            Parameter("encoding"),
            " to its encoding, such as 'cp1252' or 'utf-16'",
        ) from error
    except table_files.READ_ERRORS as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{path} cannot be read: {reason}") from error
