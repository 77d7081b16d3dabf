"""Loads a user's graph from an edge table and a node table."""

from collections.abc import Collection, Sequence

import numpy as np
import torch

from tar_ext.datasets.choices import check_shift
from tar_ext.datasets.domain_bins import Ranking, bin_domains
from tar_ext.datasets.partition import GOOD_SEED
from tar_ext.datasets.schema import TableSchema
from tar_ext.datasets.splits import SHIFTS, split_graph
from tar_ext.datasets.structural import STRUCTURAL_SHIFTS, get_domain_names
from tar_ext.datasets.tabular import domains, features
from tar_ext.datasets.tabular.edge_table import build_graph, read_edge_table
from tar_ext.datasets.tabular.feature_selection import select_features
from tar_ext.datasets.tabular.format_1 import Format1Migration
from tar_ext.datasets.tabular.labels import parse_labels
from tar_ext.datasets.tabular.node_ids import (
    ID_NAMES,
    check_no_footer,
    choose_ids,
    find_id_candidates,
)
from tar_ext.datasets.tabular.split_column import split_by_column
from tar_ext.datasets.task import Metric, NodeTask, compute_feature_checksum
from tar_ext.errors import ConfigError, Parameter
from tar_ext.io.column_names import normalize_column_name
from tar_ext.io.files import StrPath
from tar_ext.io.table import Table, read_table
from tar_ext.io.table_numbers import NumberParser


