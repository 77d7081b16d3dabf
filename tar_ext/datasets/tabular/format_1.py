"""Migration: the task that a run of format 1 read from the same tables.

Such a run used every named numeric column as a feature, imputed the mean of all nodes, ignored
edge weights, did not bin domains, and trained on the whole graph without scaling.
"""

import copy
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tar_ext.datasets.domain_bins import Ranking
from tar_ext.datasets.schema import TableSchema
from tar_ext.datasets.tabular.features import (
    detect_kind,
    encode_features,
    fit_feature_columns,
    parse_feature_column,
)
from tar_ext.datasets.task import NodeTask
from tar_ext.io.column_names import UNNAMED_PREFIX
from tar_ext.io.table import read_table
from tar_ext.io.table_numbers import NumberParser

_NON_NUMERIC_PATTERN = r"(?i)^(yes|no)$|[\p{Sc}%]"  # format 1 read such columns as text


@dataclass(frozen=True)
class Format1Migration:
    """The value of `NodeTask.to_format_1`. It reads the node table again when it is called.

    Attributes:
        nodes: The absolute path of the node table.
        candidates: The columns that the user selected, or else all that have no other role.
        domains: The domains before binning.
        x: The features as loaded. A task whose features were replaced keeps its own.
    """

    nodes: Path
    candidates: list[str]
    domains: Ranking
    x: Tensor

    def __call__(self, task: NodeTask) -> NodeTask:
        data = copy.copy(task.data)
        data.edge_weight = None
        data.time_rank = None
        data.domain_id = torch.from_numpy(self.domains.ranks)
        if task.schema is not None and torch.equal(data.x, self.x):
            data.x, _ = self.read_features(task)
        return replace(
            task, data=data, domain_names=self.domains.names, schema=None, to_format_1=None
        )

    def read_features(self, task: NodeTask) -> tuple[Tensor, TableSchema]:
        """Returns the features of format 1, and the schema under which a snapshot yields them."""
        schema = task.schema
        assert schema is not None
        table = read_table(self.nodes, [[schema.label_column]], encoding=schema.encoding)
        parser = NumberParser(table, self.candidates, schema.decimal)
        columns = []
        for name in self.candidates:
            kind = detect_kind(parser, name)
            if kind == "category" or name.startswith((UNNAMED_PREFIX, "__index_level_")):
                continue
            if table.frame[name].dtype.is_nested() or (
                kind == "number"
                and not table.get_text(name).str.contains(_NON_NUMERIC_PATTERN).any()
            ):
                columns.append(parse_feature_column(parser, name, kind))
        columns, fitted = fit_feature_columns(columns, np.arange(table.frame.height))
        with warnings.catch_warnings(action="ignore"):  # load_tables has reported missing values
            x = encode_features(table, columns, fitted, task.data)
        return x, replace(
            schema, feature_columns=tuple(fitted), center=(), scale=(), weight_column=None
        )
