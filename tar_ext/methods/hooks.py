"""Access to a model's last hidden states, through `return_hidden` or a forward hook."""

from typing import Any, NamedTuple

import torch
import torch_geometric.nn
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tar_ext.errors import InputError
from tar_ext.methods.base import Batch
from tar_ext.models import ConvStack, Polynormer


class ForwardOutput(NamedTuple):
    """The result of `forward_with_hidden`.

    Attributes:
        logits: [N, num_classes].
        hidden: [N, hidden_channels], the input of the model's last linear layer.
        output_weight: [num_classes, hidden_channels], the weight of that layer.
    """

    logits: Tensor
    hidden: Tensor
    output_weight: Tensor


def forward_with_hidden(model: nn.Module, x: Tensor, graph: Any) -> ForwardOutput:
    """Calls `model(x, graph)`, and also returns the input and weight of its last linear layer.

    The built-in backbones return their hidden states. For any other module, a hook records the
    last call of a `torch.nn.Linear` or `torch_geometric.nn.Linear`.

    Raises:
        InputError: the model applies no linear layer to per-node hidden states.
    """
    module = model.module if isinstance(model, DistributedDataParallel) else model
    output: ForwardOutput | None
    if isinstance(module, ConvStack | Polynormer):
        logits, hidden = model(x, graph, return_hidden=True)
        output = ForwardOutput(logits, hidden, module.get_output_weight())
    else:
        output = _forward_with_hooks(model, x, graph)
    if output is None or output.hidden is x or len(output.hidden) != len(output.logits):
        raise InputError(
            "this method requires a model that ends with a Linear on hidden states with one row "
            "per node; add a hidden layer, or a torch.nn.Linear output layer"
        )
    return output


@torch.no_grad()
def infer_hidden_channels(model: nn.Module, batch: Batch) -> int:
    """Returns the size of the last hidden states. It leaves `model` in evaluation mode."""
    return forward_with_hidden(model.eval(), batch.x, batch.graph).hidden.shape[1]


def _forward_with_hooks(model: nn.Module, x: Tensor, graph: Any) -> ForwardOutput | None:
    last_call: tuple[Tensor, Tensor] | None = None

    def record_call(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        nonlocal last_call
        last_call = (inputs[0], layer.weight)

    handles = [
        layer.register_forward_pre_hook(record_call)
        for layer in model.modules()
        if isinstance(layer, nn.Linear | torch_geometric.nn.Linear)
    ]
    try:
        logits = model(x, graph)
    finally:
        for handle in handles:
            handle.remove()
    if last_call is None:
        return None
    hidden, output_weight = last_call
    return ForwardOutput(logits, hidden, output_weight)
