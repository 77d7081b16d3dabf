"""Fused attention as edge attention followed by an SpMM: the test oracle and the fallback.

The arguments are those of the functions in `kernels`, with `edge_index` for the topology.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tar_ext.graph.csr import AdjacencySpec
from tar_ext.ops.attention import reference as attention_reference
from tar_ext.ops.attention.reference import AttentionLogits
from tar_ext.ops.spmm import reference as spmm_reference


class AttentionSpmmInputs(NamedTuple):
    """The logit of an edge from node j to node i is `src[j] + dst[i]`.

    Attributes:
        src: [num_src_nodes, H].
        dst: [num_dst_nodes, H].
        x: [num_src_nodes, H, C], the messages.
        edge_mask: [E + num_self_loops] booleans. An edge whose value is False gets weight 0.
        edge_scale: [E + num_self_loops, H] without a gradient, such as a scaled dropout mask. It
            multiplies the weights after the softmax.
        negative_slope: the slope of the leaky ReLU that precedes the softmax.
    """

    src: Tensor
    dst: Tensor
    x: Tensor
    edge_mask: Tensor | None = None
    edge_scale: Tensor | None = None
    negative_slope: float = 0.2

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "AttentionSpmmInputs":
        """Returns these inputs with `function` applied to each tensor."""
        return self._replace(
            src=function(self.src),
            dst=function(self.dst),
            x=function(self.x),
            edge_mask=None if self.edge_mask is None else function(self.edge_mask),
            edge_scale=None if self.edge_scale is None else function(self.edge_scale),
        )


def attention_spmm(edge_index: Tensor, spec: AdjacencySpec, inputs: AttentionSpmmInputs) -> Tensor:
    alpha = attention_reference.edge_attention(edge_index, spec, _get_logits(inputs))
    return spmm_reference.spmm(edge_index, spec, _apply_edge_scale(inputs, alpha), inputs.x)


def attention_spmm_backward(
    edge_index: Tensor,
    spec: AdjacencySpec,
    inputs: AttentionSpmmInputs,
    grad_out: Tensor,
    needs_grad_x: bool = True,
) -> tuple[Tensor, Tensor, Tensor | None]:
    logits = _get_logits(inputs)
    alpha = attention_reference.edge_attention(edge_index, spec, logits)
    grad_weight, grad_x = spmm_reference.spmm_backward(
        edge_index,
        spec,
        _apply_edge_scale(inputs, alpha),
        inputs.x,
        grad_out,
        needs_grad_x=needs_grad_x,
    )
    assert grad_weight is not None
    grad_src, grad_dst, _ = attention_reference.edge_attention_backward(
        edge_index, spec, logits, alpha, _apply_edge_scale(inputs, grad_weight)
    )
    return grad_src, grad_dst, grad_x


def _get_logits(inputs: AttentionSpmmInputs) -> AttentionLogits:
    return AttentionLogits(
        inputs.src, inputs.dst, edge_mask=inputs.edge_mask, negative_slope=inputs.negative_slope
    )


def _apply_edge_scale(inputs: AttentionSpmmInputs, values: Tensor) -> Tensor:
    return values if inputs.edge_scale is None else values * inputs.edge_scale
