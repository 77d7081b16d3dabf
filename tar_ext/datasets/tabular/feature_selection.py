"""Selection of the feature columns. By default, ids, masks and copies of the label are excluded."""

import re
import warnings
from collections.abc import Collection, Sequence

import numpy as np
import polars as pl

from tar_ext.datasets.domain_order import SPLIT_BY_WORD, has_split_names
from tar_ext.datasets.tabular.features import ParsedColumn, detect_kind, parse_feature_column
from tar_ext.datasets.tabular.labels import NEGATIVE_SENTINELS, UNLABELED_MARKERS
from tar_ext.errors import ConfigError, Parameter
from tar_ext.io.column_names import (
    UNNAMED_PREFIX,
    is_id_name,
    is_row_index_name,
    is_time_name,
    normalize_column_name,
    split_words,
)
from tar_ext.io.table_numbers import (
    ISO_DATE_PATTERN,
    NON_ISO_DATE_PATTERN,
    NumberParser,
    is_mostly_true,
)

_SPLIT_WORDS = frozenset(
    [
        *SPLIT_BY_WORD,
        *split_words("subset mask split fold kfold partition labeled labelled unlabeled"),
    ]
)
_FILLER_WORDS = frozenset(
    split_words(
        "is in for use used node nodes row sample example data set flag id idx index ood cv"
    )
)
# Names that indicate an id if nearly all values are distinct integers.
_KEY_NAME = re.compile(r".*(id|idx|index|key|pk|no|nr|number|code|node|serial)")
_NON_KEY_WORDS = frozenset(split_words("paid unpaid prepaid repaid aid bid"))
_MAX_MASK_VALUES = 3
# In a smaller table a column can match the row order or the labels by coincidence.
_MIN_ROWS = 10
_MIN_CLASS_ROWS = 5
_NUM_SAMPLE_ROWS = 256


def is_mask_name(name: str) -> bool:
    """Returns True for a name such as `train_mask`, `is_test`, `split` or `cv_fold`."""
    name = re.sub(r"(?i)held[\s_-]?out", "_holdout_", name)
    words = set(split_words(re.sub(r"(?i)(?=mask)", "_", name)))
    return bool(words & _SPLIT_WORDS) and words <= _SPLIT_WORDS | _FILLER_WORDS


def select_features(
    parser: NumberParser,
    candidates: Sequence[str],
    categorical_columns: Collection[str],
    node_ids: pl.Series,
    y: np.ndarray,
) -> list[ParsedColumn]:
    """Parses those of `candidates` that are features, and warns about the others."""
    table = parser.table
    numeric_ids = node_ids.cast(pl.Float64, strict=False).cast(pl.Float32).to_numpy()
    labeled_index = np.flatnonzero(y >= 0)
    columns = []
    excluded = []
    for name in candidates:
        if name in categorical_columns:
            columns.append(parse_feature_column(parser, name, "category"))
            continue
        kind = detect_kind(parser, name)
        role = _get_role_of_text(parser, name) if kind == "category" else None
        if role is None and name.startswith((UNNAMED_PREFIX, "__index_level_")):
            role = "a row index"
        if role is None and is_id_name(name) and table.frame[name].n_unique() > 2:
            role = "an id"
        if role is None:
            column = parse_feature_column(parser, name, kind)
            has_fractions = (column.values[:_NUM_SAMPLE_ROWS] % 1 > 0).any()
            if kind == "number" and not has_fractions:
                role = _get_role_of_integers(parser, column, numeric_ids)
            if role is None and not has_fractions and _is_label_copy(column, y, labeled_index):
                role = "a copy of the label"
            if role is None:
                columns.append(column)
                continue
        excluded.append(f"{name!r} ({role})")
    if excluded:
        warnings.warn(
            f"{table.path}: these columns are not used as features: {', '.join(excluded[:20])}. "
            "feature_columns= selects the features, and split_column= a predefined split",
            stacklevel=3,
        )
    return columns


