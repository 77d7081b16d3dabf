"""Compares the flow's CUDA kernels with the reference."""

import torch

from tar_ext.graph import Graph
from tar_ext.ops.flow import cuda, reference
from tar_ext.ops.flow.arguments import validate_flow_args


def verify_flow(device: torch.device) -> None:
    """Tests each kernel variant on a graph that has rows in every degree tier.

    Raises:
        RuntimeError: if a result differs from the reference's.
    """
    num_nodes = cuda.TIER_DEGREES[0] + 100
    with torch.device("cpu"):  # overrides the user's default device
        generator = torch.Generator().manual_seed(0)
        degrees = num_nodes // torch.arange(1, num_nodes + 1)
        src = torch.repeat_interleave(degrees)
        dst = torch.cat([torch.randperm(num_nodes, generator=generator)[:n] for n in degrees])
        mask = torch.rand(num_nodes, generator=generator) < 0.5
        loss = 3 * torch.rand(int(mask.sum()), generator=generator, dtype=torch.float32)
        edge_weight = torch.rand(len(src), generator=generator)
        graph = Graph(torch.stack([src, dst]), num_nodes, edge_weight)
        args = validate_flow_args(loss, graph, mask=mask, steps=3, beta=0.1, step_size=0.01)
        expected = reference.run_flow(args, graph.topology, all_nodes=False)
    graph = graph.to(device)
    for dtype in (torch.float32, torch.float64):
        args = validate_flow_args(
            loss.to(device, dtype),
            graph,
            mask=mask.to(device),
            steps=args.steps,
            beta=args.beta,
            step_size=args.step_size,
        )
        for variant in cuda.VARIANTS:
            actual, launched_variant = cuda.launch_kernel(args, graph.topology, variant=variant)
            error = float((actual.cpu() - expected).abs().sum())
            if not error < 1e-5:
                raise RuntimeError(
                    f"the flow's {launched_variant} variant is off by {error:.2g} in {dtype}"
                )
