"""The size, classes and domains of each split, which the commands print before training."""

from collections.abc import Sequence

from torch import Tensor
from torch_geometric.data import Data

from tar_ext.datasets import InteractionTask, NodeTask
from tar_ext.datasets.task import TEST, TRAIN, VALIDATION
from tar_ext.experiments.node_statistics import SPLIT_LABELS, convert_to_node_task, get_class_names
from tar_ext.experiments.results import JsonObject
from tar_ext.formatting import format_name, format_percent, format_table

_MAX_LISTED_NAMES = 3


def describe_splits(task: NodeTask | InteractionTask | Data) -> dict[str, JsonObject]:
    """Counts the contents of each split.

    Args:
        task: a task, or a PyG `Data` with its masks.

    Returns:
        For each split of a node task, the number of `nodes`, and node counts by name in `classes`
        and `domains`. An in-distribution split that is empty or equal to its shifted counterpart is
        omitted. For each split of an interaction task, the numbers of `interactions`, `users` and
        `items`.
    """
    if isinstance(task, InteractionTask):
        return _describe_interaction_splits(task)
    task = convert_to_node_task(task)
    data = task.data
    splits = {}
    for split in SPLIT_LABELS:
        mask = data[f"{split}_mask"]
        if split.startswith("id_"):
            shifted_mask = data[f"{split.removeprefix('id_')}_mask"]
            if not mask.any() or mask.equal(shifted_mask):
                continue
        splits[split] = {
            "nodes": int(mask.sum()),
            "classes": _count_by_name(data.y[mask], get_class_names(task)),
            "domains": _count_by_name(data.domain_id[mask], task.domain_names),
        }
    return splits


def format_splits(splits: dict[str, JsonObject]) -> str:
    """Formats the result of `describe_splits` as a table."""
    columns = list(splits["train"])
    formatters = {"classes": _format_classes, "domains": _format_domains}
    rows = [
        [
            SPLIT_LABELS[split],
            *(formatters.get(column, _format_count)(content[column]) for column in columns),
        ]
        for split, content in splits.items()
    ]
    return format_table(["split", *columns], rows)


def _describe_interaction_splits(task: InteractionTask) -> dict[str, JsonObject]:
    masks = {
        "train": task.split == TRAIN,
        "val": task.split == VALIDATION,
        "test": task.split >= TEST,
    }
    splits = {}
    for split, mask in masks.items():
        users, items = task.interactions[:, mask]
        splits[split] = {
            "interactions": len(users),
            "users": len(users.unique()),
            "items": len(items.unique()),
        }
    return splits


def _count_by_name(indices: Tensor, names: Sequence[str] | None) -> dict[str, int]:
    unique_indices, counts = indices.unique(return_counts=True)
    return {
        names[index] if names else str(index): count
        for index, count in zip(unique_indices.tolist(), counts.tolist(), strict=True)
    }


def _format_count(count: int) -> str:
    return f"{count:,}"


def _format_classes(counts: dict[str, int]) -> str:
    """Lists the most frequent classes with their percentages."""
    names = sorted(counts, key=counts.__getitem__, reverse=True)
    total_count = sum(counts.values())
    parts = [
        f"{format_name(name)} {format_percent(counts[name] / total_count)} %"
        for name in names[:_MAX_LISTED_NAMES]
    ]
    if len(names) > _MAX_LISTED_NAMES:
        parts.append(f"{len(names) - _MAX_LISTED_NAMES:,} more")
    return ", ".join(parts)


def _format_domains(counts: dict[str, int]) -> str:
    names = [format_name(name) for name in counts]
    if len(names) <= _MAX_LISTED_NAMES:
        return ", ".join(names)
    return f"{names[0]}, ..., {names[-1]} ({len(names):,})"
