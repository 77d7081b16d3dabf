"""Loads a user's interactions from an interaction table and an optional user table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl
import torch

from tar_ext.datasets.choices import check_shift
from tar_ext.datasets.column_order import get_sort_keys
from tar_ext.datasets.interactions.feedback import get_positive_mask
from tar_ext.datasets.interactions.splits import add_negative_interactions, split_interactions
from tar_ext.datasets.interactions.user_groups import select_group_members
from tar_ext.datasets.partition import GOOD_SEED
from tar_ext.datasets.task import InteractionTask
from tar_ext.errors import ConfigError, InputError, Parameter
from tar_ext.io.files import StrPath
from tar_ext.io.table import Table, read_table
from tar_ext.io.table_layout import ExpectedColumns
from tar_ext.io.table_numbers import NumberParser, is_mostly_true, replace_na_values

USER_NAMES = ("user_id", "user", "uid", "customer_id", "customer")
ITEM_NAMES = ("item_id", "item", "iid", "movie_id", "movie", "product_id", "product")
TIME_NAMES = ("timestamp", "time", "date", "datetime")

# The column names of files without a header, in the order of MovieLens's files.
_DEFAULT_INTERACTION_HEADER = ("user", "item", "rating", "timestamp")
_LIST_PATTERN = r"^\[.*\]$|^\w*\d([\s,;|]+\w*\d)+$"
_SHAPE_REMEDY = "save one row per interaction, below a header that names the columns user and item"
_DEFAULT_USER_HEADERS = {
    "u.user": ("user", "age", "gender"),
    "users.dat": ("user", "gender", "age"),
}


def load_interactions(
    interactions: StrPath,
    users: StrPath | None = None,
    *,
    shift: str = "group",
    user_column: str | None = None,
    item_column: str | None = None,
    time_column: str | None = None,
    rating_column: str | None = None,
    min_rating: float | None = None,
    group_column: str | None = None,
    group_value: str | float | None = None,
    train_bias: float | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    encoding: str = "utf-8",
    split_seed: int = GOOD_SEED,
) -> InteractionTask:
    """Reads user-item interactions (CSV, TSV, Parquet, MovieLens or RecBole) and splits them.

    The columns of an interaction table without a header are user, item, rating and time.

    Args:
        interactions: A table with one row per interaction. A duplicate (user, item) pair counts
            once, at its earliest time.
        users: A table with one row per user and the attribute that `group_column` names.
        shift: "group" splits each user's items at random, and tests on biased selections of
            users. "time" trains on the earliest interactions, and tests on later time windows.
        user_column: Defaults to `user_id` or a similar name.
        item_column: Defaults to `item_id` or a similar name.
        time_column: Defaults to `timestamp` or a similar name. Used only if `shift` is "time".
        rating_column: Defaults to `rating` or a similar name, if present. "" ignores ratings.
        min_rating: Interactions with a lower rating are not trained on, scored or recommended.
            By default all interactions are used, and a column that may hold negative feedback is
            an error.
        group_column: The attribute by which environments are selected. Without `users`, the
            attribute is the number of training interactions.
        group_value: For a text or binary attribute, the group is the users with this value;
            otherwise it is the users above this value. Defaults to the last of two values in
            sorted order, or to the median.
        train_bias: If set, only a selection of users with this bias contributes to the loss.
        decimal: The decimal separator, as in `load_tables`.
        date_format: The `strptime` format of a time column of non-ISO dates.
        encoding: The encoding of text files.
        split_seed: The random seed of the split and of the user selections.

    Returns:
        The task. It does not depend on the order of the rows.

    Raises:
        InputError: A table is malformed or ambiguous, or an argument is invalid.
    """
    check_shift(shift, ("group", "time"))
    if users is None and (group_column is not None or group_value is not None):
        parameter = "group_value" if group_column is None else "group_column"
        raise ConfigError(Parameter(parameter), " requires a user table; set ", Parameter("users"))
    if shift != "time" and time_column is not None:
        raise ConfigError(
            Parameter("time_column"), " has no effect unless ", Parameter("shift"), " is 'time'"
        )

    user_names = _get_column_names(user_column, USER_NAMES)
    item_names = _get_column_names(item_column, ITEM_NAMES)
    table = _read_table_with_default_header(
        interactions, [user_names, item_names], _DEFAULT_INTERACTION_HEADER, encoding
    )
    id_columns = _find_id_columns(table, user_names, item_names)
    frame = pl.DataFrame({role: _get_valid_ids(table, name) for role, name in id_columns.items()})
    if shift == "time":
        frame = frame.with_columns(time=_rank_times(table, time_column, decimal, date_format))
    other_columns = [name for name in table.frame.columns if name not in id_columns.values()]
    if time_column is not None:
        other_columns = [name for name in other_columns if name != table.find_column([time_column])]
    positive_mask = get_positive_mask(table, other_columns, rating_column, min_rating, decimal)
    if not positive_mask.any():
        raise InputError(f"{table.path} has no interaction rated {min_rating} or higher")
    positive_frame = frame.filter(positive_mask)

    group_members = None
    if users is not None:
        id_names = (*user_names, *USER_NAMES, "id")
        default_header = _DEFAULT_USER_HEADERS.get(Path(users).name.lower(), ("user",))
        user_ids = positive_frame["user"].unique()
        group_members = select_group_members(
            _read_table_with_default_header(users, [id_names], default_header, encoding, user_ids),
            id_names=id_names,
            user_ids=user_ids,
            group_column=group_column,
            group_value=group_value,
            decimal=decimal,
        )
    generator = torch.Generator().manual_seed(split_seed)
    task = split_interactions(table.name, positive_frame, group_members, train_bias, generator)
    if positive_mask.all():
        return task
    return add_negative_interactions(task, frame.filter(~positive_mask))


def _get_column_names(column: str | None, default_names: Sequence[str]) -> Sequence[str]:
    return default_names if column is None else [column]


def _read_table_with_default_header(
    path: StrPath,
    expected_columns: ExpectedColumns,
    default_header: Sequence[str],
    encoding: str,
    user_ids: pl.Series | None = None,
) -> Table:
    """Reads a table. A first row with an integer or one of `user_ids` is data, not a header."""

    def is_data_row(cells: list[str]) -> bool:
        has_user_id = user_ids is not None and cells[0] in user_ids
        return has_user_id or any(cell.isdecimal() for cell in cells)

    table = read_table(
        path,
        expected_columns,
        is_data_row=is_data_row,
        encoding=encoding,
    )
    table.check_not_empty()
    if table.has_header:
        return table
    first_row = [cell for cell in table.frame.row(0) if cell is not None]
    if len(first_row) > 1 and first_row == [str(index) for index in range(len(first_row))]:
        raise InputError(
            f"{table.path} begins with 0, 1, ..., which may be data or the header that pandas "
            f"writes for unnamed columns; save one row per record, with column names such as "
            f"{', '.join(default_header)}"
        )
    names = dict(zip(table.frame.columns, default_header, strict=False))
    return replace(table, frame=table.frame.rename(names))


def _find_id_columns(
    table: Table, user_names: Sequence[str], item_names: Sequence[str]
) -> dict[str, str]:
    """Returns the columns of the roles "user" and "item"."""
    _check_one_row_per_interaction(table, table.find_column(user_names))
    user_column = table.require_column(user_names, "user_column")
    item_column = table.require_column(item_names, "item_column")
    if user_column == item_column:
        raise ConfigError(
            Parameter("user_column"),
            " and ",
            Parameter("item_column"),
            f" both refer to column {user_column!r}",
        )
    if table.frame[item_column].dtype.is_nested():
        raise InputError(f"{table.path}: column {item_column!r} has lists; {_SHAPE_REMEDY}")
    list_mask = table.get_text(item_column).str.contains(_LIST_PATTERN)
    if is_mostly_true(list_mask):
        table.check_cells(item_column, list_mask, f"is a list of items; {_SHAPE_REMEDY}")
    return {"user": user_column, "item": item_column}


def _check_one_row_per_interaction(table: Table, user_column: str | None) -> None:
    """Raises an error for an adjacency list, a user-item matrix or a transposed array."""
    frame = table.frame
    first_column = frame[user_column] if user_column else frame.to_series()
    has_one_row_per_user = frame.height > 2 and first_column.is_unique().all()
    if table.has_header and (user_column is None or frame.width <= 4):
        has_one_row_per_user = False
    has_unnamed_columns = not table.has_header and frame.width > len(_DEFAULT_INTERACTION_HEADER)
    if has_one_row_per_user or has_unnamed_columns:
        raise InputError(
            f"{table.path} has {frame.width} columns and {first_column.n_unique():,} distinct "
            f"users in {frame.height:,} rows, so it may be an adjacency list or a matrix, or "
            f"begin with a row index; {_SHAPE_REMEDY}"
        )


def _get_valid_ids(table: Table, column: str) -> pl.Series:
    """Returns the ids. Among integer ids, an NA marker or both 1 and 1.0 are an error."""
    ids = table.get_ids(column)
    unique_ids = ids.unique()
    non_na_ids = replace_na_values(unique_ids)
    if non_na_ids.str.contains(r"^\d+(\.0)?$").all():
        float_duplicate_mask = unique_ids.is_in((unique_ids + ".0").implode())
        invalid_ids = unique_ids.filter(non_na_ids.is_null() | float_duplicate_mask)
        table.check_cells(
            column,
            ids.is_in(invalid_ids.implode()),
            "is a missing value, or another id in a second notation; correct it",
        )
    return ids


def _rank_times(
    table: Table, time_column: str | None, decimal: str | None, date_format: str | None
) -> pl.Series:
    """Returns the dense rank of each row's time."""
    column = table.require_column(_get_column_names(time_column, TIME_NAMES), "time_column")
    parser = NumberParser(table, [column], decimal)
    sort_keys, is_time = get_sort_keys(parser, column, date_format)
    if not is_time and not parser.is_numeric(column):
        parser.parse_column(column)  # raises an error for text
    table.check_cells(column, sort_keys.is_null(), "is not a time; fill it in or delete the row")
    return sort_keys.rank("dense").cast(pl.Int64)