def load_tables(
    edges: StrPath,
    nodes: StrPath,
    *,
    shift: str = "covariate",
    id_column: str | None = None,
    label_column: str = "label",
    missing_labels: Collection[str] | None = None,
    split_column: str | None = None,
    domain_column: str | None = None,
    domain_order: Sequence[str] | None = None,
    descending: bool | None = None,
    temporal: bool | None = None,
    feature_columns: Sequence[str] | None = None,
    categorical_columns: Sequence[str] = (),
    ignore_columns: Sequence[str] = (),
    standardize: bool = True,
    source_column: str | None = None,
    target_column: str | None = None,
    weight_column: str | None = None,
    directed: bool = False,
    metric: Metric = "accuracy",
    decimal: str | None = None,
    date_format: str | None = None,
    encoding: str = "utf-8",
    split_seed: int = GOOD_SEED,
) -> NodeTask:
    """Reads a graph from two tables (delimited text, Parquet or workbooks) and splits it.

    Args:
        edges: A table with one row per edge and the ids of its source and target.
        nodes: A table with one row per node: its id, its label and any features.
        shift: A shift of `split_graph`, such as "covariate", "locality" or "none".
        id_column: Defaults to `id`, `node_id` or `node`, or otherwise the only column that
            contains the edges' ids.
        label_column: The column of class labels. An empty cell means unlabeled.
        missing_labels: Further labels that mean unlabeled, such as "-1". If it includes "", a
            label such as "NA" that is not listed is a class.
        split_column: A column with the values train, val and test, which replaces `shift`.
        domain_column: A column of numbers, dates, periods or text to split by. By default the
            split is by degree.
        domain_order: The values of `domain_column` from first to last. By default it is inferred.
        descending: If True, a covariate split trains on the highest domains. Defaults to True
            only for a split by degree.
        temporal: If True, `data.time_rank` is set, so a run trains without the later nodes.
            Defaults to True if the domains are times and the test nodes are the latest.
        feature_columns: Defaults to all other columns of numbers, vectors or categories, except
            ids, masks and copies of the label. If there are none, the features are 1 and
            log(1 + degree).
        categorical_columns: Feature columns that are one-hot encoded whatever their content.
        ignore_columns: Columns that are not features.
        standardize: If True, a run scales each numeric feature to mean 0 and variance 1 over the
            training nodes. `data.x` is never scaled; see `TableSchema.standardize`.
        source_column: Defaults to `source`, `src`, `from` or a similar name, or otherwise the
            first column.
        target_column: Defaults to `target`, `dst`, `to` or a similar name, or otherwise the
            second column.
        weight_column: Defaults to `weight` or `edge_weight`, if present. "" ignores weights.
        directed: If True, edges are kept as listed. Otherwise they are symmetrized, and
            duplicates and self loops are removed.
        metric: "accuracy", or "roc_auc" for two classes.
        decimal: The decimal separator, "." or ",". Required only for ambiguous numbers such as
            1,234.
        date_format: The `strptime` format of a domain column of non-ISO dates, such as "%d/%m/%Y".
        encoding: The encoding of text files.
        split_seed: The random seed of the split.

    Returns:
        The task. Node i is row i of `nodes`, and `data.x` is [num_nodes, num_features].

    Raises:
        InputError: A table is malformed or ambiguous, or an argument is invalid.
    """
    check_shift(shift, SHIFTS if split_column is None else ("covariate", "none"))
    _check_not_strings(
        missing_labels=missing_labels,
        domain_order=domain_order,
        feature_columns=feature_columns,
        categorical_columns=categorical_columns,
        ignore_columns=ignore_columns,
    )
    if shift in STRUCTURAL_SHIFTS and domain_column is not None:
        raise ConfigError(
            Parameter("domain_column"),
            f" does not apply to shift {shift!r}, which derives its domains from the edges",
        )
    if domain_column is None and (domain_order is not None or temporal):
        parameter = "temporal" if temporal else "domain_order"
        raise ConfigError(Parameter(parameter), " requires ", Parameter("domain_column"))

    text_columns = [id_column, split_column, domain_column, *ID_NAMES, *categorical_columns]
    table = _read_node_table(nodes, label_column, text_columns, decimal, encoding)
    label_column = table.require_column([label_column], "label_column")
    if split_column is not None:
        split_column = table.require_column([split_column], "split_column")
    if domain_column is not None:
        domain_column = table.require_column([domain_column], "domain_column")

    id_candidates = find_id_candidates(table, id_column, label_column)
    edge_table = read_edge_table(
        edges, id_candidates, source_column, target_column, weight_column, directed, encoding
    )
    node_ids = choose_ids(table, id_candidates, edge_table.get_endpoints())
    data = build_graph(edge_table, node_ids, directed, decimal)
    check_no_footer(table, node_ids, data.edge_index)
    if label_column in (node_ids.name, domain_column):
        parameter = "domain_column" if label_column == domain_column else "id_column"
        raise ConfigError(Parameter(parameter), f" must differ from the label, {label_column!r}")
    labels = parse_labels(table, label_column, missing_labels)
    _check_metric(metric, label_column, len(labels.class_names))
    data.y = torch.from_numpy(labels.y)

    reserved_columns = [node_ids.name, label_column, split_column]
    reserved_columns += _resolve_columns(table, ignore_columns, "ignore_columns", ())
    value_columns = [name for name in table.frame.columns if name not in reserved_columns]
    parser = NumberParser(table, value_columns, decimal)
    if domain_column is None:
        ranking = domains.rank_by_degree(data)
    else:
        ranking = domains.rank_by_column(parser, domain_column, labels.y, date_format, domain_order)
    if split_column is not None:
        data = split_by_column(table, split_column, data, ranking.ranks, split_seed)
    elif shift in STRUCTURAL_SHIFTS:
        data = split_graph(data, shift=shift, seed=split_seed)
        ranking = Ranking(data.domain_id.numpy(), get_domain_names(shift), is_time=False)
    else:
        if shift != "none":
            _check_multiple_domains(table, ranking, labels.y)
        if descending is None:
            descending = domain_column is None
        data = split_graph(data, ranking.ranks, shift, descending=descending, seed=split_seed)
    domains.mark_split_by_time(data, ranking, temporal)
    binned = ranking if domain_column is None else bin_domains(data, ranking)
    data.domain_id = torch.from_numpy(binned.ranks)

    categorical_columns = _resolve_columns(
        table, categorical_columns, "categorical_columns", reserved_columns
    )
    if feature_columns is None:
        candidates = [
            name for name in value_columns if name != domain_column or name in categorical_columns
        ]
        columns = select_features(parser, candidates, categorical_columns, node_ids, labels.y)
    else:
        candidates = _resolve_columns(table, feature_columns, "feature_columns", reserved_columns)
        columns = [
            features.parse_feature_column(
                parser,
                name,
                "category" if name in categorical_columns else features.detect_kind(parser, name),
            )
            for name in dict.fromkeys([*candidates, *categorical_columns])
        ]
    train_index = np.flatnonzero(data.train_mask.numpy())
    columns, fitted = features.fit_feature_columns(columns, train_index)
    data.x = features.encode_features(table, columns, fitted, data)
    center: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    if standardize and fitted:
        center, scale = features.compute_scaling(data.x, train_index, fitted)

    schema = TableSchema(
        id_column=node_ids.name,
        label_column=label_column,
        class_names=tuple(labels.class_names),
        missing_labels=tuple(labels.missing_labels),
        feature_columns=tuple(fitted),
        center=center,
        scale=scale,
        source_column=None if edge_table.has_default_columns else edge_table.source_column,
        target_column=None if edge_table.has_default_columns else edge_table.target_column,
        weight_column=edge_table.weight_column,
        directed=directed,
        decimal=decimal,
        encoding=encoding,
    )
    return NodeTask(
        name=table.name,
        shift=shift if split_column is None else "given",
        data=data,
        num_classes=len(labels.class_names),
        metric=metric,
        node_ids=node_ids.to_list(),
        class_names=labels.class_names,
        domain_names=binned.names,
        schema=schema,
        loaded_x_checksum=compute_feature_checksum(data.x),
        to_format_1=Format1Migration(table.path.absolute(), candidates, ranking, data.x),
    )


