"""Separates the positive interactions of a table from its negative feedback."""

import re
from collections.abc import Sequence

import polars as pl

from tar_ext.errors import Parameter
from tar_ext.io.column_names import is_id_name, is_row_index_name, is_time_name, split_words
from tar_ext.io.table import Table
from tar_ext.io.table_numbers import NumberParser

RATING_NAMES = ("rating", "label", "stars", "click", "clicked", "is_click", "like", "liked")
_FEEDBACK_WORD = re.compile(
    r"(click|like|dislike|purchas|bought|buy|conver|watch|play|listen|view|dwell|feedback|label"
    r"|interact|recommend|respon|reward)[a-z]*"
)
_NEGATIVE_TEXT = (
    r"(?i)^(n|f|no|false|neg(ative)?|dislike[ds]?|skip(ped)?|ignored?|dismiss(ed)?|reject(ed)?"
    r"|impression|(thumbs?[ _-]?)?down(voted?)?|(no|not|non)[ _-]\w+)$"
)


def get_positive_mask(
    table: Table,
    other_columns: Sequence[str],
    rating_column: str | None,
    min_rating: float | None,
    decimal: str | None,
) -> pl.Series:
    """Returns the mask of rows rated at least `min_rating`, or of all rows if it is None.

    `other_columns` are the columns besides the user, the item and the time. Unless the user has
    set `rating_column`, an error is raised if one of them may hold negative feedback.
    """
    all_rows_mask = pl.repeat(True, table.frame.height, eager=True)
    if rating_column == "" and min_rating is None:
        return all_rows_mask
    names = RATING_NAMES if rating_column is None else [rating_column]
    column = table.find_column(names)
    if rating_column is not None or min_rating is not None:
        column = table.require_column(names, "rating_column")
    if rating_column is None:
        for name in other_columns:
            if name != column and _may_be_feedback(name, has_rating=column is not None):
                _check_no_negative_feedback(NumberParser(table, [name], decimal), name)
    if column is None:
        return all_rows_mask

    parser = NumberParser(table, [column], decimal)
    if not parser.is_numeric(column):
        table.check_cells(
            column,
            table.get_text(column).is_not_null(),
            "is not a numeric rating; keep only the positive interactions, and set ",
            Parameter("rating_column"),
            " to ''",
        )
    ratings = parser.parse_column(column)
    if min_rating is not None:
        return (ratings >= min_rating).fill_null(False)
    table.check_cells(
        column,
        _get_negative_mask(ratings),
        "may be negative feedback; set ",
        Parameter("min_rating"),
        " to the lowest rating of a positive interaction",
    )
    return all_rows_mask


def _may_be_feedback(name: str, has_rating: bool) -> bool:
    if is_id_name(name) or is_row_index_name(name):
        return False
    if any(_FEEDBACK_WORD.fullmatch(word) for word in split_words(name)):
        return True
    return not has_rating and not is_time_name(name)


def _get_negative_mask(feedback: pl.Series) -> pl.Series:
    """A value of 0 or less is negative, and so is an empty cell in a column of ones."""
    is_flag = feedback.count() > 0 and (feedback == 1).all()
    return (feedback <= 0).fill_null(is_flag)


def _check_no_negative_feedback(parser: NumberParser, column: str) -> None:
    table = parser.table
    if table.frame[column].dtype.is_nested():
        return
    ignore_remedy = (" To use every row, set ", Parameter("rating_column"), " to ''")
    if parser.is_numeric(column):
        table.check_cells(
            column,
            _get_negative_mask(parser.parse_column(column, ".", *ignore_remedy)),
            "may be negative feedback. Set ",
            Parameter("rating_column"),
            " to the column of feedback, and ",
            Parameter("min_rating"),
            " to the lowest value of a positive interaction.",
            *ignore_remedy,
        )
        return
    text = table.get_text(column)
    values = text.drop_nulls().unique()
    # F is also a gender, and N a region.
    is_letter_code = (values.str.len_chars() == 1).all()
    if len(values) > 10 or (is_letter_code and not values.str.contains("(?i)[ynft]").all()):
        return
    table.check_cells(
        column,
        text.str.contains(_NEGATIVE_TEXT),
        "may be negative feedback; delete the rows that are not positive interactions.",
        *ignore_remedy,
    )
