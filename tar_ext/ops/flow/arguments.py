"""Validates the flow's arguments and converts them to one canonical form."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tar_ext import checks
from tar_ext.graph import Graph
from tar_ext.graph.inputs import read_structure, resolve_num_nodes
from tar_ext.ops.flow.edge_losses import check_losses_are_per_node

# With these limits and MAX_EDGE_WEIGHT, no float32 sum in the kernels can overflow.
MAX_STEPS = 1_000_000
MAX_BETA = 1e6
MAX_STEP_SIZE = 1e6

_LOSS_DTYPES = (torch.float32, torch.float64)


@dataclass
class FlowArgs:
    """The arguments of one call, with validated shapes.

    Tensor values are not validated yet, because reading them synchronizes a GPU.

    Attributes:
        loss: [n] float32 or float64, contiguous and detached.
        edge_index: [2, E].
        mask: [N] bool or [n] int64, contiguous.
        edge_weight: [E], detached.
        original_graph: the `graph` argument as the user passed it.
        uses_stored_weights: whether `original_graph` is a `Graph` and `edge_weight` is its
            attribute, so that the kernels' copy of the weights can be cached on it.
    """

    loss: Tensor
    edge_index: Tensor
    mask: Tensor | None
    edge_weight: Tensor | None
    num_nodes: int
    steps: int
    beta: float
    step_size: float
    original_graph: Any = None
    uses_stored_weights: bool = False


def validate_flow_args(
    loss: Tensor,
    graph: Any,
    *,
    mask: Tensor | None = None,
    edge_weight: Tensor | None = None,
    num_nodes: int | None = None,
    steps: int,
    beta: float,
    step_size: float,
) -> FlowArgs:
    """Validates the arguments of `geometric_reweight`, without reading tensor values."""
    is_prepared = isinstance(graph, Graph)
    if is_prepared:
        edge_index = graph.edge_index
        declared_num_nodes = graph.num_nodes
    else:
        edge_index, declared_num_nodes = read_structure(graph)
    device = edge_index.device
    loss = validate_loss(loss, device)
    num_nodes = resolve_num_nodes(declared_num_nodes, num_nodes)

    if mask is not None:
        mask = _validate_mask(mask, device)
    elif not is_prepared and not isinstance(graph, Tensor) and "batch_size" in graph:
        # In a batch from PyG's neighbor loaders, the labeled nodes are the leading seed nodes.
        mask = torch.arange(num_nodes or 0, device=device) < graph.batch_size

    uses_stored_weights = False
    if edge_weight is not None:
        checks.check_edge_weight_shape(edge_weight, edge_index)
        edge_weight = edge_weight.detach()
    elif is_prepared and graph.edge_weight is not None:
        edge_weight = graph.edge_weight.detach() if graph.is_learnable else graph.edge_weight
        uses_stored_weights = not graph.is_learnable

    is_num_nodes_inferred = num_nodes is None
    num_nodes = _infer_num_nodes(loss.shape[0], mask, num_nodes)
    if is_num_nodes_inferred:
        check_losses_are_per_node(num_nodes, edge_index)
    steps, beta, step_size = check_flow_options(steps, beta, step_size)
    return FlowArgs(
        loss=loss,
        edge_index=edge_index,
        mask=mask,
        edge_weight=edge_weight,
        num_nodes=num_nodes,
        steps=steps,
        beta=beta,
        step_size=step_size,
        original_graph=graph,
        uses_stored_weights=uses_stored_weights,
    )


def check_flow_options(steps: int, beta: float, step_size: float) -> tuple[int, float, float]:
    """Returns `steps`, `beta` and `step_size` as Python numbers, after checking their ranges."""
    return (
        checks.check_int("steps", steps, MAX_STEPS),
        checks.check_float("beta", beta, MAX_BETA),
        checks.check_float("step_size", step_size, MAX_STEP_SIZE),
    )


def check_tensor_values(args: FlowArgs) -> None:
    """Checks the values of `mask` and `edge_weight`. Synchronizes a GPU.

    The kernels detect the same errors, but only this function reports the value and the remedy.
    """
    if args.edge_weight is not None:
        checks.check_edge_weight_values(args.edge_weight)
    mask = args.mask
    if mask is None:
        return
    if mask.dtype != torch.bool:
        checks.check_node_indices("mask", mask, args.num_nodes)
        nodes, counts = mask.unique(return_counts=True)
        if len(nodes) < len(mask):
            raise ValueError(
                "mask is an integer tensor, so it must hold distinct node indices, but it repeats "
                f"{int(nodes[counts.argmax()])}; if it holds 0 or 1 per node, pass mask.bool()"
            )
    elif len(args.loss) != args.num_nodes:
        num_selected = int(mask.sum())
        if len(args.loss) != num_selected:
            raise ValueError(
                f"loss has {len(args.loss)} entries, but mask selects {num_selected} of "
                f"{args.num_nodes} nodes; expected one loss per selected node or one per node"
            )


def validate_loss(loss: Tensor, device: torch.device) -> Tensor:
    """Returns `loss`, [n] or [n, 1], as a detached, contiguous float32 or float64 vector [n]."""
    checks.check_tensor("loss", loss)
    checks.check_size("loss", loss)
    if loss.requires_grad:
        loss = loss.detach()
    if loss.dim() != 1:
        if loss.dim() == 0:
            raise ValueError(
                "loss is a scalar; expected one loss per node (compute it with reduction='none')"
            )
        if loss.shape[1:] != (1,):
            raise ValueError(
                f"loss has shape {list(loss.shape)}; expected [n] or [n, 1] "
                "(reduce it to one value per node, for example with loss.flatten(1).mean(dim=1))"
            )
        loss = loss.squeeze(1)
    if loss.dtype not in _LOSS_DTYPES:
        if not loss.is_floating_point():
            raise TypeError(f"loss has dtype {loss.dtype}; expected a floating-point dtype")
        loss = loss.float()
    checks.check_same_device("loss", loss, device)
    return loss.contiguous()


def _validate_mask(mask: Tensor, device: torch.device) -> Tensor:
    checks.check_tensor("mask", mask)
    checks.check_size("mask", mask)
    if mask.dim() != 1:
        raise ValueError(
            f"mask has shape {list(mask.shape)}; expected one dimension "
            "(select one split, for example with mask[:, 0])"
        )
    checks.check_same_device("mask", mask, device)
    if mask.dtype != torch.bool:
        if mask.dtype not in checks.INDEX_DTYPES:
            raise TypeError(
                f"mask has dtype {mask.dtype}; expected booleans (pass mask.bool()), "
                "or int32 or int64 node indices"
            )
        mask = mask.long()
    return mask.contiguous()


def _infer_num_nodes(num_losses: int, mask: Tensor | None, num_nodes: int | None) -> int:
    """Returns the number of nodes, after checking that the three arguments agree on it."""
    if mask is None:
        if num_nodes is not None and num_losses != num_nodes:
            raise ValueError(
                f"loss has {num_losses} entries but the graph has {num_nodes} nodes; "
                "pass mask= to select the nodes that have a loss"
            )
        return num_losses
    mask_size = mask.shape[0]
    if mask.dtype == torch.bool:
        if num_nodes is not None and mask_size != num_nodes:
            raise ValueError(
                f"mask has {mask_size} entries but the graph has {num_nodes} nodes; "
                "expected one boolean per node"
            )
        return mask_size
    if mask_size != num_losses:
        raise ValueError(
            f"loss has {num_losses} entries but mask has {mask_size} node indices; expected one "
            "loss per index (if mask holds 0 or 1 per node, pass mask.bool())"
        )
    if num_nodes is None:
        raise ValueError(
            "num_nodes is missing; it is required with a raw edge_index and an index mask "
            "(if mask holds 0 or 1 per node, pass mask.bool())"
        )
    return num_nodes
