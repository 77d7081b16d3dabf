"""A split that the user defines in a column of the node table."""

from random import Random

import numpy as np
import polars as pl
from torch_geometric.data import Data

from tar_ext.datasets.domain_order import SPLIT_BY_WORD
from tar_ext.datasets.partition import MAX_ENVIRONMENTS, Partition, sample_permutation
from tar_ext.datasets.splits import apply_partition
from tar_ext.errors import InputError
from tar_ext.io.table import Table
from tar_ext.io.table_numbers import replace_na_values

VALIDATION_FRACTION = 0.2  # of the training nodes, if the column has no validation nodes
_SPLIT_BY_NAME = SPLIT_BY_WORD | {
    "id_val": "id_val",
    "id_test": "id_test",
    **dict.fromkeys(("unused", "unlabeled", "unlabelled"), "unused"),
}


def split_by_column(
    table: Table, column: str, data: Data, domain_id: np.ndarray, seed: int
) -> Data:
    """Returns `data` with the masks of `column`, and with environments of consecutive domains."""
    names = replace_na_values(table.get_text(column)).str.to_lowercase()
    splits = names.replace_strict(_SPLIT_BY_NAME, default=None, return_dtype=pl.String)
    table.check_cells(
        column,
        splits.is_null() & names.is_not_null(),
        "is not a split; write train, val or test, or leave the cell empty",
    )
    labeled_mask = data.y.numpy() >= 0
    nodes = {
        split: np.flatnonzero(splits.eq_missing(split).to_numpy() & labeled_mask)
        for split in ("train", "id_val", "id_test", "val", "test")
    }
    for split in ("train", "test"):
        if len(nodes[split]) == 0:
            raise InputError(
                f"{table.path}: no labeled node has the value {split!r} in column {column!r}; "
                "assign some labeled nodes to that split"
            )
    if len(nodes["val"]) == 0:
        shuffled = nodes["train"][sample_permutation(len(nodes["train"]), Random(seed))]
        num_val = max(1, int(VALIDATION_FRACTION * len(shuffled)))
        nodes["val"], nodes["train"] = np.split(shuffled, [num_val])
    for split in ("val", "test"):
        if len(nodes[f"id_{split}"]) == 0:
            nodes[f"id_{split}"] = nodes[split]

    env_id = domain_id[nodes["train"]]
    if len(np.unique(env_id)) > MAX_ENVIRONMENTS:
        env_id = np.searchsorted(np.sort(env_id), env_id) * MAX_ENVIRONMENTS // len(env_id)
    return apply_partition(data, Partition(**nodes, train_env_id=env_id), domain_id)
