"""Conversion of feature columns to the matrix `x`, with statistics of the training nodes only."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data

from tar_ext.datasets.schema import FeatureColumn, FeatureKind
from tar_ext.datasets.splits import compute_degree_features
from tar_ext.errors import Parameter
from tar_ext.io.table import Table
from tar_ext.io.table_numbers import NumberParser, is_mostly_true, replace_na_values

MAX_CATEGORIES = 100  # per column; the less frequent values set no indicator
_ROWS_PER_CHUNK = 2048
_ELEMENT_PATTERN = r"[^\s,;|\[\](){}]+"
_ELEMENT = r"(?i:[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan)"
_VECTOR_PATTERN = (
    rf"^[\[({{]\s*{_ELEMENT}([\s,;|]+({_ELEMENT}|\.\.\.))*[\s,]*[\])}}]$"
    rf"|^{_ELEMENT}([\s,;|]+{_ELEMENT})+$"
)
# One number, with digit grouping or a decimal comma, or negative in accounting notation.
_SCALAR_PATTERN = (
    r"^[-+]?(\d+|[1-9]\d{0,2}(,\d\d)*([\s.,]\d{3})+)([.,]\d+)?([eE][-+]?\d+)?$|^\([\d.]+\)$"
)
_NUM_SAMPLE_ROWS = 1000
_ROLE_REMEDY = (Parameter("categorical_columns"), " or in ", Parameter("ignore_columns"))


class ParsedColumn(NamedTuple):
    """The values of a feature column.

    Attributes:
        name: The name of the column.
        kind: As in `FeatureColumn`.
        values: float32 [num_rows, num_features], with NaN for a missing value. For a "category"
            column, int64 [num_rows, 1] indices into `categories`, with -1 for a missing value.
        categories: The sorted distinct values of a "category" column.
    """

    name: str
    kind: FeatureKind
    values: np.ndarray
    categories: Sequence[str] = ()


def detect_kind(parser: NumberParser, column: str) -> FeatureKind:
    """Returns "category" for any column that has neither numbers nor vectors of numbers."""
    values = parser.table.frame[column]
    if isinstance(values.dtype, pl.List | pl.Array):
        element_dtype = values.dtype.inner
        if element_dtype.is_numeric() or element_dtype == pl.Boolean:
            return "vector"
    if values.dtype == pl.String:
        sample = _unwrap_reprs(replace_na_values(values.drop_nulls().head(_NUM_SAMPLE_ROWS)))
        vector_mask = sample.str.contains(_VECTOR_PATTERN) & ~sample.str.contains(_SCALAR_PATTERN)
        if is_mostly_true(vector_mask):
            return "vector"
    return "number" if parser.is_numeric(column) else "category"


def parse_feature_column(parser: NumberParser, column: str, kind: FeatureKind) -> ParsedColumn:
    table = parser.table
    if kind == "category":
        text = table.get_text(column).str.normalize("NFKC").str.to_lowercase()
        text = text.str.replace_all(r"\s+", " ").str.replace(r"^(-?\d+)\.0$", "$1")
        categories = text.drop_nulls().unique().sort()
        index = text.cast(pl.Enum(categories)).to_physical().cast(pl.Int64).fill_null(-1)
        return ParsedColumn(column, kind, index.to_numpy()[:, None], categories.to_list())
    if kind == "vector":
        values = _parse_vectors(table, column)
    elif table.frame[column].dtype in (pl.Float32, pl.Int64):
        values = table.frame[column].to_numpy().astype(np.float32, copy=False)[:, None]
    else:
        remedy = (". If the column is not numeric, list it in ", *_ROLE_REMEDY)
        values = parser.parse_column(column, *remedy).cast(pl.Float32).to_numpy()[:, None]
    infinite_mask = np.isinf(values)
    if infinite_mask.any():
        invalid_mask = pl.Series(infinite_mask.any(axis=1))
        table.check_cells(column, invalid_mask, "is infinite or overflows float32")
    return ParsedColumn(column, kind, values)


def fit_feature_columns(
    columns: Sequence[ParsedColumn], train_index: np.ndarray
) -> tuple[list[ParsedColumn], list[FeatureColumn]]:
    """Returns the columns that yield a feature, and their statistics in the rows `train_index`."""
    columns = [
        column
        for column in columns
        if column.kind != "category" or (column.values[train_index] >= 0).any()
    ]
    return columns, [_fit_feature_column(column, train_index) for column in columns]


def _fit_feature_column(column: ParsedColumn, train_index: np.ndarray) -> FeatureColumn:
    values = column.values[train_index]
    if column.kind == "category":
        counts = np.bincount(values[values >= 0], minlength=len(column.categories))
        most_frequent = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
        indices = sorted(most_frequent.tolist())
        categories = [column.categories[index] for index in indices if counts[index] > 0]
        return FeatureColumn(column.name, column.kind, categories=tuple(categories))
    known_mask = ~np.isnan(values)
    sums = values.sum(axis=0, dtype=np.float64, where=known_mask)
    mean = sums / np.maximum(known_mask.sum(axis=0), 1)
    return FeatureColumn(column.name, column.kind, mean=tuple(mean.tolist()))


def encode_features(
    table: Table, columns: Sequence[ParsedColumn], fitted: Sequence[FeatureColumn], graph: Data
) -> Tensor:
    """Returns float32 `x` [num_rows, num_features]. Without columns it describes the degree."""
    if not columns:
        return compute_degree_features(graph)
    blocks = []
    imputed_columns = []
    for column, statistics in zip(columns, fitted, strict=True):
        values = column.values
        if column.kind == "category":
            index_by_name = {name: index for index, name in enumerate(column.categories)}
            indices = [index_by_name.get(name, -2) for name in statistics.categories]
            blocks.append(values == np.array(indices))
            continue
        missing_mask = np.isnan(values)
        if missing_mask.any():
            imputed_columns.append(f"{column.name!r} ({missing_mask.any(axis=1).sum():,})")
            values = np.where(missing_mask, np.array(statistics.mean, np.float32), values)
        blocks.append(values)
    if imputed_columns:
        warnings.warn(
            f"{table.path}: missing values were replaced by the training nodes' mean in "
            f"{', '.join(imputed_columns[:10])}",
            stacklevel=3,
        )
    x = np.empty((table.frame.height, sum(block.shape[1] for block in blocks)), np.float32)
    for start in range(0, len(x), _ROWS_PER_CHUNK):  # a chunk is transposed within the CPU cache
        rows = slice(start, start + _ROWS_PER_CHUNK)
        x[rows] = np.concatenate([block[rows].T for block in blocks], dtype=np.float32).T
    return torch.from_numpy(x)


def compute_scaling(
    x: Tensor, train_index: np.ndarray, fitted: Sequence[FeatureColumn]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns the `center` and `scale` of a `TableSchema`. Features of 0 and 1 are not changed."""
    means = [column.mean or (0.0,) * len(column.categories) for column in fitted]
    center = np.concatenate(means)
    squared_error = np.zeros_like(center)
    is_indicator = np.ones(len(center), dtype=bool)
    for start in range(0, len(train_index), _ROWS_PER_CHUNK):
        rows = x.numpy()[train_index[start : start + _ROWS_PER_CHUNK]]
        if is_indicator.any():  # a missing value has been replaced by the mean
            is_indicator &= ((rows == 0) | (rows == 1) | (rows == center.astype(np.float32))).all(
                axis=0
            )
        errors = rows - center
        squared_error += np.einsum("ij,ij->j", errors, errors)
    is_indicator &= (center >= 0) & (center <= 1)
    std = np.sqrt(squared_error / len(train_index))
    scale = np.where(is_indicator | (std < np.finfo(np.float32).tiny), 1, std)
    return tuple(np.where(is_indicator, 0, center).tolist()), tuple(scale.tolist())


