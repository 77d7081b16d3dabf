"""The equations of docs/flow.md in PyTorch operators: the tests' oracle, and the fallback."""

import torch
from torch import Tensor

from tar_ext.graph import Topology
from tar_ext.ops.flow.arguments import FlowArgs, check_tensor_values

# These equal kMinDensity and kMaxCenteredLoss in csrc/flow/arithmetic.h.
MIN_DENSITY = 1e-30
MAX_CENTERED_LOSS = 1e15


def compute_next_density(
    density: Tensor, loss: Tensor, edge_index: Tensor, weight: Tensor, beta: float, step_size: float
) -> Tensor:
    """Computes one flux-limited step.

    Args:
        density: [N], scaled to a mean of 1.
        loss: [N].
        edge_index: [2, U], each undirected edge once.
        weight: [U] edge weights, or [1] if all are equal.
        beta: the strength of the entropy term.
        step_size: the time step.

    Returns:
        [N], the densities after the step.
    """

    def scatter_sum(values: Tensor, index: Tensor) -> Tensor:
        return torch.zeros_like(density).index_add_(0, index, values)

    potential = loss - beta * density.log()
    is_ascending = potential[edge_index[0]] < potential[edge_index[1]]
    donor, receiver = torch.where(is_ascending, edge_index, edge_index.flip(0))
    velocity = potential[receiver] - potential[donor]

    # R and S of the equations.
    outflow_ratio = step_size * scatter_sum(weight * velocity, donor)
    donor_mass = weight * density[donor]
    incident_mass = scatter_sum(donor_mass, donor) + scatter_sum(donor_mass, receiver)
    diffusion_ratio = step_size * beta * incident_mass / density

    inflow_limiter = 1 / (2 * diffusion_ratio).clamp(min=1)
    outflow_limiter = torch.minimum(inflow_limiter, 1 / (2 * outflow_ratio).clamp(min=1))
    limiter = torch.minimum(outflow_limiter[donor], inflow_limiter[receiver])
    flux = step_size * weight * limiter * velocity * density[donor]
    return (density + scatter_sum(flux, receiver) - scatter_sum(flux, donor)).clamp(min=MIN_DENSITY)


def run_flow(args: FlowArgs, topology: Topology, all_nodes: bool) -> Tensor:
    """Returns one weight per loss [n] or, with `all_nodes`, the densities of all nodes [N]."""
    check_tensor_values(args)
    dtype = torch.float32 if topology.device.type == "mps" else torch.float64  # MPS has no float64
    nodes = torch.arange(topology.num_nodes, device=topology.device)
    labeled_nodes = nodes if args.mask is None else nodes[args.mask]
    has_unlabeled_losses = len(args.loss) > len(labeled_nodes)
    loss_index = labeled_nodes if has_unlabeled_losses else nodes[: len(labeled_nodes)]

    labeled_loss = args.loss[loss_index].to(dtype)
    mean = (labeled_loss / len(labeled_loss)).sum()  # divides first, so the sum cannot overflow
    loss = torch.zeros_like(nodes, dtype=dtype)
    loss[labeled_nodes] = (labeled_loss - mean).clamp(-MAX_CENTERED_LOSS, MAX_CENTERED_LOSS)

    edges = topology.undirected_edges
    if args.edge_weight is None:
        weight = loss.new_ones(1)
    else:
        weight = edges.reduce_max(args.edge_weight.to(dtype))
    density = torch.ones_like(loss)
    for _ in range(args.steps):
        density = compute_next_density(
            density, loss, edges.edge_index, weight, beta=args.beta, step_size=args.step_size
        )
    density = torch.where(mean.isfinite(), density, torch.nan)

    if all_nodes:
        return (density / density.sum()).to(args.loss.dtype)
    labeled_density = density[labeled_nodes]
    weights = torch.zeros_like(args.loss)
    weights[loss_index] = (labeled_density / labeled_density.sum()).to(weights.dtype)
    return weights
