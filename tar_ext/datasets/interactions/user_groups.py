"""Derives the binary user group, by which environments are selected, from a user table."""

import warnings
from collections.abc import Sequence

import polars as pl

from tar_ext.errors import ConfigError, InputError, Parameter
from tar_ext.io.column_names import is_row_index_name
from tar_ext.io.table import Table
from tar_ext.io.table_numbers import ISO_DATE_PATTERN, NumberParser, replace_na_values


def select_group_members(
    table: Table,
    *,
    id_names: Sequence[str],
    user_ids: pl.Series,
    group_column: str | None,
    group_value: str | float | None,
    decimal: str | None,
) -> pl.Series:
    """Returns those of `user_ids` that are in the group.

    Args:
        table: The user table. Rows of users outside `user_ids` are ignored.
        id_names: The accepted names of the id column.
        user_ids: The distinct ids of the users that have an interaction.
        group_column: As in `load_interactions`.
        group_value: As in `load_interactions`.
        decimal: As in `load_interactions`.
    """
    id_column = _find_id_column(table, id_names, user_ids)
    table = _filter_active_users(table, id_column, user_ids)
    group_column = _resolve_group_column(table, id_column, group_column)
    group_mask = _compute_group_mask(table, group_column, group_value, decimal)
    num_missing = len(user_ids) - group_mask.count()
    if num_missing > 0:
        warnings.warn(
            f"{table.path} has no {group_column!r} for {num_missing:,} users, who are treated as "
            "outside the group",
            stacklevel=3,
        )
    return table.get_text(id_column).filter(group_mask.fill_null(False))


def is_above_median(values: pl.Series) -> pl.Series:
    """Returns the mask of values above the median, or of the maximum if none is above it."""
    ranks = values.rank("dense")
    median_rank = ranks.median() or 0
    max_rank = ranks.max() or 0
    return ranks > min(median_rank, max_rank - 1)  # type: ignore[operator]


def _find_id_column(table: Table, id_names: Sequence[str], user_ids: pl.Series) -> str:
    """Returns the column that contains the most `user_ids`, preferring those in `id_names`."""
    columns = [name for name, dtype in table.frame.schema.items() if not dtype.is_nested()]
    named_columns = list(filter(None, (table.find_column([name]) for name in id_names)))
    num_matches = {
        name: user_ids.is_in(table.get_text(name).implode()).sum()
        for name in named_columns or sorted(columns, key=is_row_index_name)
    }
    best = max(num_matches, key=num_matches.__getitem__)
    if named_columns:
        return best
    for name, count in num_matches.items():
        ids = table.get_text(name)
        is_key = 2 * count > num_matches[best] and ids.is_unique().all()
        is_rival = is_key and (count == num_matches[best] or not is_row_index_name(name))
        if is_rival and not ids.equals(table.get_text(best)):
            raise InputError(
                f"{table.path}: the user ids may be in column {best!r} or in column {name!r}; name "
                "the id column user_id"
            )
    return best


def _filter_active_users(table: Table, id_column: str, user_ids: pl.Series) -> Table:
    ids = table.get_text(id_column)
    active_mask = ids.is_in(user_ids.implode()).fill_null(False)
    if not active_mask.any():
        raise InputError(
            f"{table.path}: column {id_column!r} contains none of the interactions' user ids, such "
            f"as {user_ids.min()!r}. Ids are compared as text; name the id column user_id"
        )
    duplicate_mask = active_mask & ~ids.is_first_distinct()
    table.check_cells(id_column, duplicate_mask, "duplicates an earlier user")
    return table.filter_rows(active_mask)


def _resolve_group_column(table: Table, id_column: str, group_column: str | None) -> str:
    if group_column is not None:
        return table.require_column([group_column], "group_column")
    attribute_columns = [
        name for name in table.frame.columns if name != id_column and not is_row_index_name(name)
    ]
    if len(attribute_columns) != 1:
        raise ConfigError(
            f"{table.path}: set ", Parameter("group_column"), f" to one of {attribute_columns[:20]}"
        )
    return attribute_columns[0]


def _compute_group_mask(
    table: Table, column: str, group_value: str | float | None, decimal: str | None
) -> pl.Series:
    """Returns the mask of rows in the group, with null where the attribute is missing."""
    parser = NumberParser(table, [column], decimal)
    text = table.get_text(column).str.to_lowercase()
    group_text = str(group_value).lower()
    if group_text not in text:  # an NA marker that is the group's value is real, such as a region
        text = replace_na_values(text)
    unique_values = text.drop_nulls().unique().sort()
    is_binary = len(unique_values) == 2

    if is_binary and group_value is not None and group_text in unique_values:
        return text == group_text
    if parser.is_numeric(column):
        if group_value is None:
            return is_above_median(parser.parse_column(column))
        threshold = _parse_threshold(group_value, column)
        return parser.parse_column(column) > threshold
    if len(unique_values) > 0 and unique_values.str.contains(ISO_DATE_PATTERN).all():
        return _compare_dates(table, column, text, group_value)
    if group_value is not None:
        return text == group_text
    if not is_binary:
        raise ConfigError(
            f"{table.path}: set ",
            Parameter("group_value"),
            f" to one of the values of column {column!r}: {unique_values[:20].to_list()}",
        )
    return text == unique_values[1]


def _compare_dates(
    table: Table, column: str, text: pl.Series, group_value: str | float | None
) -> pl.Series:
    """Returns the mask of ISO dates after `group_value`, or after the median."""
    dates = text.str.to_uppercase().str.to_datetime(time_zone="UTC", strict=False)
    table.check_cells(column, dates.is_null() & text.is_not_null(), "is not an ISO date")
    if group_value is None:
        return is_above_median(dates)
    threshold = pl.Series([str(group_value)])
    if threshold.str.contains(ISO_DATE_PATTERN).item():
        threshold = threshold.str.to_datetime(time_zone="UTC", strict=False)
    if threshold.dtype == pl.String or threshold.has_nulls():
        raise ConfigError(
            Parameter("group_value"),
            f" must be a date such as '2020-06-01' for column {column!r}, but got {group_value!r}",
        )
    return dates > threshold


def _parse_threshold(group_value: str | float, column: str) -> float:
    try:
        return float(group_value)
    except ValueError:
        raise ConfigError(
            Parameter("group_value"),
            f" must be a number because column {column!r} is numeric, but got {group_value!r}",
        ) from None
