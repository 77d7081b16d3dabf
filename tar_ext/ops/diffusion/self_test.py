"""Compares the diffusion kernel with the reference."""

import torch
from torch import Tensor

from tar_ext.graph import Graph
from tar_ext.ops.comparison import TOLERANCE, compute_relative_error, create_hub_topology
from tar_ext.ops.diffusion import kernels, reference

# The dtype, the number of channels, and whether the edges have weights.
_CASES = (
    (torch.float32, 1, False),
    (torch.float32, 6, True),
    (torch.float32, 40, False),
    (torch.float64, 3, True),
)


def verify_diffusion(device: torch.device) -> None:
    """Raises RuntimeError unless the kernel on `device` agrees with the reference."""
    generator = torch.Generator().manual_seed(0)
    topology = create_hub_topology(generator)
    for dtype, num_channels, is_weighted in _CASES:
        x = torch.randn(
            topology.num_nodes, num_channels, generator=generator, dtype=dtype, device="cpu"
        )
        weight = torch.rand(topology.num_edges, generator=generator, dtype=dtype, device="cpu")
        graph = Graph.from_topology(topology, weight if is_weighted else None)
        error, _ = compare_diffusion(x, graph, hops=3, teleport=0.3, device=device)
        if not error < TOLERANCE:
            raise RuntimeError(
                f"diffuse differs from the reference by {error:.2g} for {dtype} and "
                f"{num_channels} channels; the tolerance is {TOLERANCE:g}"
            )


def compare_diffusion(
    x: Tensor, graph: Graph, hops: int, teleport: float, device: torch.device
) -> tuple[float, Tensor]:
    """Runs the kernel on `device`, for arguments that are on the CPU.

    Returns:
        error: the relative difference from the reference.
        out: the kernel's result.
    """
    expected = reference.diffuse(x, graph, hops, teleport)
    actual = kernels.diffuse(x.to(device), graph.to(device), hops, teleport)
    return compute_relative_error([actual], [expected]), actual
