"""Loads the task that `DataOptions` describes."""

from dataclasses import asdict
from typing import Any

from tar_ext import datasets
from tar_ext.cli.options import DataOptions
from tar_ext.errors import ConfigError, InputError, Parameter
from tar_ext.experiments.task_types import Task

# The fields of `DataOptions` that each loader accepts, as keyword arguments of the same name.
_TABLE_OPTIONS = {"shift", "decimal", "date_format", "encoding", "split_seed"}
GRAPH_TABLE_OPTIONS = _TABLE_OPTIONS | {
    "edges",
    "nodes",
    "id_column",
    "label_column",
    "domain_column",
    "feature_columns",
    "source_column",
    "target_column",
    "missing_labels",
    "directed",
    "descending",
    "metric",
    "split_column",
    "domain_order",
    "temporal",
    "categorical_columns",
    "ignore_columns",
    "standardize",
    "weight_column",
}
INTERACTION_TABLE_OPTIONS = _TABLE_OPTIONS | {
    "interactions",
    "users",
    "user_column",
    "item_column",
    "time_column",
    "rating_column",
    "min_rating",
    "group_column",
    "group_value",
    "train_bias",
}
BENCHMARK_OPTIONS = {"shift", "split_seed", "download"}
BIASED_SET_OPTIONS = {"train_bias", "download"}
MOVIELENS_OPTIONS = {"shift", "train_bias"}


def load_task(options: DataOptions) -> Task:
    """Calls the loader that `options` select. Only the loaders of tables import Polars."""
    name = options.dataset
    if name is None:
        return _load_user_tables(options)
    if name.endswith(".pt"):
        return datasets.load_good_file(name, **_get_loader_arguments(options, set()))
    if name in datasets.BENCHMARKS:
        return datasets.load_benchmark(name, **_get_loader_arguments(options, BENCHMARK_OPTIONS))
    if name in datasets.BIASED_SETS:
        return datasets.load_biased(name, **_get_loader_arguments(options, BIASED_SET_OPTIONS))
    if name in datasets.MOVIELENS_SETS:
        return datasets.load_movielens(name, **_get_loader_arguments(options, MOVIELENS_OPTIONS))
    known_names = [*datasets.BENCHMARKS, *datasets.BIASED_SETS, *datasets.MOVIELENS_SETS]
    raise InputError(f"unknown data set {name!r}; choose from {', '.join(known_names)}")


def _load_user_tables(options: DataOptions) -> Task:
    if options.interactions is not None:
        arguments = _get_loader_arguments(options, INTERACTION_TABLE_OPTIONS)
        return datasets.load_interactions(**arguments)
    if options.edges is not None and options.nodes is not None:
        return datasets.load_tables(**_get_loader_arguments(options, GRAPH_TABLE_OPTIONS))
    raise InputError(
        "no data was specified; pass --dataset (such as cbas), --edges with --nodes, or "
        "--interactions"
    )


def _get_loader_arguments(options: DataOptions, accepted_names: set[str]) -> dict[str, Any]:
    """Returns the options that the user passed, and raises if the loader does not accept one."""
    arguments = {name: value for name, value in asdict(options).items() if value is not None}
    arguments.pop("dataset", None)
    if "download" not in accepted_names:
        del arguments["download"]  # it always has a value, and such a loader never downloads
    unsupported_names = arguments.keys() - accepted_names
    if unsupported_names:
        source = options.dataset or "these tables"
        raise ConfigError(
            Parameter(min(unsupported_names)), f" does not apply to {source}; omit it"
        )
    return arguments
