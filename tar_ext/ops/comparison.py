"""Helpers for the self-tests of the message-passing kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tar_ext.graph import Topology

TOLERANCE = 1e-4
# Each dtype and channel count selects another variant of the CUDA kernels that read node features.
FEATURE_CASES = (
    (torch.float32, 20),
    (torch.float32, 6),
    (torch.float32, 3),
    (torch.float64, 3),
    (torch.float16, 8),
    (torch.float16, 3),
    (torch.bfloat16, 8),
    (torch.bfloat16, 3),
)


def create_hub_topology(generator: torch.Generator) -> Topology:
    """Returns a small graph on the CPU, with rows for both a warp and a whole thread block."""
    num_nodes = 60
    uniform = torch.rand(2, 1500, generator=generator, dtype=torch.float32, device="cpu")
    return Topology((uniform**8 * num_nodes).long(), num_nodes)


def compute_relative_error(
    actual: Sequence[Tensor | None], expected: Sequence[Tensor | None]
) -> float:
    """Returns the maximum of `|actual - expected| / (1 + |expected|)`, or NaN if any is NaN.

    In half precision, a difference of one unit in the last place counts as none.
    """
    errors = []
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert actual_tensor is not None and expected_tensor is not None
        magnitude = expected_tensor.double().abs()
        difference = (actual_tensor.cpu().double() - expected_tensor.double()).abs()
        if expected_tensor.element_size() == 2:
            rounding_error = torch.finfo(expected_tensor.dtype).eps * magnitude
            difference = (difference - rounding_error).clamp(min=0)
        errors.append(difference.norm() / (1 + magnitude.norm()))
    return float(torch.stack(errors).max())
