"""Biased selection, which constructs environments from one set of nodes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tar_ext import checks
from tar_ext.errors import InputError

TEST_BIASES = [step / 10 for step in range(11)]


def biased_selection(
    group: Tensor, biases: Sequence[float], mask: Tensor, generator: torch.Generator | None = None
) -> Tensor:
    """Samples one subset of `mask` for each of K biases.

    Args:
        group: [N] booleans derived from a label or an attribute, such as `y >= 3`.
        biases: K probabilities. A node in `group` is selected with probability `bias`, and any
            other node with probability `1 - bias`.
        mask: [N] booleans, the nodes to select from.
        generator: a CPU generator, so that a seed selects the same nodes on every device.

    Returns:
        [K, N] booleans on the device of `mask`. No row is empty: each contains the node whose
        probability minus its uniform sample is the largest.
    """
    checks.check_node_mask("group", group)
    checks.check_node_mask("mask", mask)
    if len(mask) != len(group):
        raise InputError(f"group has {len(group)} entries, but mask has {len(mask)}")
    if not mask.any():
        raise InputError("mask selects no node; pass at least 1 node to sample environments from")
    bias = torch.tensor([checks.check_float("a bias", value, 1) for value in biases]).unsqueeze(1)
    probability = torch.where(group.cpu(), bias, 1 - bias)
    margin = probability - torch.rand(len(bias), len(group), generator=generator)
    margin.masked_fill_(~mask.cpu(), -torch.inf)
    selected = margin > 0
    selected.scatter_(1, margin.argmax(dim=1, keepdim=True), True)
    return selected.to(mask.device)