def _unwrap_reprs(text: pl.Series) -> pl.Series:
    """Converts `tensor([1, 2])`, `array([1, 2])` and `[np.int64(1), np.int64(2)]` to `[1, 2]`."""
    text = text.str.replace(r"^(?:tensor|array)\((\[[^\[\]]*\])[^\[\]]*\)$", "$1")
    return text.str.replace_all(r"np\.\w+\(([^()]*)\)", "$1")


def _parse_vectors(table: Table, column: str) -> np.ndarray:
    """Returns a column of equally long vectors as float32 [num_rows, length]."""
    values = table.frame[column]
    if not values.dtype.is_nested():
        text = _unwrap_reprs(replace_na_values(table.get_text(column)))
        table.check_cells(
            column,
            ~text.str.contains(_VECTOR_PATTERN) | text.str.contains("...", literal=True),
            "is not a complete vector of numbers; correct it, or list the column in ",
            *_ROLE_REMEDY,
        )
        values = text.str.extract_all(_ELEMENT_PATTERN)
    values = values.cast(pl.List(pl.Float32))
    lengths = values.list.len()
    if lengths.count() == 0:
        return np.full((len(values), 1), np.nan, np.float32)
    length = lengths.drop_nulls()[0]
    table.check_cells(
        column,
        (lengths == 0) | (lengths != length),
        f"is empty or does not have the first vector's length, {length!r}. Save one column per "
        "feature, or list the column in ",
        Parameter("ignore_columns"),
    )
    return values.list.to_array(length).to_numpy()
