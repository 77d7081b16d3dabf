"""Orders the rows of a table by a column of dates, periods, numbers or text."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import polars as pl

from tar_ext.datasets.domain_order import AmbiguousOrderError, infer_text_order
from tar_ext.errors import ConfigError, Parameter
from tar_ext.io.column_names import is_time_name
from tar_ext.io.table import Table
from tar_ext.io.table_categories import normalize_categories
from tar_ext.io.table_numbers import (
    ISO_DATE_PATTERN,
    NumberParser,
    is_mostly_true,
    replace_na_values,
)

_NUM_SAMPLE_ROWS = 1000
_YEAR = r"(19|20)\d\d"
_PERIOD_CODE_PREFILTER = r"^[\d.]{4,8}$"
# Years, YYYYMM, YYYYMMDD, and Unix times since 2001 in seconds, milliseconds or finer units.
_NUMERIC_TIME_PATTERN = rf"^({_YEAR}([0-5]\d)?([0-3]\d)?|1\d{{9}}(\d{{3}})*)(\.\d+)?$"


class SortKeys(NamedTuple):
    """The sort key of each row, or null if it has no value, and whether the keys are times."""

    keys: pl.Series
    is_time: bool


def get_sort_keys(
    parser: NumberParser, column: str, date_format: str | None, remedy: Sequence[str] = ()
) -> SortKeys:
    """Returns the order of the values of `column`, and raises an error if it is ambiguous.

    `remedy` are `ConfigError` parts that are appended to that error.
    """
    table = parser.table
    text = table.get_text(column)
    if date_format or is_mostly_true(text.str.contains(ISO_DATE_PATTERN)):
        return _order_dates(table, column, date_format)
    try:
        if parser.is_numeric(column):
            return _order_numbers(parser, column)
        return _order_text(table, column)
    except AmbiguousOrderError:
        examples = text.drop_nulls().unique(maintain_order=True).head(4).to_list()
        raise ConfigError(
            f"{table.path}: the order of the values in column {column!r}, such as {examples}, is "
            "ambiguous. Replace them with numbers or ISO dates, or set ",
            Parameter("date_format"),
            " to their format, such as '%d/%m/%Y'",
            *remedy,
        ) from None


def _order_dates(table: Table, column: str, date_format: str | None) -> SortKeys:
    text = replace_na_values(table.get_text(column))
    try:
        dates = text.str.to_datetime(date_format, time_zone="UTC", strict=False)
    except pl.exceptions.PolarsError as error:
        raise ConfigError(
            f"{table.path}: column {column!r} cannot be read as dates; check ",
            Parameter("date_format"),
            f" ({error})",
        ) from error
    if date_format and dates.null_count() > text.null_count():
        # Polars requires zero-padded numbers in some formats, such as "%Y.%m".
        values = text.drop_nulls().unique()
        parsed = pl.Series([_parse_date(value, date_format) for value in values], dtype=dates.dtype)
        dates = dates.fill_null(text.replace_strict(values, parsed, default=None))
    table.check_cells(
        column,
        dates.is_null() & text.is_not_null(),
        f"is not a date in the format {date_format or 'of the other rows'}; correct it or set ",
        Parameter("date_format"),
    )
    return SortKeys(dates, is_time=True)


def _parse_date(text: str, date_format: str) -> datetime | None:
    try:
        return datetime.strptime(text, date_format)
    except ValueError:
        return None


def _order_numbers(parser: NumberParser, column: str) -> SortKeys:
    text = parser.table.get_text(column).drop_nulls()
    values = replace_na_values(text.head(_NUM_SAMPLE_ROWS)).drop_nulls()
    if values.str.contains(_PERIOD_CODE_PREFILTER).all():
        values = replace_na_values(text.unique()).drop_nulls()
        has_short_year = is_time_name(column) and _has_short_year(values)
        if len(values) > 1 and (has_short_year or _is_period_code(values)):
            raise AmbiguousOrderError
    is_time = is_time_name(column) or values.str.contains(_NUMERIC_TIME_PATTERN).all()
    return SortKeys(parser.parse_column(column), is_time)


def _has_short_year(values: pl.Series) -> bool:
    """Returns True for values such as 1219 and 0120, which may begin with the month or the day."""
    is_date = values.str.contains(r"^(0[1-9]|[1-3]\d)\d\d(\d\d)?$").all()
    return is_date and values.str.starts_with("0").any()


def _is_period_code(values: pl.Series) -> bool:
    """Returns True for periods such as 3.2020, 032020 or 2020.10, which do not sort as numbers."""
    if values.str.contains(rf"^{_YEAR}(\.?[0-5]?\d|\d{{3,4}})$").all():
        is_decimal_year = values.str.contains(r"\.(0|25|5)$").all()
        return values.str.len_chars().n_unique() > 1 and not is_decimal_year
    # A spreadsheet shortens the number 3.2020 to 3.202.
    return values.str.contains(rf"^(\d{{1,4}}{_YEAR}|\d\d?\.(19|20)\d\d?)$").all()


def _order_text(table: Table, column: str) -> SortKeys:
    text = normalize_categories(table, column, table.get_text(column))
    values = replace_na_values(text.unique()).drop_nulls().to_list()
    order = infer_text_order(values, is_time_name(column))
    if order.is_alphabetical:  # among plain names, NA is a name too
        return SortKeys(text, is_time=False)
    sort_keys = text.replace_strict(values, order.ranks, default=None)
    return SortKeys(sort_keys, order.is_time)
