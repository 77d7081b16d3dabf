"""Selects the flow's implementation, and exposes the call to `torch.compile` as one operator."""

import torch
from torch import Tensor

from tar_ext import native
from tar_ext.graph import Graph, get_topology
from tar_ext.ops import OPERATOR_TAGS
from tar_ext.ops.flow import cpu, cuda, reference
from tar_ext.ops.flow.arguments import FlowArgs
from tar_ext.ops.flow.self_test import verify_flow


def dispatch_flow(args: FlowArgs, all_nodes: bool) -> Tensor:
    """Returns one weight per loss [n] or, with `all_nodes`, the densities of all nodes [N]."""
    # An eager call skips the custom operator, whose overhead would dominate on small graphs.
    if not torch.compiler.is_compiling():
        return _run_backend(args, all_nodes)
    return _flow_operator(
        loss=args.loss,
        edge_index=args.edge_index,
        mask=args.mask,
        edge_weight=args.edge_weight,
        num_nodes=args.num_nodes,
        steps=args.steps,
        beta=args.beta,
        step_size=args.step_size,
        all_nodes=all_nodes,
    )


def _run_backend(args: FlowArgs, all_nodes: bool) -> Tensor:
    if isinstance(args.original_graph, Graph):
        topology = args.original_graph.topology
    else:
        topology = get_topology(args.edge_index, args.num_nodes, args.original_graph)
    if not native.use_kernels(topology.device, verify_flow):
        return reference.run_flow(args, topology, all_nodes)
    if args.loss.is_cpu:
        return cpu.run_flow(args, topology, all_nodes)
    return cuda.run_flow(args, topology, all_nodes)


@torch.library.custom_op("tar_ext::flow", mutates_args=(), tags=OPERATOR_TAGS)
def _flow_operator(
    loss: Tensor,
    edge_index: Tensor,
    mask: Tensor | None,
    edge_weight: Tensor | None,
    num_nodes: int,
    steps: int,
    beta: float,
    step_size: float,
    all_nodes: bool,
) -> Tensor:
    args = FlowArgs(
        loss=loss,
        edge_index=edge_index,
        mask=mask,
        edge_weight=edge_weight,
        num_nodes=num_nodes,
        steps=steps,
        beta=beta,
        step_size=step_size,
    )
    return _run_backend(args, all_nodes)


@_flow_operator.register_fake
def _flow_fake(
    loss: Tensor,
    edge_index: Tensor,
    mask: Tensor | None,
    edge_weight: Tensor | None,
    num_nodes: int,
    steps: int,
    beta: float,
    step_size: float,
    all_nodes: bool,
) -> Tensor:
    return loss.new_empty(num_nodes if all_nodes else loss.shape)
