"""Helpers for `torch.distributed` jobs, including per-node losses gathered from all ranks.

Without an initialized process group, every function behaves as in a job with world size 1.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from tar_ext import checks
from tar_ext.errors import InputError


def get_rank() -> int:
    """Returns this process's rank in the default process group."""
    return distributed.get_rank() if _is_initialized() else 0


def get_world_size(group: Any = None) -> int:
    """Returns the number of processes in `group`, which defaults to the default process group."""
    return distributed.get_world_size(group) if _is_initialized() else 1


class SharedBatch:
    """The union of the nodes that all ranks train on in one step.

    If every rank computes the same loss from the gathered values, the gradient that DDP averages
    equals that of single-process training on the union. The constructor and `gather` are
    collectives, so every rank must call them.

    Args:
        n_id: [n], this rank's labeled nodes, as indices in the full graph. It may be empty.
        group: the process group that DDP uses.

    Attributes:
        n_id: [M], the sorted, distinct nodes of all ranks.
    """

    def __init__(self, n_id: Tensor, group: Any = None) -> None:
        checks.check_index_vector("n_id", n_id)
        self._group = group
        gathered_n_id = n_id.long()
        if get_world_size(group) > 1:
            gathered_n_id = _all_gather_uneven(gathered_n_id, group)
        self.n_id, counts = gathered_n_id.unique(return_counts=True)
        self._local_index = torch.searchsorted(self.n_id, n_id.contiguous())
        self._local_counts = counts[self._local_index]

    def gather(self, values: Tensor) -> Tensor:
        """Gathers per-node values from all ranks, differentiably.

        Args:
            values: [n, ...], one row for each of this rank's nodes.

        Returns:
            [M, ...] in float32 or wider, one row for each node of `self.n_id`. A node that was
            sampled several times gets the mean of its rows.
        """
        checks.check_tensor("values", values)
        if values.shape[:1] != self._local_index.shape:
            raise InputError(
                f"values has shape {list(values.shape)}; pass one row for each of this rank's "
                f"{len(self._local_index)} nodes, such as a loss with reduction='none'"
            )
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        row_shape = values.shape[1:]
        counts = self._local_counts.view((-1,) + (1,) * len(row_shape))
        local_sums = values.new_zeros(len(self.n_id), *row_shape)
        local_sums = local_sums.index_add(0, self._local_index, values / counts)
        if get_world_size(self._group) == 1:
            return local_sums
        return _AllReduceSum.apply(local_sums, self._group)


def broadcast_from_rank_zero[Result](compute: Callable[[], Result]) -> Result:
    """Calls `compute` on rank 0 only, and returns its result on every rank."""
    objects: list[Any] = [compute() if get_rank() == 0 else None]
    if get_world_size() > 1:
        distributed.broadcast_object_list(objects)
    return objects[0]


@contextmanager
def init_distributed(device: torch.device) -> Iterator[torch.device]:
    """Initializes the default process group if `torchrun` started several processes.

    Args:
        device: the requested device. Its type selects the backend: NCCL for CUDA, otherwise gloo.

    Yields:
        This rank's device. In a CUDA job, it is the GPU with the index `LOCAL_RANK`.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "LOCAL_RANK" not in os.environ:
        yield device
        return
    if device.type == "cuda":
        local_rank = int(os.environ["LOCAL_RANK"])
        if local_rank >= torch.cuda.device_count():
            raise InputError(
                f"each process requires a separate GPU, but LOCAL_RANK is {local_rank} and "
                f"{torch.cuda.device_count()} GPUs are visible; lower --nproc-per-node, or pass "
                "--device cpu"
            )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield device
    # Skipped after an exception, because it could block until the other ranks call it.
    distributed.destroy_process_group()


def _is_initialized() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _all_gather_uneven(local: Tensor, group: Any) -> Tensor:
    """Concatenates the vectors of all ranks in rank order. Their lengths may differ."""
    rank = distributed.get_rank(group)
    lengths = local.new_zeros(get_world_size(group))
    lengths[rank] = len(local)
    distributed.all_reduce(lengths, group=group)
    split_sizes = lengths.tolist()
    gathered = local.new_zeros(sum(split_sizes))
    gathered.split(split_sizes)[rank].copy_(local)
    distributed.all_reduce(gathered, group=group)
    return gathered


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Any) -> Tensor:
        ctx.world_size = get_world_size(group)
        total = local.clone()
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Each rank computes one summand of the gradient. This cancels DDP's division by world_size.
        return grad * ctx.world_size, None
