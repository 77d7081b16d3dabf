"""Validates the graph, the mask and the labels of the diffusion modules."""

from typing import Any

import torch
from torch import Tensor

from tar_ext import checks
from tar_ext.errors import InputError
from tar_ext.graph import Graph
from tar_ext.graph.inputs import resolve_num_nodes

MAX_CLASSES = 100_000


def prepare_graph(
    graph: Any, mask: Tensor, edge_weight: Tensor | None, num_nodes: int | None
) -> Graph:
    """Converts any graph form to a `Graph`. A boolean `mask` declares the number of nodes.

    Learnable edge weights are copied, because the statistics that are derived from them are
    computed only once.
    """
    checks.check_tensor("mask", mask)
    if num_nodes is None and mask.dtype == torch.bool:
        checks.check_node_mask("mask", mask)
        num_nodes = len(mask)
    if not isinstance(graph, Graph):
        graph = Graph(graph, num_nodes)
    if num_nodes is not None and mask.dtype != torch.bool:
        resolve_num_nodes(graph.num_nodes, num_nodes)
    checks.check_same_device("mask", mask, graph.device)
    if edge_weight is not None:
        graph = graph.with_edge_weight(edge_weight)
    if graph.is_learnable and graph.edge_weight is not None:
        graph = graph.with_edge_weight(graph.edge_weight.detach())
    return graph


def get_train_index(mask: Tensor, num_nodes: int) -> Tensor:
    """Returns the int64 indices [L] that `mask`, booleans [N] or distinct indices [L], selects."""
    if mask.dtype == torch.bool:
        checks.check_node_mask("mask", mask)
        if len(mask) != num_nodes:
            raise InputError(
                f"mask has {len(mask)} entries, but the graph has {num_nodes} nodes; "
                "pass one boolean per node"
            )
        return mask.nonzero().squeeze(1)
    checks.check_index_vector("mask", mask)
    checks.check_node_indices("mask", mask, num_nodes)
    if len(mask.unique()) < len(mask):
        raise InputError(
            "mask is an integer tensor, so it must hold distinct node indices, but it has "
            "duplicates; if it holds 0 or 1 per node, pass mask.bool()"
        )
    return mask.to(torch.long, copy=True)


def select_train_labels(y: Tensor, train_index: Tensor, num_nodes: int) -> Tensor:
    """Returns the int64 labels [L] of `train_index`, from `y` [N] or [N, 1]. It reads no others."""
    checks.check_tensor("y", y)
    checks.check_same_device("y", y, train_index.device)
    if y.is_floating_point() or y.shape not in ((num_nodes,), (num_nodes, 1)):
        raise InputError(
            f"y is {y.dtype} of shape {list(y.shape)}; pass one integer class per node, with shape "
            f"[{num_nodes}]. For regression or multi-label targets, use DiffusionReweighter"
        )
    labels = y.flatten()[train_index].long()
    for label in torch.aminmax(labels):
        checks.check_int("a label in mask", int(label), MAX_CLASSES - 1)
    return labels
