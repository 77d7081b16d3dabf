"""Diffusion of node values by the random walk on the undirected graph with self loops."""

import torch
from torch import Tensor

from tar_ext import checks, native
from tar_ext.errors import InputError
from tar_ext.graph import Graph, get_topology
from tar_ext.ops import OPERATOR_TAGS
from tar_ext.ops.diffusion import kernels, reference
from tar_ext.ops.diffusion.self_test import verify_diffusion

__all__ = ["MAX_HOPS", "diffuse"]

MAX_HOPS = 10_000


def diffuse(x: Tensor, graph: Graph, hops: int, teleport: float = 0.0) -> Tensor:
    """Starts from `p = x`, and repeats `p = (1 - teleport) * P @ p + teleport * x`.

    Row i of `P` averages over node i, with weight 1, and its neighbors. As in the flow, the
    direction of an edge, duplicates and listed self loops are ignored, and a pair of nodes has the
    largest weight that is listed for it.

    Args:
        x: [N] or [N, C].
        graph: the graph, on the device of `x`.
        hops: the number of repetitions.
        teleport: the weight of `x` in each repetition, from 0 to 1.

    Returns:
        A new tensor with the shape of `x` and no gradient, float64 for float64 and else float32.
    """
    hops = checks.check_int("hops", hops, MAX_HOPS)
    teleport = checks.check_float("teleport", teleport, 1)
    checks.check_same_device("x", x, graph.device)
    if x.dim() not in (1, 2) or x.shape[0] != graph.num_nodes:
        raise InputError(
            f"x has shape {list(x.shape)}; expected [{graph.num_nodes}] or [{graph.num_nodes}, C]"
        )
    x = x.detach().to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    if torch.compiler.is_compiling():
        edge_weight = graph.edge_weight
        if edge_weight is not None and edge_weight.requires_grad:
            edge_weight = edge_weight.detach()
        return _diffuse_operator(x, graph.edge_index, edge_weight, hops, teleport)
    return _run_backend(x, graph, hops, teleport)


def _run_backend(x: Tensor, graph: Graph, hops: int, teleport: float) -> Tensor:
    if hops == 0 or x.numel() == 0:
        return x.clone()
    if native.use_kernels(graph.device, verify_diffusion):
        return kernels.diffuse(x, graph, hops, teleport)
    return reference.diffuse(x, graph, hops, teleport)


@torch.library.custom_op("tar_ext::diffuse", mutates_args=(), tags=OPERATOR_TAGS)
def _diffuse_operator(
    x: Tensor, edge_index: Tensor, edge_weight: Tensor | None, hops: int, teleport: float
) -> Tensor:
    topology = get_topology(edge_index, x.shape[0])
    # The Graph that owns `edge_weight` has the cached transition probabilities.
    owners = (graph for graph in topology.weighted_graphs if graph.edge_weight is edge_weight)
    graph = next(owners, None) or Graph.from_topology(topology, edge_weight)
    return _run_backend(x, graph, hops, teleport)


@_diffuse_operator.register_fake
def _fake_diffuse(
    x: Tensor, edge_index: Tensor, edge_weight: Tensor | None, hops: int, teleport: float
) -> Tensor:
    return x.new_empty(x.shape)
