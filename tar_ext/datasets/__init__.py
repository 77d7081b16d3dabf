"""Graphs and interactions with out-of-distribution splits: benchmarks and user tables."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tar_ext.datasets.benchmarks import BENCHMARKS as BENCHMARKS
    from tar_ext.datasets.benchmarks import load_benchmark as load_benchmark
    from tar_ext.datasets.biased import BIASED_SETS as BIASED_SETS
    from tar_ext.datasets.biased import load_biased as load_biased
    from tar_ext.datasets.communities import get_communities as get_communities
    from tar_ext.datasets.conversion import convert_data as convert_data
    from tar_ext.datasets.good_file import load_good_file as load_good_file
    from tar_ext.datasets.interactions.movielens import MOVIELENS_SETS as MOVIELENS_SETS
    from tar_ext.datasets.interactions.movielens import load_movielens as load_movielens
    from tar_ext.datasets.interactions.reader import load_interactions as load_interactions
    from tar_ext.datasets.schema import TableSchema as TableSchema
    from tar_ext.datasets.splits import split_graph as split_graph
    from tar_ext.datasets.tabular.reader import load_tables as load_tables
    from tar_ext.datasets.tabular.snapshot import Snapshot as Snapshot
    from tar_ext.datasets.tabular.snapshot import read_snapshot as read_snapshot
    from tar_ext.datasets.task import InteractionTask as InteractionTask
    from tar_ext.datasets.task import NodeTask as NodeTask
    from tar_ext.io.table import read_table as read_table
    from tar_ext.io.table import write_table as write_table

# Imported on first access: the edge readers need no PyG, and the benchmarks no Polars.
_MODULE_BY_NAME = {
    "BENCHMARKS": "tar_ext.datasets.benchmarks",
    "BIASED_SETS": "tar_ext.datasets.biased",
    "InteractionTask": "tar_ext.datasets.task",
    "MOVIELENS_SETS": "tar_ext.datasets.interactions.movielens",
    "NodeTask": "tar_ext.datasets.task",
    "Snapshot": "tar_ext.datasets.tabular.snapshot",
    "TableSchema": "tar_ext.datasets.schema",
    "convert_data": "tar_ext.datasets.conversion",
    "get_communities": "tar_ext.datasets.communities",
    "load_benchmark": "tar_ext.datasets.benchmarks",
    "load_biased": "tar_ext.datasets.biased",
    "load_good_file": "tar_ext.datasets.good_file",
    "load_interactions": "tar_ext.datasets.interactions.reader",
    "load_movielens": "tar_ext.datasets.interactions.movielens",
    "load_tables": "tar_ext.datasets.tabular.reader",
    "read_snapshot": "tar_ext.datasets.tabular.snapshot",
    "read_table": "tar_ext.io.table",
    "split_graph": "tar_ext.datasets.splits",
    "write_table": "tar_ext.io.table",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)
