"""The base class of modules that hold a graph and per-node state."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from tar_ext import checks
from tar_ext.graph import Graph


class GraphModule(nn.Module):
    """Moves its `graph` and buffers to another device, but never casts them.

    A model that contains the module may be cast to float16, in which 1 / N underflows.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(torch.empty(0, device=self.graph.device)).device
        self.graph = self.graph.to(device)
        return super()._apply(lambda values: values.to(device), recurse)

    def _check_not_capturing(self) -> None:
        """Call it before advancing a counter on the host, which a CUDA graph would not replay."""
        if checks.is_capturing_cuda_graph(self.graph.device):
            raise RuntimeError(
                f"{type(self).__name__} counts its steps on the host, so a CUDA graph would repeat "
                "one step forever; compute the loss outside the capture"
            )
