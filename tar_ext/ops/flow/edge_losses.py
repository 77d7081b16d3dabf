"""Detects one loss per edge, where a raw `edge_index` leaves the number of nodes open."""

import torch
from torch import Tensor

from tar_ext.errors import InputError

# The highest probability at which the last nodes are considered not to be isolated by coincidence.
_MAX_CHANCE_PROBABILITY = 1e-9
# In a small graph the counts often match by coincidence, and a few isolated nodes are common.
_MIN_CONNECTED_NODES = 8
_MIN_TRAILING_NODES = 8


def check_losses_are_per_node(num_nodes: int, edge_index: Tensor) -> None:
    """Raises `InputError` if `num_nodes`, the length of the losses or the mask, counts edges.

    That is assumed if it equals the number of directed edges, undirected edges, or edges with one
    negative sample each, and the nodes after the highest index in `edge_index` [2, E] are too many
    to be isolated by coincidence. Only then are tensor values read, which synchronizes a GPU.
    """
    num_edges = edge_index.shape[1]
    counts_match = (
        num_nodes == num_edges or 2 * num_nodes == num_edges or num_nodes == 2 * num_edges
    )
    if not counts_match or num_nodes < _MIN_CONNECTED_NODES + _MIN_TRAILING_NODES:
        return

    num_spanned_nodes = edge_index.max() + 1
    num_trailing_nodes = num_nodes - num_spanned_nodes
    # Indices out of range are reported later.
    endpoints = edge_index.flatten().long().clamp(0, num_nodes - 1)
    is_connected = torch.zeros(num_nodes, dtype=torch.bool, device=edge_index.device)
    num_connected_nodes = is_connected.index_fill(0, endpoints, True).sum()
    isolated_fraction = 1 - num_connected_nodes / num_spanned_nodes
    is_valid = (
        (num_connected_nodes < _MIN_CONNECTED_NODES)
        | (num_trailing_nodes < _MIN_TRAILING_NODES)
        | (isolated_fraction**num_trailing_nodes > _MAX_CHANCE_PROBABILITY)
    )
    remedy = "expected one loss per node; if the last nodes are isolated, pass num_nodes="
    if torch.compiler.is_compiling():  # a branch on a tensor's value would break the graph
        torch._assert_async(is_valid, f"loss appears to have one entry per edge; {remedy}")
    elif not is_valid:
        raise InputError(
            f"loss appears to have one entry per edge: it implies {num_nodes} nodes, but the "
            f"{num_edges} edges of edge_index span {int(num_spanned_nodes)}; {remedy}"
        )
