"""Optimized implementations of the flow that do not use tar_ext's kernels.

A baseline is a function `step(density, loss, *edge_tensors)`. Its edge tensors are prepared outside
the timed region. `row` and `col` are the endpoints of each undirected edge, listed once.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

BETA = 0.1
STEP_SIZE = 0.01
MIN_DENSITY = 1e-30

StepFunction = Callable[..., Tensor]


def compute_weights(
    step: StepFunction,
    num_steps: int,
    loss: Tensor,
    labeled_index: Tensor,
    node_zeros: Tensor,
    *edge_tensors: Tensor,
) -> Tensor:
    """Computes the result of `geometric_reweight` by calling `step` repeatedly.

    Args:
        step: one of this module's step functions.
        num_steps: the number of flow steps.
        loss: [n], the losses of the labeled nodes.
        labeled_index: [n], their node indices.
        node_zeros: [N] zeros.
        edge_tensors: the remaining arguments of `step`.
    """
    centered_loss = node_zeros.index_copy(0, labeled_index, loss - loss.mean())
    density = torch.ones_like(centered_loss)
    for _ in range(num_steps):
        density = step(density, centered_loss, *edge_tensors)
    density = density.index_select(0, labeled_index)
    return density / density.sum()


def run_scatter_step(
    density: Tensor, loss: Tensor, row: Tensor, col: Tensor, edge_weight: Tensor | None = None
) -> Tensor:
    """Visits each undirected edge once, and sums with `scatter_add_`."""
    donor, receiver, velocity = _orient_edges(density, loss, row, col)
    donor_density = density.index_select(0, donor)
    if edge_weight is not None:
        velocity = velocity * edge_weight
        donor_density = donor_density * edge_weight
    velocity_sum = torch.zeros_like(density).scatter_add_(0, donor, velocity)
    density_sum = torch.zeros_like(density).scatter_add_(0, row, donor_density)
    density_sum.scatter_add_(0, col, donor_density)
    limiter = _compute_edge_limiter(density, velocity_sum, density_sum, donor, receiver)
    return _apply_flux(density, donor, receiver, limiter.mul_(velocity).mul_(donor_density))


def run_undamped_step(density: Tensor, loss: Tensor, row: Tensor, col: Tensor) -> Tensor:
    """The paper's equation 5 with a clamp and no limiter: half the work, and a different result."""
    donor, receiver, velocity = _orient_edges(density, loss, row, col)
    return _apply_flux(density, donor, receiver, velocity * density.index_select(0, donor))


def run_segment_step(
    density: Tensor, loss: Tensor, rowptr: Tensor, row: Tensor, col: Tensor
) -> Tensor:
    """Visits both directions of each edge in CSR order, and sums with torch-scatter."""
    from torch_scatter import segment_sum_csr

    potential = loss - BETA * density.log()
    difference = potential.index_select(0, col) - potential.index_select(0, row)
    donor = torch.addcmul(col, row - col, difference > 0)
    donor_density = density.index_select(0, donor)
    velocity_sum = segment_sum_csr(difference.relu(), rowptr)
    density_sum = segment_sum_csr(donor_density, rowptr)
    limiter = _compute_edge_limiter(density, velocity_sum, density_sum, donor, row + col - donor)
    outflow = segment_sum_csr(limiter.mul_(difference).mul_(donor_density), rowptr)
    return torch.add(density, outflow, alpha=-STEP_SIZE).clamp_(min=MIN_DENSITY)


class MessagePassingStep(MessagePassing):
    """Visits each undirected edge once, and sums with `propagate` at either endpoint."""

    def __init__(self) -> None:
        super().__init__(aggr="sum", node_dim=0)

    def forward(self, density: Tensor, loss: Tensor, row: Tensor, col: Tensor) -> Tensor:
        donor, receiver, velocity = _orient_edges(density, loss, row, col)
        to_receiver = torch.stack([donor, receiver])
        to_donor = torch.stack([receiver, donor])
        size = (len(density), len(density))
        donor_density = density.index_select(0, donor)
        density_sum = self.propagate(to_receiver, value=donor_density, size=size)
        density_sum += self.propagate(to_donor, value=donor_density, size=size)
        velocity_sum = self.propagate(to_donor, value=velocity, size=size)
        limiter = _compute_edge_limiter(density, velocity_sum, density_sum, donor, receiver)
        flux = limiter * velocity * donor_density
        net_inflow = self.propagate(to_receiver, value=flux, size=size)
        net_inflow -= self.propagate(to_donor, value=flux, size=size)
        return torch.add(density, net_inflow, alpha=STEP_SIZE).clamp_(min=MIN_DENSITY)

    def message(self, value: Tensor) -> Tensor:
        return value


def _orient_edges(
    density: Tensor, loss: Tensor, row: Tensor, col: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each edge's donor, its receiver and its absolute potential difference."""
    potential = torch.add(loss, density.log(), alpha=-BETA)
    difference = potential.index_select(0, col).sub_(potential.index_select(0, row))
    # Index arithmetic swaps the endpoints faster than `torch.where`.
    offset = (row - col).mul_(difference > 0)
    return col + offset, row - offset, difference.abs_()


def _compute_edge_limiter(
    density: Tensor, velocity_sum: Tensor, density_sum: Tensor, donor: Tensor, receiver: Tensor
) -> Tensor:
    """Returns the factor of each edge's flux. Overwrites both sums."""
    inflow_limiter = density / torch.maximum(density, density_sum.mul_(2 * STEP_SIZE * BETA))
    velocity_limiter = velocity_sum.mul_(2 * STEP_SIZE).clamp_(min=1).reciprocal_()
    outflow_limiter = torch.minimum(inflow_limiter, velocity_limiter)
    return torch.minimum(
        outflow_limiter.index_select(0, donor), inflow_limiter.index_select(0, receiver)
    )


def _apply_flux(density: Tensor, donor: Tensor, receiver: Tensor, flux: Tensor) -> Tensor:
    net_inflow = torch.zeros_like(density).scatter_add_(0, donor, flux).neg_()
    net_inflow.scatter_add_(0, receiver, flux)
    return torch.add(density, net_inflow, alpha=STEP_SIZE).clamp_(min=MIN_DENSITY)
