"""Conversion of the label column to class indices."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from tar_ext.datasets.schema import TableSchema
from tar_ext.errors import ConfigError, Parameter
from tar_ext.io.table import Table
from tar_ext.io.table_categories import compute_dense_ranks, get_spelling_key, normalize_categories
from tar_ext.io.table_numbers import NA_VALUES

# A label column may always have this many classes. Beyond it, the mean class size must be 2.
_MAX_UNCHECKED_CLASSES = 20
_UNLABELED_WORDS = ("unlabeled", "unlabelled", "no label", "not labeled", "unclassified", "pending")
UNLABELED_MARKERS = (*NA_VALUES, *_UNLABELED_WORDS)
NEGATIVE_SENTINELS = (-1, -9, -99, -100, -999, -9999)
_MARKER_KEYS = frozenset(map(get_spelling_key, UNLABELED_MARKERS))
_SENTINEL_KEYS = frozenset(map(str, (*NEGATIVE_SENTINELS, 99, 255, 999, 9999)))
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class Labels(NamedTuple):
    """The classes of a table's rows.

    Attributes:
        y: int64 [num_rows], the class index of each row, or -1 if it is unlabeled.
        class_names: The label of each class index.
        missing_labels: The labels that were read as unlabeled.
    """

    y: np.ndarray
    class_names: list[str]
    missing_labels: list[str]


def parse_labels(table: Table, column: str, missing_labels: Collection[str] | None) -> Labels:
    """Indexes the classes in numeric order if all are integers, and otherwise in text order."""
    labels = table.get_text(column)
    values = labels.drop_nulls().unique().sort().to_list()
    missing_values = _find_missing_labels(table, column, values, missing_labels)
    labels = labels.replace(missing_values, None)
    # pandas writes 3 as 3.0 in a column that has missing values.
    sort_keys = labels.str.replace(r"\.0$", "").cast(pl.Int64, strict=False)
    if sort_keys.null_count() > labels.null_count():
        sort_keys = normalize_categories(table, column, labels)
    y, class_names = compute_dense_ranks(sort_keys, labels)
    if not 2 <= len(class_names) <= max(_MAX_UNCHECKED_CLASSES, labels.count() / 2):
        raise ConfigError(
            f"{table.path}: column {column!r} has {len(class_names):,} distinct values in "
            f"{labels.count():,} labeled rows, so it is not a class label; check ",
            Parameter("label_column"),
        )
    _check_single_label(table, column, class_names)
    return Labels(y, class_names, missing_values)


def match_labels(table: Table, schema: TableSchema) -> tuple[np.ndarray, list[str]]:
    """Returns the `y` and `class_names` of a `Snapshot`."""
    class_names = list(schema.class_names)
    column = table.find_column([schema.label_column])
    if column is None:
        return np.full(table.frame.height, -1), class_names
    index_by_key = dict.fromkeys([*_MARKER_KEYS, "-1", *map(_get_key, schema.missing_labels)], -1)
    index_by_key |= {_get_key(name): index for index, name in enumerate(class_names)}
    labels = table.get_text(column)
    index_by_label = {}
    for label in labels.drop_nulls().unique().sort():
        key = _get_key(label)
        if key not in index_by_key:
            index_by_key[key] = len(class_names)
            class_names.append(label)
        index_by_label[label] = index_by_key[key]
    y = labels.replace_strict(index_by_label, default=-1, return_dtype=pl.Int64)
    return y.to_numpy(writable=True), class_names


def _get_key(label: str) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", get_spelling_key(label))


def _find_missing_labels(
    table: Table, column: str, values: list[str], missing_labels: Collection[str] | None
) -> list[str]:
    """Returns those of the distinct labels `values` that mean unlabeled."""
    keys = {value: _get_key(value) for value in values}
    listed_keys = {_get_key(str(label)) for label in missing_labels or ()}
    keeps_other_labels = missing_labels is not None and (not listed_keys or "" in listed_keys)
    listed_keys.discard("")
    unmatched_keys = listed_keys - set(keys.values())
    if unmatched_keys - _MARKER_KEYS or (listed_keys and unmatched_keys == listed_keys):
        raise ConfigError(
            Parameter("missing_labels"),
            f" lists {sorted(unmatched_keys)}, but column {column!r} of {table.path} has no such "
            f"label; correct or omit it. The labels are {values[:20]}",
        )

    class_keys = set(keys.values()) - listed_keys
    has_only_numbers = all(map(_NUMBER.fullmatch, class_keys - _MARKER_KEYS))
    if has_only_numbers and (listed_keys or not keeps_other_labels):
        class_keys -= _MARKER_KEYS
    if not keeps_other_labels:
        ambiguous_keys = _find_ambiguous_keys(class_keys)
        table.check_cells(
            column,
            table.get_text(column).is_in([name for name in values if keys[name] in ambiguous_keys]),
            "may be a class or may mean unlabeled. If it means unlabeled, list it in ",
            Parameter("missing_labels"),
            "; to keep it as a class, list the empty string '' there",
        )
    return [value for value in values if keys[value] not in class_keys]


def _find_ambiguous_keys(keys: set[str]) -> set[str]:
    """Returns the markers among text, the sentinels among numbers, and stray text among numbers."""
    numbers = {key: float(key) for key in keys if _NUMBER.fullmatch(key)}
    ambiguous_keys = keys & _MARKER_KEYS
    if keys != {"-1", "1"}:
        for key in keys & _SENTINEL_KEYS:
            has_predecessor = any(0 < numbers[key] - other < 10 for other in numbers.values())
            if key == "-1" or not has_predecessor:
                ambiguous_keys.add(key)
    if len(keys) - len(numbers) <= 2 <= len(numbers):
        ambiguous_keys |= keys - numbers.keys()
    return ambiguous_keys


def _check_single_label(table: Table, column: str, class_names: Sequence[str]) -> None:
    """Raises an error for a label such as "a;b" if "a" and "b" are labels too."""
    split_names = {name: re.split(r"\s*[,;|]\s*", name.strip("[]()")) for name in class_names}
    single_names = {parts[0] for parts in split_names.values() if len(parts) == 1}
    multiple_names = [
        name
        for name, parts in split_names.items()
        if len(parts) > 1 and single_names.issuperset(parts)
    ]
    table.check_cells(
        column,
        table.get_text(column).is_in(multiple_names),
        "lists several classes; keep one per node, or give the combination a name of its own",
    )
