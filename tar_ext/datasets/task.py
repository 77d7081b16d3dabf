"""The task types that the loaders return."""

import hashlib
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor
from torch_geometric.data import Data

from tar_ext.datasets.schema import TableSchema

Metric = Literal["accuracy", "roc_auc"]
MASKS = ("train_mask", "id_val_mask", "id_test_mask", "val_mask", "test_mask")
# The values of `InteractionTask.split`. Each further test window adds 1 to TEST.
TRAIN = 0
VALIDATION = 1
TEST = 2


@dataclass(frozen=True)
class NodeTask:
    """A node classification task on one graph, with its split.

    Attributes:
        name: The name of the data set.
        shift: The name of the distribution shift.
        data: The graph. It has float32 `x` [num_nodes, num_features], int64 `edge_index`
            [2, num_edges], and these tensors of shape [num_nodes]: int64 `y` (-1 if unlabeled),
            int64 `env_id` (-1 outside `train_mask`), int64 `domain_id`, and five boolean masks
            of labeled nodes. `val_mask` and `test_mask` are out of distribution; `id_val_mask`
            and `id_test_mask` have the distribution of `train_mask`. A weighted graph has float32
            `edge_weight` [num_edges]. A split by time has int64 `time_rank` [num_nodes], which
            increases with time and is -1 for a node that has no time and thus always exists.
        num_classes: The number of classes.
        metric: The evaluation metric, "accuracy" or "roc_auc".
        node_ids: The user's id of each node. None means 0 to num_nodes - 1.
        class_names: The name of each value of `y`, if known.
        domain_names: The name of each value of `domain_id`, if known.
        comparable: True if the data and the split are those of published results.
        test_environments: Boolean masks [num_nodes] that are scored separately. None means the
            test nodes grouped by domain.
        schema: How the user's tables were read, or None for other data. If it is set, a run
            trains on `schema.standardize(data.x)`, and `data.x` keeps the tables' units.
        loaded_x_checksum: `compute_feature_checksum` of the `data.x` that `schema` describes.
        to_format_1: Maps this task to the one that a run of format 1 was trained on, which has no
            schema, edge weights or `time_rank`. None means that they are the same.
    """

    name: str
    shift: str
    data: Data
    num_classes: int
    metric: Metric = "accuracy"
    node_ids: list[str] | None = field(default=None, repr=False)
    class_names: list[str] | None = None
    domain_names: list[str] | None = field(default=None, repr=False)
    comparable: bool = False
    test_environments: dict[str, Tensor] | None = field(default=None, repr=False)
    schema: TableSchema | None = field(default=None, repr=False)
    to_format_1: "Callable[[NodeTask], NodeTask] | None" = field(default=None, repr=False)
    loaded_x_checksum: int | None = field(default=None, repr=False)

    def drop_outdated_schema(self) -> "NodeTask":
        """Returns the task without `schema` if its features or classes changed after loading."""
        if self.schema is None or self.loaded_x_checksum is None:
            return self
        has_loaded_x = compute_feature_checksum(self.data.x) == self.loaded_x_checksum
        if has_loaded_x and self.num_classes == len(self.schema.class_names):
            return self
        return replace(self, schema=None)

    @property
    def feature_names(self) -> list[str] | None:
        """The name of each column of `data.x`, if the task was read from tables."""
        return None if self.schema is None else self.schema.feature_names

    def describe(self) -> dict[str, Any]:
        """Returns the metadata and the checksum that identify the task in `run.json`."""
        keys = ("x", "edge_index", "y", "env_id", "domain_id", *MASKS)
        tensors = [self.data[key] for key in keys]
        tensors.extend(self.data[key] for key in ("edge_weight", "time_rank") if key in self.data)
        if self.test_environments is not None:
            tensors.extend(self.test_environments.values())
        names = (self.node_ids, self.class_names, self.domain_names)
        return {
            "name": self.name,
            "shift": self.shift,
            "metric": self.metric,
            "num_classes": self.num_classes,
            "comparable": self.comparable,
            "num_features": self.data.num_features,
            "sha256": _compute_checksum(names, tensors),
        }


@dataclass(frozen=True)
class InteractionTask:
    """A recommendation task, with its split.

    Users and items that have a training interaction have the lowest indices. Only they have
    embeddings in a model.

    Attributes:
        name: The name of the data set.
        shift: The name of the distribution shift.
        num_users: The number of users that have a training interaction.
        num_items: The number of items that have a training interaction.
        user_ids: The id of each user index, including those from `num_users` on.
        item_ids: The id of each item index, including those from `num_items` on.
        interactions: int64 [2, num_interactions], distinct (user, item) index pairs.
        split: int64 [num_interactions]: `TRAIN`, `VALIDATION`, or at least `TEST`.
        group: bool [num_users], the attribute by which environments are selected.
        train_user_mask: bool [num_users], the users whose interactions contribute to the loss.
        test_environments: Maps each environment's name to a value of `split` and a boolean mask
            [num_users] of the users that are scored on it.
        negative_interactions: int64 [2, num_negative], the pairs rated below `min_rating`.
    """

    name: str
    shift: str
    num_users: int
    num_items: int
    user_ids: list[str] = field(repr=False)
    item_ids: list[str] = field(repr=False)
    interactions: Tensor = field(repr=False)
    split: Tensor = field(repr=False)
    group: Tensor = field(repr=False)
    train_user_mask: Tensor = field(repr=False)
    test_environments: dict[str, tuple[int, Tensor]] = field(repr=False)
    negative_interactions: Tensor = field(repr=False)

    def describe(self) -> dict[str, Any]:
        """Returns the metadata and the checksum that identify the task in `run.json`."""
        tensors = [
            self.interactions,
            self.split,
            self.group,
            self.train_user_mask,
            self.negative_interactions,
        ]
        tensors.extend(user_mask for _, user_mask in self.test_environments.values())
        return {
            "name": self.name,
            "shift": self.shift,
            "num_users": self.num_users,
            "num_items": self.num_items,
            "metric": "recall",
            "new_users": len(self.user_ids) - self.num_users,
            "new_items": len(self.item_ids) - self.num_items,
            "sha256": _compute_checksum((self.user_ids, self.item_ids), tensors),
        }


def compute_feature_checksum(x: Tensor) -> int:
    """Returns the CRC-32 of the dense features `x`."""
    return zlib.crc32(x.contiguous().flatten().numpy(force=True).data)


def _compute_checksum(names: object, tensors: Iterable[Tensor]) -> str:
    """Stored runs are matched by this value, so its inputs and their order must not change."""
    digest = hashlib.sha256(repr(names).encode())
    for tensor in tensors:
        digest.update(tensor.contiguous().flatten().numpy().data)
    return digest.hexdigest()
