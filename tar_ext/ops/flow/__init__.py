"""TAR's gradient flow, which turns per-node losses into weights along a graph's edges."""

from typing import Any

from torch import Tensor

from tar_ext.graph import Graph, Topology
from tar_ext.ops.flow import reference
from tar_ext.ops.flow.arguments import validate_flow_args
from tar_ext.ops.flow.dispatch import dispatch_flow

__all__ = ["flow_densities", "geometric_reweight", "geometric_reweight_reference"]

DEFAULT_STEPS = 10
DEFAULT_BETA = 0.1
DEFAULT_STEP_SIZE = 0.003


def geometric_reweight(
    loss: Tensor,
    graph: Any,
    *,
    mask: Tensor | None = None,
    edge_weight: Tensor | None = None,
    num_nodes: int | None = None,
    steps: int = DEFAULT_STEPS,
    beta: float = DEFAULT_BETA,
    step_size: float = DEFAULT_STEP_SIZE,
) -> Tensor:
    """Computes sample weights by moving probability mass along edges toward higher loss.

    Args:
        loss: [n] or [n, 1]. With a boolean mask, one loss per labeled node or one per node. With
            an index mask, one per index. Without a mask, one per node.
        graph: a [2, E] `edge_index`, an `EdgeIndex`, a `Data`, a sparse matrix or a `Graph`. Edge
            directions, duplicate edges and self-loops are ignored.
        mask: the labeled nodes, as [N] booleans or [n] distinct node indices.
        edge_weight: [E] non-negative values or booleans, which override the weights stored in a
            `Graph`. An undirected edge gets the maximum over the columns that join its nodes.
        num_nodes: N. Required only if `graph`, a boolean `mask` and `loss` do not determine it.
        steps: the number of steps of the flow. 0 gives uniform weights.
        beta: the strength of the entropy term, which favors uniform weights, in units of the loss.
        step_size: the time step, in inverse units of the loss.

    Returns:
        Weights with the shape and device of `loss` and no gradient: float64 if `loss` is float64,
        and float32 otherwise. They sum to 1, or are all 0 if no node is labeled. If the loss of a
        labeled node is not finite, the weights of all labeled nodes are NaN.

    Raises:
        ValueError: if a shape, a device or a value is invalid.
        TypeError: if an argument has an unsupported type or dtype.
        IndexError: if `graph` or `mask` has a node index outside [0, N).

    Example:
        >>> import torch
        >>> loss, edge_index = torch.tensor([0.0, 1.0]), torch.tensor([[0], [1]])
        >>> geometric_reweight(loss, edge_index, steps=1, beta=0.0, step_size=0.1)
        tensor([0.4500, 0.5500])
    """
    args = validate_flow_args(
        loss,
        graph,
        mask=mask,
        edge_weight=edge_weight,
        num_nodes=num_nodes,
        steps=steps,
        beta=beta,
        step_size=step_size,
    )
    weights = dispatch_flow(args, all_nodes=False)
    return weights if loss.dim() == 1 else weights.unsqueeze(1)


def flow_densities(
    loss: Tensor,
    graph: Any,
    *,
    mask: Tensor | None = None,
    edge_weight: Tensor | None = None,
    num_nodes: int | None = None,
    steps: int = DEFAULT_STEPS,
    beta: float = DEFAULT_BETA,
    step_size: float = DEFAULT_STEP_SIZE,
) -> Tensor:
    """Computes the density of every node, labeled or not, after the flow.

    The arguments and the exceptions are those of `geometric_reweight`.

    Returns:
        [N] densities that sum to 1, with the dtype and device of `geometric_reweight`'s result.
    """
    args = validate_flow_args(
        loss,
        graph,
        mask=mask,
        edge_weight=edge_weight,
        num_nodes=num_nodes,
        steps=steps,
        beta=beta,
        step_size=step_size,
    )
    return dispatch_flow(args, all_nodes=True)


def geometric_reweight_reference(
    loss: Tensor,
    graph: Any,
    *,
    mask: Tensor | None = None,
    edge_weight: Tensor | None = None,
    num_nodes: int | None = None,
    steps: int = DEFAULT_STEPS,
    beta: float = DEFAULT_BETA,
    step_size: float = DEFAULT_STEP_SIZE,
) -> Tensor:
    """Computes `geometric_reweight` in float64 with PyTorch operators, without compiled kernels.

    The arguments and the exceptions are those of `geometric_reweight`.

    Returns:
        Weights with the shape, dtype and device of `geometric_reweight`'s result.
    """
    args = validate_flow_args(
        loss,
        graph,
        mask=mask,
        edge_weight=edge_weight,
        num_nodes=num_nodes,
        steps=steps,
        beta=beta,
        step_size=step_size,
    )
    if isinstance(graph, Graph):
        topology = graph.topology
    else:
        topology = Topology(args.edge_index, args.num_nodes)
    return reference.run_flow(args, topology, all_nodes=False).view(loss.shape)
