"""Argument validation. `name` is the parameter's name, which each error message quotes."""

import operator
from typing import Any

import torch
from torch import Tensor

from tar_ext.errors import InputError

# The maximum number of nodes or edges, which keeps the kernels' 32-bit offsets from overflowing.
MAX_SIZE = 1_000_000_000
MAX_EDGE_WEIGHT = 1e6

INDEX_DTYPES = (torch.int32, torch.int64)


def check_int(name: str, value: Any, max_value: int, min_value: int = 0) -> int:
    """Returns `value` as an integer, which must be in `[min_value, max_value]`."""
    if not isinstance(value, int | torch.SymInt):
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} is {value!r}; expected an integer") from None
    if not min_value <= value <= max_value:
        raise InputError(
            f"{name} is {value}; expected an integer from {min_value} to {max_value:,}"
        )
    return value


def check_float(name: str, value: Any, max_value: float) -> float:
    """Returns `value` as a float, which must be in `[0, max_value]`."""
    if not isinstance(value, float):
        if not hasattr(value, "__float__"):
            raise TypeError(f"{name} is {value!r}; expected a number")
        value = float(value)
    if not 0 <= value <= max_value:
        raise InputError(f"{name} is {value}; expected a number from 0 to {max_value:,.0f}")
    return value


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} is a {type(value).__name__}; expected a tensor (use torch.as_tensor)"
        )


def check_size(name: str, values: Tensor) -> None:
    if values.numel() > MAX_SIZE:
        raise InputError(f"{name} has {values.numel():,} elements; the limit is {MAX_SIZE:,} nodes")


def check_node_mask(name: str, mask: Tensor) -> None:
    check_tensor(name, mask)
    if mask.dtype != torch.bool or mask.dim() != 1:
        raise InputError(
            f"{name} has dtype {mask.dtype} and shape {list(mask.shape)}; "
            "expected one boolean per node"
        )


def check_index_vector(name: str, indices: Tensor) -> None:
    check_tensor(name, indices)
    if indices.dtype not in INDEX_DTYPES or indices.dim() != 1:
        raise InputError(
            f"{name} has dtype {indices.dtype} and shape {list(indices.shape)}; expected a vector "
            "of node indices (for a boolean mask, pass mask.nonzero().squeeze(1))"
        )


def check_same_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise InputError(
            f"{name} is on {tensor.device} but the graph is on {device}; move one with .to()"
        )


def is_capturing_cuda_graph(device: torch.device) -> bool:
    """Whether eager operations on `device` are being recorded into a CUDA graph."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return False
    return torch.cuda.is_current_stream_capturing()


def check_edge_index(edge_index: Tensor) -> None:
    """Checks the dtype and the shape of `edge_index`, without reading its values."""
    if edge_index.dtype not in INDEX_DTYPES:
        raise TypeError(
            f"edge_index has dtype {edge_index.dtype}; expected int32 or int64 node indices "
            "(for a dense adjacency matrix, pass adj.to_sparse())"
        )
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise InputError(
            f"edge_index has shape {list(edge_index.shape)}; expected [2, num_edges] "
            "(transpose a list of pairs with .t())"
        )
    check_int("the number of edges", edge_index.shape[1], MAX_SIZE)


def check_node_indices(name: str, indices: Tensor, num_nodes: int) -> None:
    """Raises `IndexError` unless all `indices` are in `[0, num_nodes)`. Synchronizes a GPU."""
    if indices.numel() == 0:
        return
    for index in map(int, torch.aminmax(indices)):
        if not 0 <= index < num_nodes:
            hint = "expected indices from 0 to num_nodes - 1"
            if name == "edge_index" and index > 0:
                hint += " (pass mask= if only some nodes have a loss)"
            raise IndexError(
                f"{name} contains node {index}, but the graph has {num_nodes} nodes; {hint}"
            )


def check_edge_weight_shape(values: Tensor, edge_index: Tensor, name: str = "edge_weight") -> None:
    """Checks the shape, the dtype and the device of a per-edge tensor."""
    check_tensor(name, values)
    if values.shape != edge_index.shape[1:]:
        raise InputError(
            f"{name} has shape {list(values.shape)}; expected one value for each of "
            f"edge_index's {edge_index.shape[1]} columns"
        )
    if values.is_complex():
        raise TypeError(f"{name} has dtype {values.dtype}; expected real values or booleans")
    check_same_device(name, values, edge_index.device)


def check_edge_weight_values(edge_weight: Tensor) -> None:
    """Checks that all weights are in `[0, MAX_EDGE_WEIGHT]`. Synchronizes a GPU."""
    if edge_weight.dtype != torch.bool and edge_weight.numel() > 0:
        for value in torch.aminmax(edge_weight):
            check_float("a value of edge_weight", value, MAX_EDGE_WEIGHT)