def _get_role_of_text(parser: NumberParser, name: str) -> str | None:
    """Returns what a non-numeric column is, or None if it has categories."""
    if parser.table.frame[name].dtype.is_nested():
        return "nested"
    text = parser.table.get_text(name).drop_nulls()
    values = text.unique()
    if parser.table.frame[name].n_unique() == 1 or text.is_empty():
        return "constant"
    if is_mostly_true(values.str.contains(f"{ISO_DATE_PATTERN}|{NON_ISO_DATE_PATTERN}")):
        return "dates"
    if 2 * len(values) > len(text):
        return "mostly distinct text"
    if is_mask_name(name) or has_split_names(values.to_list()):
        return "a split"
    return None


def _get_role_of_integers(
    parser: NumberParser, column: ParsedColumn, numeric_ids: np.ndarray
) -> str | None:
    """Returns what a column of integers is, or None if it is a feature."""
    name = column.name
    words = split_words(name)
    # A name such as `val1` or `test2` is also that of a measurement, which has more values.
    if is_mask_name(name) and (
        set(words) - SPLIT_BY_WORD.keys() or len(np.unique(column.values)) <= _MAX_MASK_VALUES
    ):
        return "a mask or split"
    num_rows = len(column.values)
    if num_rows >= _MIN_ROWS and np.array_equal(column.values[:, 0], numeric_ids):
        return "a copy of the id"
    sample = parser.table.frame[name].head(_NUM_SAMPLE_ROWS)
    if is_time_name(name) or 4 * sample.n_unique() < len(sample):
        return None

    numbers = parser.parse_column(name).drop_nulls().to_numpy()  # float32 merges large ids
    if len(numbers) == 0 or (numbers % 1 > 0).any():
        return None
    if is_row_index_name(name):
        return "a row index"
    if len(numbers) < _MIN_ROWS:
        return None
    num_distinct = len(np.unique(numbers))
    has_key_name = _KEY_NAME.fullmatch(normalize_column_name(name)) is not None
    if num_distinct >= 0.9 * len(numbers) and has_key_name and words[-1] not in _NON_KEY_WORDS:
        return "an id"
    if (np.diff(numbers) == 1).all():
        return "a row number"
    # Among measured integers, about this many pairs would be equal.
    expected_collisions = len(numbers) ** 2 / (2 * (np.ptp(numbers) + 1))
    if num_distinct == len(numbers) and expected_collisions > 10:
        raise ConfigError(
            f"{parser.table.path}: column {name!r} numbers the rows with distinct integers, so it "
            "may be an id or a feature; list it in ",
            Parameter("ignore_columns"),
            ", or list all features in ",
            Parameter("feature_columns"),
        )
    return None


def _is_label_copy(column: ParsedColumn, y: np.ndarray, labeled_index: np.ndarray) -> bool:
    """Returns True if every feature of `column` is a recoding of `y` or a class's indicator."""
    sample_index = labeled_index[:_NUM_SAMPLE_ROWS]
    markers = [index for index, name in enumerate(column.categories) if name in UNLABELED_MARKERS]
    for values in column.values.T:
        if markers:
            values = np.where(np.isin(values, markers), -1, values)
        if _compute_value_by_class(values[sample_index], y[sample_index]) is None:
            return False
        values = values[labeled_index]
        classes = y[labeled_index]
        value_by_class = _compute_value_by_class(values, classes)
        if value_by_class is None:
            return False
        class_sizes = np.bincount(classes[~np.isnan(values)], minlength=len(value_by_class))
        if column.kind == "category":
            class_sizes[value_by_class == -1] = 0
        present_mask = class_sizes > 0
        _, value_index, class_counts = np.unique(
            value_by_class[present_mask], return_inverse=True, return_counts=True
        )
        value_sizes = np.bincount(value_index, class_sizes[present_mask])
        is_recoding = (class_counts == 1).all()
        is_indicator = len(class_counts) == 2 and (class_counts == 1).any()
        if not (is_recoding or is_indicator) or (value_sizes >= _MIN_CLASS_ROWS).sum() < 2:
            return False
    return True


def _compute_value_by_class(values: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """Returns each class's only value, or None if a class has several.

    NaN and sentinels, with which a copy hides labels, are ignored. A class without values has -1.
    """
    known_mask = ~np.isnan(values) & ~np.isin(values, NEGATIVE_SENTINELS)
    value_by_class = np.full(y.max() + 1, -1, dtype=values.dtype)
    value_by_class[y[known_mask]] = values[known_mask]
    return value_by_class if (value_by_class[y] == values)[known_mask].all() else None
