"""What a run stores about the user's tables, so that it can read and score later snapshots."""

from dataclasses import dataclass

import torch

from tar_ext.datasets import NodeTask, TableSchema
from tar_ext.errors import InputError
from tar_ext.experiments.run_directory import RunDirectory

_SCHEMA_FILE = "schema.json"
_LABELS_FILE = "labels.json"


@dataclass(frozen=True)
class UsedLabels:
    """The nodes whose labels a run used.

    Attributes:
        train: maps the id of each training node to its class index.
        validation: the ids of the nodes that can select the epoch.
    """

    train: dict[str, int]
    validation: list[str]


def write_schema(directory: RunDirectory, task: NodeTask, trained_task: NodeTask) -> None:
    """Stores the schema and the used labels, if `task` was read from tables.

    Args:
        directory: a locked run directory whose checksum is that of `trained_task`.
        task: the task as this version reads it.
        trained_task: `task`, or for a run of format 1 the task that it was trained on.
    """
    schema = trained_task.schema or _derive_format_1_schema(task, trained_task)
    node_ids = trained_task.node_ids
    if schema is None or node_ids is None:
        return
    data = trained_task.data
    train_index = data.train_mask.nonzero().squeeze(1).tolist()
    train_labels = zip(train_index, data.y[data.train_mask].tolist(), strict=True)
    validation_index = (data.val_mask | data.id_val_mask).nonzero().squeeze(1).tolist()
    labels = UsedLabels(
        train={node_ids[node]: label for node, label in train_labels},
        validation=[node_ids[node] for node in validation_index],
    )
    directory.write_record(_LABELS_FILE, vars(labels))
    directory.write_record(_SCHEMA_FILE, {"schema": schema.to_json()})


def read_schema(directory: RunDirectory) -> TableSchema | None:
    """Returns the stored schema, or None if the run has format 1 or was not trained on tables."""
    if not (directory.path / _SCHEMA_FILE).exists():
        if "schema_digest" in directory.read_config().data:
            raise InputError(
                f"the run in {directory.path} has no {_SCHEMA_FILE}; repeat its training command, "
                "which restores the file without training"
            )
        return None
    return directory.read_record(
        _SCHEMA_FILE, lambda content: TableSchema.from_json(content["schema"])
    )


def read_used_labels(directory: RunDirectory) -> UsedLabels:
    return directory.read_record(
        _LABELS_FILE, lambda content: UsedLabels(content["train"], content["validation"])
    )


def _derive_format_1_schema(task: NodeTask, trained_task: NodeTask) -> TableSchema | None:
    """Returns None unless `task` was read from tables that yield the features of `trained_task`."""
    if task.schema is None:
        return None
    from tar_ext.datasets.tabular.format_1 import Format1Migration  # imports Polars

    if not isinstance(task.to_format_1, Format1Migration):
        return None
    x, schema = task.to_format_1.read_features(task)
    return schema if torch.equal(x, trained_task.data.x) else None
