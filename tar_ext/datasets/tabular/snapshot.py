"""Reads a later snapshot of a user's tables under the schema of a trained run."""

import warnings
from dataclasses import dataclass, field

import numpy as np
import torch
from torch_geometric.data import Data

from tar_ext.datasets.schema import FeatureColumn, TableSchema
from tar_ext.datasets.tabular.edge_table import build_graph, read_edge_table
from tar_ext.datasets.tabular.features import ParsedColumn, encode_features, parse_feature_column
from tar_ext.datasets.tabular.labels import match_labels
from tar_ext.datasets.tabular.node_ids import check_no_footer, get_node_ids
from tar_ext.errors import ConfigError, InputError
from tar_ext.io.files import StrPath
from tar_ext.io.table import read_table
from tar_ext.io.table_numbers import NumberParser


@dataclass(frozen=True)
class Snapshot:
    """A graph to predict on.

    Attributes:
        data: It has float32 `x` [num_nodes, num_features], which is not standardized, int64
            `edge_index` [2, num_edges], float32 `edge_weight` [num_edges] if the schema has a
            weight column, and int64 `y` [num_nodes], which indexes `class_names` and is -1 for an
            unlabeled node. Without a label column every node is unlabeled.
        node_ids: The user's id of each node.
        class_names: The schema's classes, followed by the labels that occur only in the snapshot.
            A model never predicts the latter, so their nodes count as misclassified.
    """

    data: Data
    node_ids: list[str] = field(repr=False)
    class_names: list[str]


def read_snapshot(edges: StrPath, nodes: StrPath, schema: TableSchema) -> Snapshot:
    """Reads two tables as `load_tables` read those from which it derived `schema`.

    Columns are matched by name, and other columns are ignored. A missing number becomes the
    training nodes' mean, and a category that no training node had sets no indicator.

    Args:
        edges: The edge table.
        nodes: The node table. Its label column is optional.
        schema: The `NodeTask.schema` of the task that was trained on.

    Returns:
        The snapshot. Node i is row i of `nodes`.

    Raises:
        InputError: A table is malformed, or lacks a column of the schema.
    """
    try:
        return _read_snapshot(edges, nodes, schema)
    except ConfigError as error:
        raise InputError(
            f"{error}. The options are those of the training run, so a snapshot must have the "
            "column names and the notation of the training tables"
        ) from error


def _read_snapshot(edges: StrPath, nodes: StrPath, schema: TableSchema) -> Snapshot:
    required_names = [schema.id_column, *(column.name for column in schema.feature_columns)]
    number_names = {column.name for column in schema.feature_columns if column.kind == "number"}
    table = read_table(
        nodes,
        [[schema.id_column]],
        keeps_text=None if schema.decimal == "," else lambda name: name not in number_names,
        encoding=schema.encoding,
    )
    matches = {name: table.find_column([name]) for name in required_names}
    missing_names = [name for name, match in matches.items() if match is None]
    if missing_names:
        raise InputError(
            f"{table.path} lacks {len(missing_names)} of the columns that the model was trained "
            f"with: {missing_names[:20]}; add them. Its columns are {table.frame.columns[:20]}"
        )
    table.check_not_empty()
    id_column, *feature_names = filter(None, matches.values())

    node_ids = get_node_ids(table, id_column)
    edge_table = read_edge_table(
        edges,
        [node_ids],
        schema.source_column,
        schema.target_column,
        schema.weight_column or "",
        schema.directed,
        schema.encoding,
    )
    data = build_graph(edge_table, node_ids, schema.directed, schema.decimal)
    check_no_footer(table, node_ids, data.edge_index)
    parser = NumberParser(table, feature_names, schema.decimal)
    columns = [
        _parse_expected_column(parser, name, expected)
        for name, expected in zip(feature_names, schema.feature_columns, strict=True)
    ]
    data.x = encode_features(table, columns, schema.feature_columns, data)
    y, class_names = match_labels(table, schema)
    data.y = torch.from_numpy(y)
    return Snapshot(data, node_ids.to_list(), class_names)


def _parse_expected_column(
    parser: NumberParser, name: str, expected: FeatureColumn
) -> ParsedColumn:
    column = parse_feature_column(parser, name, expected.kind)
    unseen_categories = sorted(set(column.categories) - set(expected.categories))
    if unseen_categories:
        warnings.warn(
            f"{parser.table.path}: column {name!r} has {len(unseen_categories):,} categories that "
            f"the model has no feature for, such as {unseen_categories[:5]}; they count as missing",
            stacklevel=2,
        )
    length = column.values.shape[1]
    if expected.kind != "vector" or length == len(expected.mean):
        return column
    if length == 1 and np.isnan(column.values).all():
        return column  # every vector is missing, and the imputed means are broadcast
    raise InputError(
        f"{parser.table.path}: the vectors in column {name!r} have {length} elements, but the "
        f"model was trained with {len(expected.mean)}"
    )
