"""Ranking of a column's distinct values."""

import re
import unicodedata

import numpy as np
import polars as pl

from tar_ext.errors import InputError
from tar_ext.io.table import Table


def get_spelling_key(value: str) -> str:
    """Returns a key that ignores Unicode form, case, whitespace and a trailing period."""
    return re.sub(r"[\s\0]+|(?<=\w)\.$", "", unicodedata.normalize("NFKC", value).casefold())


def normalize_categories(table: Table, column: str, text: pl.Series) -> pl.Series:
    """Returns `text` in Unicode NFC, and raises an error if two values have one spelling key."""
    text = text.str.normalize("NFC")
    value_by_key: dict[str, str] = {}
    for value in text.drop_nulls().unique().sort():
        key = get_spelling_key(value)
        if key in value_by_key:
            raise InputError(
                f"{table.path}: column {column!r} has both {value_by_key[key]!r} and {value!r}; "
                "use one spelling, or rename one if they are different values"
            )
        value_by_key[key] = value
    return text


def compute_dense_ranks(sort_keys: pl.Series, text: pl.Series) -> tuple[np.ndarray, list[str]]:
    """Returns the 0-based dense rank of each key (-1 for null), and each rank's first `text`."""
    ranks = sort_keys.rank("dense").cast(pl.Int64).fill_null(0) - 1
    first_index = ranks.arg_unique()
    first_index = first_index.filter(ranks.gather(first_index) >= 0)
    names = text.gather(first_index).gather(ranks.gather(first_index).arg_sort())
    return ranks.to_numpy(writable=True), names.to_list()