def _check_not_strings(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, str):
            raise TypeError(f"{name} must be a list, such as [{value!r}], but got a string")


def _read_node_table(
    path: StrPath,
    label_column: str,
    text_columns: Sequence[str | None],
    decimal: str | None,
    encoding: str,
) -> Table:
    text_keys = {normalize_column_name(name) for name in (label_column, *text_columns) if name}
    table = read_table(
        path,
        [[label_column]],
        is_data_row=lambda cells: any(cell.replace(".", "", 1).isdecimal() for cell in cells),
        keeps_text=None
        if decimal == ","
        else lambda name: normalize_column_name(name) in text_keys,
        encoding=encoding,
    )
    if not table.has_header:
        raise ConfigError(
            f"{table.path} has no column {label_column!r}, and its first row has numbers: "
            f"{list(table.frame.row(0)[:10])}. If it has no header, add a header that names the "
            "columns id and label, above one row per node; otherwise set ",
            Parameter("label_column"),
        )
    table.check_not_empty()
    return table


def _resolve_columns(
    table: Table, names: Sequence[str], parameter: str, reserved_columns: Collection[str | None]
) -> list[str]:
    """Returns the columns that match the user's `names`."""
    columns = [table.require_column([name], parameter) for name in names]
    for column in columns:
        if column in reserved_columns:
            raise ConfigError(
                Parameter(parameter),
                f" includes {column!r}, which is the id or the label, the split, or ignored",
            )
    return columns


def _check_metric(metric: str, label_column: str, num_classes: int) -> None:
    if metric == "accuracy" or (metric == "roc_auc" and num_classes == 2):
        return
    raise ConfigError(
        Parameter("metric"),
        f" must be 'accuracy', or 'roc_auc' with two classes, but got {metric!r} with "
        f"{num_classes} classes in column {label_column!r}",
    )


def _check_multiple_domains(table: Table, ranking: Ranking, y: np.ndarray) -> None:
    ranks = ranking.ranks[y >= 0]
    if ranks.min() == ranks.max():
        raise ConfigError(
            f"{table.path}: all labeled nodes have the domain {ranking.names[ranks[0]]!r}; set ",
            Parameter("domain_column"),
            " to a column that varies, or ",
            Parameter("shift"),
            " to 'none'",
        )
