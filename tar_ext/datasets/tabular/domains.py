"""The domains of a node table, and the marker of a split by time."""

from collections.abc import Sequence

import numpy as np
import polars as pl
import torch
from torch_geometric.data import Data

from tar_ext.datasets.column_order import get_sort_keys
from tar_ext.datasets.domain_bins import Ranking
from tar_ext.datasets.domain_order import has_split_names
from tar_ext.datasets.splits import count_neighbors
from tar_ext.datasets.tabular.feature_selection import is_mask_name
from tar_ext.errors import ConfigError, Parameter
from tar_ext.io.column_names import is_time_name
from tar_ext.io.table import Table
from tar_ext.io.table_categories import compute_dense_ranks
from tar_ext.io.table_numbers import NumberParser, replace_na_values


def rank_by_degree(graph: Data) -> Ranking:
    degrees, ranks = np.unique(count_neighbors(graph).numpy(), return_inverse=True)
    return Ranking(ranks, [f"degree {degree}" for degree in degrees], is_time=False)


def rank_by_column(
    parser: NumberParser,
    column: str,
    y: np.ndarray,
    date_format: str | None,
    domain_order: Sequence[str] | None,
) -> Ranking:
    """Ranks the nodes by `column`, in which every labeled node must have a value."""
    table = parser.table
    if domain_order is None:
        _check_not_split(table, column)
        remedy = (", or list them from first to last in ", Parameter("domain_order"))
        sort_keys, is_time = get_sort_keys(parser, column, date_format, remedy)
    else:
        sort_keys = _get_list_positions(table, column, [str(name) for name in domain_order])
        is_time = is_time_name(column)
    ranking = Ranking(*compute_dense_ranks(sort_keys, table.get_text(column)), is_time)
    table.check_cells(
        column,
        pl.Series((ranking.ranks < 0) & (y >= 0)),
        "leaves a labeled node without a domain; fill it in",
    )
    return ranking


def mark_split_by_time(data: Data, ranking: Ranking, temporal: bool | None) -> None:
    """Sets `data.time_rank` if the domains are times and no test node precedes a training node."""
    ranks = torch.from_numpy(ranking.ranks)
    last_train_rank = ranks[data.train_mask].max()
    test_ranks = ranks[data.test_mask]
    is_chronological = test_ranks.min() >= last_train_rank and test_ranks.max() > last_train_rank
    if temporal and not is_chronological:
        raise ConfigError(
            Parameter("temporal"),
            " requires a split whose test nodes follow its training nodes in ",
            Parameter("domain_column"),
        )
    if is_chronological and (ranking.is_time if temporal is None else temporal):
        data.time_rank = ranks


def _check_not_split(table: Table, column: str) -> None:
    values = table.get_text(column).drop_nulls().unique()
    is_mask = len(values) <= 3 and is_mask_name(column)
    if is_mask or has_split_names(values.to_list()):
        raise ConfigError(
            f"{table.path}: column {column!r} assigns nodes to splits, so it has no domains. Pass "
            "a column with the values train, val and test as ",
            Parameter("split_column"),
            ", and omit ",
            Parameter("domain_column"),
        )


def _get_list_positions(table: Table, column: str, domain_order: list[str]) -> pl.Series:
    text = table.get_text(column)
    positions = {name: position for position, name in enumerate(domain_order)}
    sort_keys = text.replace_strict(positions, default=None, return_dtype=pl.Int64)
    table.check_cells(
        column,
        sort_keys.is_null() & replace_na_values(text).is_not_null(),
        "is not listed in ",
        Parameter("domain_order"),
    )
    return sort_keys
