"""Inductive training: the graph as it was at the time of training, validation and testing.

A task is inductive if its graph has `time_rank`, an int64 tensor [num_nodes] that orders the nodes
by the time at which they join the graph.
"""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch_geometric.data import Data

from tar_ext.datasets import NodeTask
from tar_ext.errors import InputError


@dataclass(frozen=True)
class TimeSlice:
    """The n nodes that exist at one time, of the N nodes of a task.

    Attributes:
        node_mask: [N] booleans, or None for all nodes.
        scored_mask: [N] booleans, the nodes whose predictions come from this slice, or None for
            all nodes.
    """

    node_mask: Tensor | None = None
    scored_mask: Tensor | None = None

    def expand(self, values: Tensor) -> Tensor:
        """Maps `values` [n, ...] to [N, ...], with 0 for the nodes outside the slice."""
        if self.node_mask is None:
            return values
        expanded = values.new_zeros(len(self.node_mask), *values.shape[1:])
        expanded[self.node_mask] = values
        return expanded

    def merge(self, logits: Tensor, slice_logits: Tensor) -> Tensor:
        """Returns `logits` [N, C] with the scored nodes' rows of `slice_logits` [n, C]."""
        if self.scored_mask is None:
            return slice_logits
        return torch.where(self.scored_mask.unsqueeze(1), self.expand(slice_logits), logits)


def hide_test_nodes(task: NodeTask, mask: Tensor | None = None) -> NodeTask:
    """Returns an inductive copy of `task`, whose test nodes join the graph only for the test.

    Training and validation use the graph without these nodes and their edges.

    Args:
        task: any node task. The copy shares its tensors, and replaces its `time_rank`.
        mask: [num_nodes] booleans, the nodes to hide. The default is `task.data.test_mask`.

    Raises:
        InputError: `mask` has another shape, or contains a training or validation node.
    """
    data = copy.copy(task.data)
    if mask is None:
        mask = data.test_mask
    if mask.dtype != torch.bool or mask.shape != data.train_mask.shape:
        raise InputError(
            f"mask must be {data.num_nodes} booleans, but got {mask.dtype} of shape "
            f"{list(mask.shape)}"
        )
    for name in ("train_mask", "id_val_mask", "val_mask"):
        overlap_count = int((mask & data[name]).sum())
        if overlap_count > 0:
            raise InputError(f"mask contains {overlap_count} nodes of {name}, which must stay")
    data.time_rank = mask.long()
    return replace(task, data=data)


def get_time_slices(data: Data) -> list[TimeSlice]:
    """Returns the distinct time slices in order of time. The first is the training graph.

    The training graph ends with the latest training node, the validation graph ends with the
    latest validation node, and the last slice has all nodes. A test node is scored on the last
    slice, and any other node on the first slice that contains it.
    """
    if "time_rank" not in data:
        return [TimeSlice()]
    time_rank = data.time_rank
    train_end = int(time_rank[data.train_mask].max())
    validation_end = int(time_rank[data.train_mask | data.id_val_mask | data.val_mask].max())
    time_slices = []
    is_pending = torch.ones_like(data.test_mask)
    for end in sorted({train_end, validation_end} - {int(time_rank.max())}):
        node_mask = time_rank <= end
        scored_mask = node_mask & is_pending & ~data.test_mask
        is_pending = is_pending & ~scored_mask
        time_slices.append(TimeSlice(node_mask, scored_mask))
    return [*time_slices, TimeSlice(None, is_pending if time_slices else None)]
