"""Selection and validation of the node table's id column."""

from collections.abc import Sequence

import polars as pl
from torch import Tensor

from tar_ext.errors import ConfigError, Parameter
from tar_ext.io.column_names import is_id_name, is_row_index_name
from tar_ext.io.table import Table

ID_NAMES = ("id", "node_id", "node")
_FOOTER_PATTERN = r"(?i)^((grand |sub)?totals?|sum|```):?$"
_NUM_SAMPLE_ROWS = 100


def get_node_ids(table: Table, id_column: str) -> pl.Series:
    """Returns the ids as text, and raises an error if one is missing or repeated."""
    node_ids = table.get_ids(id_column)
    table.check_cells(
        id_column,
        ~node_ids.is_first_distinct(),
        "duplicates an earlier id; check ",
        Parameter("id_column"),
    )
    return node_ids


def find_id_candidates(table: Table, id_column: str | None, label_column: str) -> list[pl.Series]:
    """Returns the columns that may be the id, as text. The first one is the default."""
    if id_column is not None:
        return [get_node_ids(table, table.require_column([id_column], "id_column"))]
    names = [name for name in table.frame.columns if name != label_column]
    default_column = table.find_column(ID_NAMES)
    if default_column is not None:
        other_names = [name for name in names if name != default_column and is_id_name(name)]
        return [get_node_ids(table, default_column), *_get_keys(table, other_names)]
    keys = _get_keys(table, sorted(names, key=is_row_index_name))
    first_column = table.frame.columns[0]
    if not keys and first_column == label_column:
        table.require_column(ID_NAMES, "id_column")
    return keys or [get_node_ids(table, first_column)]


def choose_ids(table: Table, candidates: list[pl.Series], endpoints: pl.Series) -> pl.Series:
    """Returns the candidate to which the edges' `endpoints` refer, or raises if there are several.

    If no candidate contains all endpoints, it returns the one in which the fewest are missing.
    """
    if len(candidates) == 1:
        return candidates[0]
    endpoints = endpoints.drop_nulls().unique()
    num_matches = {ids.name: ids.is_in(endpoints.implode()).sum() for ids in candidates}
    best = max(candidates, key=lambda ids: num_matches[ids.name])
    if num_matches[best.name] < len(endpoints):
        return best
    for other in candidates:
        # A row number contains all endpoints by accident if the real ids lack a few of them.
        precedes_best = other is candidates[0] and 2 * num_matches[other.name] > len(endpoints)
        if (num_matches[other.name] == len(endpoints) or precedes_best) and not other.equals(best):
            raise ConfigError(
                f"{table.path}: the edges may refer to column {best.name!r} or to column "
                f"{other.name!r}; set ",
                Parameter("id_column"),
            )
    return best


def check_no_footer(table: Table, node_ids: pl.Series, edge_index: Tensor) -> None:
    """Raises an error if the last row has no edges and an id such as "Total"."""
    is_footer = node_ids.tail(1).str.contains(_FOOTER_PATTERN).item()
    if is_footer and not (edge_index == len(node_ids) - 1).any():
        table.check_cells(
            node_ids.name,
            table.row_numbers == table.row_numbers[-1],
            "has no edges and appears to be a footer, not a node; delete the row",
        )


def _get_keys(table: Table, names: Sequence[str]) -> list[pl.Series]:
    """Returns the columns among `names` that have a distinct value in each row, as text."""
    keys = []
    for name in names:
        sample = table.frame[name].head(_NUM_SAMPLE_ROWS)
        if sample.dtype.is_nested() or not sample.is_unique().all():
            continue
        numbers = sample.cast(pl.Float64, strict=False)
        if name != table.frame.columns[0] and (numbers % 1 != 0).any():
            continue
        ids = table.get_text(name)
        if not ids.has_nulls() and ids.n_unique() == len(ids):
            keys.append(ids)
    return keys
