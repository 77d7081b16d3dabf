"""Allocates large CPU tensors in transparent huge pages.

The allocator maps each large tensor anew, and with ordinary pages the page faults take several
times as long as an elementwise operation. csrc/common/huge_pages.h has the system call.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tar_ext import native

MIN_BYTES = 2**22


def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns an uninitialized, contiguous tensor on the CPU, in huge pages if it is large."""
    out = torch.empty(shape, dtype=dtype, device="cpu")
    if out.nbytes >= MIN_BYTES and native.use_kernels(out.device):
        torch.ops.tar_ext.advise_huge_pages.default(out)
    return out


def allocate_out(x: Tensor) -> Tensor | None:
    """Returns the `out` argument, possibly None, for a result that is like `x` [N, C]."""
    return allocate(x.shape, x.dtype) if is_large_matrix(x, x.shape[1]) else None


def is_large_matrix(x: Tensor, num_channels: int) -> bool:
    """Whether a result with the rows of `x` and `num_channels` columns should use huge pages."""
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dim() == 2
        and x.layout == torch.strided
        and len(x) * num_channels * x.element_size() >= MIN_BYTES
        and not torch.is_autocast_enabled("cpu")
    )
