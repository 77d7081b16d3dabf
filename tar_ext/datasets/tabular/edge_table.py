"""Reading of an edge table, which must have one row per edge."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import torch
from scipy import sparse
from torch_geometric.data import Data

from tar_ext.datasets.edges import symmetrize_edges
from tar_ext.errors import ConfigError, InputError, Parameter
from tar_ext.io.column_names import is_row_index_name, normalize_column_name
from tar_ext.io.files import StrPath
from tar_ext.io.table import Table, read_table
from tar_ext.io.table_numbers import NumberParser

SOURCE_NAMES = ("source", "src", "from", "source_id", "from_id", "from_node_id", "node_1", "id_1")
TARGET_NAMES = ("target", "dst", "to", "target_id", "to_id", "to_node_id", "node_2", "id_2")
WEIGHT_NAMES = ("weight", "edge_weight", "weights")
MAX_EDGE_WEIGHT = 1e6  # the limit of `Graph`
_GENERATED_NAME = re.compile(r"column \d+")
_INDICATOR_NAME = re.compile(
    r"(is|has)?(edge|link(ed)?|connected|adjacen(t|cy)|exists|value|label|y|w|count|strength)"
    r"|column3"
)
_LIST_PATTERN = r"^[\[({]|\d[\s,;|]+\d"


@dataclass(frozen=True)
class EdgeTable:
    """An edge table with the roles of its columns.

    Attributes:
        table: The table.
        source_column: The column of source ids.
        target_column: The column of target ids.
        weight_column: The column of weights, or None.
        has_default_columns: True if the same columns are found again without their names.
    """

    table: Table
    source_column: str
    target_column: str
    weight_column: str | None
    has_default_columns: bool

    def get_endpoints(self) -> pl.Series:
        """Returns the ids of all sources, followed by those of all targets."""
        return pl.concat(map(self.table.get_text, (self.source_column, self.target_column)))


def read_edge_table(
    path: StrPath,
    id_candidates: Sequence[pl.Series],
    source_column: str | None,
    target_column: str | None,
    weight_column: str | None,
    directed: bool,
    encoding: str,
) -> EdgeTable:
    """Reads the table and finds its columns. `id_candidates` distinguish a header from an edge."""
    source_names = [source_column] if source_column else SOURCE_NAMES
    target_names = [target_column] if target_column else TARGET_NAMES
    uses_default_names = not source_column and not target_column
    known_ids = pl.concat(id_candidates)

    def is_data_row(cells: list[str]) -> bool:
        if not uses_default_names:
            return _GENERATED_NAME.fullmatch(source_column or "") is not None
        has_only_integers = all(cell.isdecimal() for cell in cells[:2])
        return cells[0] != "" and (has_only_integers or known_ids.is_in(cells[:2]).any())

    table = read_table(
        path,
        [source_names, target_names],
        is_data_row=is_data_row,
        keeps_text=lambda name: True,
        allow_equal_pair=True,
        encoding=encoding,
    )
    table.check_not_empty()
    if weight_column is None:
        weight_column = table.find_column(WEIGHT_NAMES)
    elif weight_column:
        weight_column = table.require_column([weight_column], "weight_column")

    columns = [table.find_column(source_names), table.find_column(target_names)]
    has_default_columns = uses_default_names
    if None in columns and uses_default_names:
        _check_one_row_per_edge(table, known_ids)
        other_columns = [
            name
            for name in table.frame.columns
            if name != table.find_column(WEIGHT_NAMES)
            and name != weight_column
            and not is_row_index_name(name)
        ]
        if not table.has_header and table.frame.width >= 2:
            _check_not_numbered_header(table, directed)
            _warn_about_unnamed_weights(table, weight_column)
            columns = list(table.frame.columns[:2])
        elif len(other_columns) == 2:
            is_reversed = columns[0] == other_columns[1] or columns[1] == other_columns[0]
            columns = list(other_columns[::-1] if is_reversed else other_columns)
            has_default_columns = False
    source = columns[0] or table.require_column(source_names, "source_column")
    target = columns[1] or table.require_column(target_names, "target_column")
    if len({source, target, weight_column}) < 3:
        raise ConfigError(
            Parameter("source_column"),
            ", ",
            Parameter("target_column"),
            " and ",
            Parameter("weight_column"),
            f" must differ, but got {source!r}, {target!r} and {weight_column!r}",
        )
    if weight_column is None:
        _check_no_absent_edges(table, [source, target])
    if table.frame[target].dtype.is_nested():
        raise InputError(f"{table.path}: column {target!r} has lists; save one row per edge")
    return EdgeTable(table, source, target, weight_column or None, has_default_columns)


def build_graph(edges: EdgeTable, node_ids: pl.Series, directed: bool, decimal: str | None) -> Data:
    """Returns a `Data` with `edge_index`, and with `edge_weight` if there is a weight column."""
    num_nodes = len(node_ids)
    edge_index = _lookup_node_indices(edges, node_ids)
    graph = Data(edge_index=torch.from_numpy(edge_index), num_nodes=num_nodes)
    if edges.weight_column is None:
        if not directed:
            graph.edge_index = symmetrize_edges(graph.edge_index, num_nodes)
        return graph

    weights = _parse_weights(edges.table, edges.weight_column, decimal)
    edge_index = edge_index[:, weights > 0]
    weights = weights[weights > 0]
    if not directed:
        edge_index, weights = _symmetrize_weighted_edges(edge_index, weights, num_nodes)
    if len(weights) > 0 and weights.max() > MAX_EDGE_WEIGHT:
        raise ConfigError(
            f"{edges.table.path}: an edge has the weight {weights.max():g}, above the limit of "
            f"{MAX_EDGE_WEIGHT:g}; rescale column {edges.weight_column!r}, or set ",
            Parameter("weight_column"),
            " to '' to ignore it",
        )
    graph.edge_index = torch.from_numpy(np.ascontiguousarray(edge_index))
    graph.edge_weight = torch.from_numpy(weights.astype(np.float32))
    return graph


def _check_one_row_per_edge(table: Table, known_ids: pl.Series) -> None:
    """Raises an error for a table without known column names that has another shape."""
    frame = table.frame
    if frame.width < 3 or frame.dtypes[2].is_nested():
        return
    first, second, third = (table.get_text(name) for name in frame.columns[:3])
    has_third_id = third.count() > 0 and third.is_in(known_ids.implode()).all()
    num_distinct = max(first.n_unique(), second.n_unique(), 8)
    if frame.width > 4 and abs(frame.width - frame.height) <= 1:
        shape = "an adjacency matrix"
    elif frame.height <= 3 < frame.width and has_third_id:
        shape = "an array of shape [2, num_edges]"
    elif table.has_header or not has_third_id:
        return
    elif third.has_nulls() or 2 * third.n_unique() > num_distinct:
        shape = "an adjacency list, since its third column has node ids too"
    else:
        return
    raise InputError(
        f"{table.path} appears to be {shape}; save it with one row per edge, below a header that "
        "names the columns source and target"
    )


def _check_not_numbered_header(table: Table, directed: bool) -> None:
    """Raises an error if the first row may be the header that pandas writes for an array."""
    is_numbered = table.frame.row(0) == tuple(map(str, range(table.frame.width)))
    # NetworkX and NumPy separate with spaces, and SNAP's files begin with comments.
    if not is_numbered or table.separator == " " or table.row_numbers[0] > 1:
        return
    source, target = table.frame[1:].get_columns()[:2]
    is_repeated = (source.is_in(["0", "1"]) & target.is_in(["0", "1"]) & (source != target)).any()
    if directed or table.frame.width > 2 or not is_repeated:  # else both readings are one graph
        raise ConfigError(
            f"{table.path} begins with 0, 1, which may be an edge or the header that pandas writes "
            "for unnamed columns. Set ",
            Parameter("source_column"),
            " and ",
            Parameter("target_column"),
            " to '0' and '1' if it is a header, or to 'column 1' and 'column 2' if it is an edge",
        )


def _check_no_absent_edges(table: Table, endpoint_columns: Sequence[str]) -> None:
    """Raises an error for a 0 that may mark a pair of nodes as not connected."""
    for column in table.frame.columns:
        is_indicator = _INDICATOR_NAME.fullmatch(normalize_column_name(column)) is not None
        if not is_indicator or column in endpoint_columns or table.frame[column].dtype.is_nested():
            continue
        table.check_cells(
            column,
            table.get_text(column).str.contains(r"(?i)^(0([.,]0+)?|false|no)$"),
            "may mean that there is no edge. To drop such rows, set ",
            Parameter("weight_column"),
            f" to {column!r}; to keep them, set it to ''",
        )


def _warn_about_unnamed_weights(table: Table, weight_column: str | None) -> None:
    if table.frame.width > 2 and weight_column is None:
        warnings.warn(
            f"{table.path} has no header, so only its first two columns are used; set "
            "weight_column='column 3' if the third has weights",
            stacklevel=4,
        )


def _lookup_node_indices(edges: EdgeTable, node_ids: pl.Series) -> np.ndarray:
    """Returns the edges as listed, as int64 [2, num_edges] indices into `node_ids`."""
    table = edges.table
    endpoints = pl.DataFrame(
        [table.get_text(edges.source_column), table.get_text(edges.target_column)]
    )
    indices = endpoints.select(pl.all().cast(pl.Enum(node_ids), strict=False).to_physical())
    for column in indices.columns:
        if not indices[column].has_nulls():
            continue
        unknown_mask = indices[column].is_null()
        table.check_cells(
            column,
            unknown_mask & endpoints[column].str.contains(_LIST_PATTERN),
            "is not a node id. If the table is an adjacency list, save it with one row per edge",
        )
        table.check_cells(
            column,
            unknown_mask,
            f"is not in the node table's column {node_ids.name!r}, whose first id is "
            f"{node_ids[0]!r}. Ids are compared as text; add the node, or check ",
            Parameter("id_column"),
        )
    return np.stack([column.to_numpy() for column in indices], dtype=np.int64)


def _parse_weights(table: Table, column: str, decimal: str | None) -> np.ndarray:
    remedy = (". To ignore the weights, set ", Parameter("weight_column"), " to ''")
    weights = NumberParser(table, [column], decimal).parse_column(column, *remedy)
    invalid_mask = (weights < 0).fill_null(True)
    table.check_cells(column, invalid_mask, "is not a weight of 0 or more; correct it", *remedy)
    return weights.to_numpy()


def _symmetrize_weighted_edges(
    edge_index: np.ndarray, weights: np.ndarray, num_nodes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Like `symmetrize_edges`. Repeated rows add up, and the larger of two directions applies."""
    source, target = edge_index
    weights = np.where(source == target, 0, weights)
    adjacency = sparse.csr_array((weights, (source, target)), shape=(num_nodes, num_nodes))
    symmetric = adjacency.maximum(adjacency.T).tocoo()  # sorted, and without zeros
    return np.stack(symmetric.coords, dtype=np.int64), symmetric.data
