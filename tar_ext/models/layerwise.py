"""Exact inference, one layer and one chunk at a time, for graphs that exceed a device."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tar_ext.graph import Graph
from tar_ext.graph.csr import expand_ranges, get_csr
from tar_ext.models.input_transform import apply_input_transform
from tar_ext.models.polynormer import Polynormer
from tar_ext.models.stacks import APPNP, ConvStack
from tar_ext.nn import EnvAttentionConv, propagate

DEFAULT_CHUNK_SIZE = 500_000
# An edge takes far less memory than a node's hidden states.
_MAX_EDGES_PER_UNCHUNKED_NODE = 20
_COLUMNS_PER_BLOCK = 64


@torch.no_grad()
def predict_by_layers(
    model: ConvStack | Polynormer, x: Tensor, graph: Graph, size: int = DEFAULT_CHUNK_SIZE
) -> Tensor:
    """Computes `model.eval()(x, graph)` with bounded memory on the model's device.

    The CPU stores one [N, hidden] matrix for a `GCN`, `SGC` or `APPNP`, two for a `GAT` and four
    for a `Polynormer`. The time is linear in the number of nodes and edges. A graph with at most
    `size` nodes and `20 * size` edges is processed in one call.

    Args:
        model: a built-in model on any device. It is left in evaluation mode.
        x: [N, in_channels] dense node features on the CPU.
        graph: a graph on the CPU, with or without edge weights.
        size: the number of nodes, or of destination nodes plus edges, in a chunk. A chunk can
            exceed it by the incoming edges of one node.

    Returns:
        [N, out_channels] logits on the CPU.
    """
    model.eval()
    device = next(model.parameters()).device
    if graph.num_nodes <= size and graph.num_edges <= _MAX_EDGES_PER_UNCHUNKED_NODE * size:
        return model(x.to(device), graph.to(device)).cpu()
    executor = _ChunkExecutor(graph, device, size)
    if isinstance(model, Polynormer):
        return _predict_polynormer(model, x, executor)
    return _predict_conv_stack(model, x, executor)


class _Chunk(NamedTuple):
    """The one-hop subgraph of the destination nodes `start` to `end - 1`."""

    start: int
    end: int
    n_id: Tensor  # the destination nodes, followed by their other source nodes
    graph: Graph  # relabeled to positions in n_id


@dataclass(frozen=True)
class _ChunkExecutor:
    """Applies operations to [N, C] matrices on the CPU, at most `size` rows at a time."""

    graph: Graph
    device: torch.device
    size: int

    def map_rows(
        self, function: Callable[..., Tensor], *inputs: Tensor, overwrite: bool = True
    ) -> Tensor:
        """Applies a row-wise `function`. With `overwrite` it may reuse `inputs[0]` as output."""
        first = inputs[0]
        out = None
        for start in range(0, len(first), self.size):
            rows = slice(start, start + self.size)
            chunk_out = function(*(matrix[rows].to(self.device) for matrix in inputs))
            if out is None:
                shape = (len(first), chunk_out.shape[1])
                out = first if overwrite and first.shape == shape else first.new_empty(shape)
            out[rows] = chunk_out
        assert out is not None
        return out

    def propagate_(self, x: Tensor, hops: int) -> Tensor:
        """Applies `propagate` in place. Columns are independent, so it needs no halo nodes."""
        for block in x.split(_COLUMNS_PER_BLOCK, dim=1):
            block.copy_(propagate(block.contiguous(), self.graph, hops))
        return x

    def aggregate_with_attention(self, conv: Any, projected: Tensor) -> Tensor:
        """Returns `conv(x, graph)` for `projected = conv.lin(x)`, which has the same shape."""
        # A node is a source in many chunks, and must not be projected again in each of them.
        conv = copy.deepcopy(conv)
        conv.lin = nn.Identity()
        out = torch.empty_like(projected)
        for chunk in self._generate_chunks():
            chunk_out = conv(projected[chunk.n_id].to(self.device), chunk.graph.to(self.device))
            out[chunk.start : chunk.end] = chunk_out[: chunk.end - chunk.start]
        return out

    def _generate_chunks(self) -> Iterator[_Chunk]:
        graph = self.graph
        csr = get_csr(graph.topology, "dst")
        rowptr = csr.rowptr.long()
        cumulative_size = rowptr + torch.arange(len(rowptr))
        boundaries = torch.arange(0, int(cumulative_size[-1]), self.size)
        starts = torch.searchsorted(cumulative_size, boundaries)
        for start, end in pairwise(sorted({*starts.tolist(), graph.num_nodes})):
            dst, csr_index = expand_ranges(rowptr[start:end], rowptr[start + 1 : end + 1])
            src = csr.col[csr_index].long()
            is_halo = (src < start) | (src >= end)
            halo_nodes, halo_index = src[is_halo].unique(return_inverse=True)
            src = (src - start).masked_scatter_(is_halo, halo_index + end - start)
            n_id = torch.cat([torch.arange(start, end), halo_nodes])
            edge_weight = None
            if graph.edge_weight is not None:
                edge_weight = graph.edge_weight[csr.edge_id[csr_index]]
            yield _Chunk(start, end, n_id, Graph(torch.stack([src, dst]), len(n_id), edge_weight))


def _project_inputs(
    model: nn.Module, lin: nn.Module, x: Tensor, executor: _ChunkExecutor
) -> Tensor:
    return executor.map_rows(
        lambda rows: lin(apply_input_transform(model, rows)), x, overwrite=False
    )


def _predict_conv_stack(model: Any, x: Tensor, executor: _ChunkExecutor) -> Tensor:
    for index, conv in enumerate(model.convs):
        x = (
            executor.map_rows(conv.lin, x)
            if index > 0
            else _project_inputs(model, conv.lin, x, executor)
        )
        if isinstance(conv, EnvAttentionConv):
            x = executor.aggregate_with_attention(conv, x)
        else:
            x = executor.propagate_(x, conv.hops).add_(conv.bias.cpu())
        if index < len(model.norms):
            x = executor.map_rows(partial(model.apply_norm_and_activation, index), x)
    logits = executor.map_rows(model.classifier, x)
    del x
    return model.smooth_logits(logits, executor.graph) if isinstance(model, APPNP) else logits


def _predict_polynormer(model: Any, x: Tensor, executor: _ChunkExecutor) -> Tensor:
    x = _project_inputs(model, model.embed, x, executor)
    hidden = torch.zeros_like(x)
    for layer in model.local_layers:
        messages = executor.map_rows(layer.conv.lin, x, overwrite=False)
        messages = executor.aggregate_with_attention(layer.conv, messages)
        x = executor.map_rows(layer.update_nodes, x, messages)
        del messages
        hidden += x
    if not model.use_global:
        return executor.map_rows(model.local_head, hidden)
    hidden = executor.map_rows(model.norm, hidden)
    for layer in model.global_layers:
        chunks = hidden.split(executor.size)
        summary = sum(layer.summarize_nodes(chunk.to(executor.device)) for chunk in chunks)
        hidden = executor.map_rows(partial(model.apply_global_layer, layer, summary), hidden)
    return executor.map_rows(model.global_head, hidden)
