"""Edge attention and its gradients in plain PyTorch: the test oracle and the fallback.

The arguments are those of the functions in `kernels`, with `edge_index` for the topology.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tar_ext.graph.csr import AdjacencySpec, get_message_edges


class AttentionLogits(NamedTuple):
    """The logit of edge e from node j to node i is `src[j] + dst[i] + edge[e]`.

    Attributes:
        src: [num_src_nodes, H].
        dst: [num_dst_nodes, H].
        edge: [E + num_self_loops, H], or None for 0.
        edge_mask: [E + num_self_loops] booleans. An edge whose value is False gets weight 0.
        negative_slope: the slope of the leaky ReLU that precedes the softmax.
        use_sigmoid: if True, a sigmoid replaces both the leaky ReLU and the softmax.
    """

    src: Tensor
    dst: Tensor
    edge: Tensor | None = None
    edge_mask: Tensor | None = None
    negative_slope: float = 0.2
    use_sigmoid: bool = False


def edge_attention(edge_index: Tensor, spec: AdjacencySpec, logits: AttentionLogits) -> Tensor:
    logit, _, dst, edge_id = _compute_edge_logits(edge_index, spec, logits)
    if logits.use_sigmoid:
        alpha = logit.sigmoid()
    else:
        logit = functional.leaky_relu(logit, logits.negative_slope)
        max_logit = torch.zeros_like(logits.dst).scatter_reduce_(
            0, dst[:, None].expand_as(logit), logit.detach(), "amax", include_self=False
        )
        exp_logit = (logit - max_logit[dst]).exp()
        alpha = exp_logit / _scatter_sum(exp_logit, dst, spec.num_dst_nodes)[dst]
    out = alpha.new_zeros(edge_index.shape[1] + spec.num_self_loops, alpha.shape[1])
    return out.index_copy_(0, edge_id, alpha)


def edge_attention_backward(
    edge_index: Tensor,
    spec: AdjacencySpec,
    logits: AttentionLogits,
    alpha: Tensor,
    grad_alpha: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    logit, src, dst, edge_id = _compute_edge_logits(edge_index, spec, logits)
    product = alpha[edge_id] * grad_alpha[edge_id]
    if logits.use_sigmoid:
        grad_logit = product * (1 - alpha[edge_id])
    else:
        grad_logit = product - alpha[edge_id] * _scatter_sum(product, dst, spec.num_dst_nodes)[dst]
        grad_logit = torch.where(logit > 0, grad_logit, logits.negative_slope * grad_logit)
    grad_src = _scatter_sum(grad_logit, src, spec.num_src_nodes)
    grad_dst = _scatter_sum(grad_logit, dst, spec.num_dst_nodes)
    grad_edge = _scatter_sum(grad_logit, edge_id, len(alpha))
    return grad_src, grad_dst, grad_edge


def _compute_edge_logits(
    edge_index: Tensor, spec: AdjacencySpec, logits: AttentionLogits
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the logit [nnz, H], source, destination and edge id of each unmasked edge."""
    edge_index, edge_id = get_message_edges(edge_index.long(), spec)
    if logits.edge_mask is not None:
        mask = logits.edge_mask[edge_id]
        edge_index = edge_index[:, mask]
        edge_id = edge_id[mask]
    src, dst = edge_index
    logit = logits.src[src] + logits.dst[dst]
    if logits.edge is not None:
        logit = logit + logits.edge[edge_id]
    return logit, src, dst, edge_id


def _scatter_sum(values: Tensor, index: Tensor, num_rows: int) -> Tensor:
    return values.new_zeros(num_rows, values.shape[1]).index_add_(0, index, values)
