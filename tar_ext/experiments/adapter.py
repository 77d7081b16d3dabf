"""Calls a user's module with the arguments that PyG models take."""

import inspect
from typing import Any

from torch import Tensor, nn

from tar_ext.errors import InputError
from tar_ext.graph import Graph, Topology


class EdgeIndexAdapter(nn.Module):
    """Calls a user's module with a plain `edge_index`, without the edges whose weight is 0.

    Args:
        module: is called as `module(x, edge_index)`.
        weighted: whether the data has edge weights, which are passed as `edge_weight=`. Otherwise
            the weights of a `Graph` are only an edge mask or a sampler's correction.

    Raises:
        InputError: `weighted` is true, but `module` would not use the weights.
    """

    def __init__(self, module: nn.Module, weighted: bool) -> None:
        super().__init__()
        if weighted and not _accepts_edge_weight(module):
            raise InputError(
                f"the graph has edge weights, but {type(module).__name__} does not use them; give "
                "its forward an edge_weight parameter, or remove them with `del data.edge_weight`"
            )
        self.module = module
        self.weighted = weighted
        self._accepts_env = _accepts_env(module)

    def forward(self, x: Tensor, graph: Graph, **kwargs: Any) -> Tensor:
        edge_index = graph.topology.get_cached(_get_int64_edge_index)
        if graph.edge_weight is not None:
            edge_mask = graph.edge_weight.bool()
            edge_index = edge_index[:, edge_mask]
            if self.weighted:
                kwargs["edge_weight"] = graph.edge_weight[edge_mask].to(x.dtype)
        if not self._accepts_env:
            kwargs.pop("env", None)  # StableLearning also selects it in the layers themselves
        logits = self.module(x, edge_index, **kwargs).view(len(x), -1)
        if logits.shape[1] == 1:
            # A single logit is that of class 1, relative to a logit of 0 for class 0.
            return nn.functional.pad(logits, (1, 0))
        return logits


def _accepts_edge_weight(module: nn.Module) -> bool:
    # All of PyG's BasicGNN models have the parameter, but GraphSAGE and others discard the value.
    has_parameter = "edge_weight" in inspect.signature(module.forward).parameters
    return has_parameter and getattr(module, "supports_edge_weight", True)


def _accepts_env(module: nn.Module) -> bool:
    parameters = inspect.signature(module.forward).parameters.values()
    return any(
        parameter.name == "env" or parameter.kind == parameter.VAR_KEYWORD
        for parameter in parameters
    )


def _get_int64_edge_index(topology: Topology) -> Tensor:
    return topology.edge_index.long()
