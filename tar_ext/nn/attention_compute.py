"""The operator calls of `EnvAttentionConv`, on arguments that are already validated."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tar_ext.graph import Adjacency
from tar_ext.nn.dense import add_bias, linear
from tar_ext.nn.dropout import dropout, sample_dropout_scale
from tar_ext.nn.weighted_attention import scale_attention
from tar_ext.ops.attention import AttentionLogits, compute_edge_attention
from tar_ext.ops.attention_spmm import AttentionSpmmInputs, attention_spmm
from tar_ext.ops.spmm import spmm


class Projection(NamedTuple):
    """The product `features @ weight.T`, [*, H * C], which is formed only where it is needed.

    Attributes:
        features: [*, in_channels], dense or sparse.
        weight: [H * C, in_channels], or None if `features` is already the product.
    """

    features: Tensor
    weight: Tensor | None = None

    def compute(self) -> Tensor:
        if self.weight is None:
            return self.features
        return linear(self.features, self.weight)


class AttentionVectors(NamedTuple):
    """The attention vector of environment `env`, as three parts of shape [H, C]."""

    env: int
    src: Tensor
    dst: Tensor
    edge: Tensor | None


class AttentionInputs(NamedTuple):
    """The arguments that all environments of one call have in common.

    Attributes:
        adjacency: the edges. L is its number of added self loops.
        x_src: a row per source node. These rows are the messages.
        x_dst: a row per destination node, or None. It is `x_src` itself if they are the same.
        edge_attr: E + L rows, or None.
        edge_mask: [E + L] booleans, False for an edge to drop, or None.
        edge_weight: [E], which scales the attention before it is normalized, or None.
        message_scale: [E + L], an explainer's mask, or None. It scales the messages but not the
            returned attention weights.
        negative_slope: the slope of the leaky ReLU.
        use_sigmoid: if True, a sigmoid replaces both the leaky ReLU and the softmax.
        dropout: the dropout probability of the attention weights, 0 in evaluation mode.
        concat: whether to concatenate the heads or to average them.
        bias: [H * C] with `concat`, otherwise [C], or None.
    """

    adjacency: Adjacency
    x_src: Projection
    x_dst: Projection | None
    edge_attr: Projection | None
    edge_mask: Tensor | None
    edge_weight: Tensor | None
    message_scale: Tensor | None
    negative_slope: float
    use_sigmoid: bool
    dropout: float
    concat: bool
    bias: Tensor | None


def attend(
    inputs: AttentionInputs,
    env_vectors: Sequence[AttentionVectors],
    return_weights: bool = False,
    attention_cache: list[tuple[int, Tensor]] | None = None,
) -> list[tuple[Tensor, Tensor | None]]:
    """Computes the attention weights and sums the messages, for each of `env_vectors`.

    Args:
        inputs: the graph, the features and the options.
        env_vectors: the environments to compute.
        return_weights: whether the attention weights are required.
        attention_cache: see `EnvAttention.attention_cache`.

    Returns:
        For each environment, the output [num_dst_nodes, H * C or C] and the attention weights
        after dropout, [E + L, H] in edge order. The weights may be None without `return_weights`.
    """
    messages = inputs.x_src.compute()
    inputs = _select_logit_inputs(inputs, messages)
    results: list[tuple[Tensor, Tensor | None]] = []
    for vectors in env_vectors:
        logits = _compute_logits(inputs, vectors, detach_inputs=False)
        x = messages.unflatten(1, vectors.src.shape)
        if attention_cache is not None:
            attention_cache.append((vectors.env, _compute_cached_weights(inputs, vectors, logits)))
        if return_weights or not _is_fusable(inputs):
            out, alpha = _aggregate_with_weights(inputs, logits, x)
        else:
            out = _aggregate_fused(inputs, logits, x)
            alpha = None
        out = out.flatten(1) if inputs.concat else out.mean(dim=1)
        results.append((add_bias(out, inputs.bias), alpha))
    return results


def _is_fusable(inputs: AttentionInputs) -> bool:
    """Whether the weights are a plain softmax of node terms, which `attention_spmm` requires."""
    edge_terms = (inputs.edge_attr, inputs.edge_weight, inputs.message_scale)
    return not inputs.use_sigmoid and all(term is None for term in edge_terms)


def _aggregate_fused(inputs: AttentionInputs, logits: AttentionLogits, x: Tensor) -> Tensor:
    edge_scale = None
    if inputs.dropout > 0:
        # This draws the same random numbers as the dropout of the weights themselves.
        adjacency = inputs.adjacency
        num_edges = adjacency.edge_index.shape[1] + adjacency.spec.num_self_loops
        dtype = torch.promote_types(x.dtype, torch.float32)
        edge_scale = sample_dropout_scale((num_edges, x.shape[1]), inputs.dropout, dtype, x.device)
    fused_inputs = AttentionSpmmInputs(
        logits.src, logits.dst, x, inputs.edge_mask, edge_scale, inputs.negative_slope
    )
    return attention_spmm(inputs.adjacency, fused_inputs)


def _aggregate_with_weights(
    inputs: AttentionInputs, logits: AttentionLogits, x: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the sums [num_dst_nodes, H, C], and the attention weights after dropout."""
    alpha = dropout(_compute_weights(inputs, logits), inputs.dropout)
    scale = inputs.message_scale
    message_weight = alpha if scale is None else alpha * scale.unsqueeze(1)
    return spmm(inputs.adjacency, message_weight, x), alpha


def _compute_cached_weights(
    inputs: AttentionInputs, vectors: AttentionVectors, logits: AttentionLogits
) -> Tensor:
    """Returns [E + L, H], which is differentiable only in the vector of environment 0."""
    if vectors.env != 0:
        with torch.no_grad():
            return _compute_weights(inputs, logits)
    if inputs.edge_weight is not None:
        inputs = inputs._replace(edge_weight=inputs.edge_weight.detach())
    return _compute_weights(inputs, _compute_logits(inputs, vectors, detach_inputs=True))


def _compute_weights(inputs: AttentionInputs, logits: AttentionLogits) -> Tensor:
    """Returns the attention weights before dropout, [E + L, H]."""
    alpha = compute_edge_attention(inputs.adjacency, logits)
    if inputs.edge_weight is None:
        return alpha
    return scale_attention(alpha, inputs.adjacency, inputs.edge_weight, not inputs.use_sigmoid)


def _select_logit_inputs(inputs: AttentionInputs, messages: Tensor) -> AttentionInputs:
    """Replaces the node features by their projection, unless the logits then cost more."""
    x_src = Projection(messages)
    if inputs.x_dst is not inputs.x_src:
        x_dst = None if inputs.x_dst is None else Projection(inputs.x_dst.compute())
        return inputs._replace(x_src=x_src, x_dst=x_dst)
    features = inputs.x_src.features
    # Features without a gradient also save the logits' contribution to the messages' gradient.
    max_channels = messages.shape[1] - 1 if features.requires_grad else 2 * messages.shape[1]
    if features.shape[1] <= max_channels and features.layout == torch.strided:
        return inputs
    return inputs._replace(x_src=x_src, x_dst=x_src)


def _compute_logits(
    inputs: AttentionInputs, vectors: AttentionVectors, detach_inputs: bool
) -> AttentionLogits:
    """With `detach_inputs` the logits are differentiable only in `vectors`."""

    def project(projection: Projection, parts: list[Tensor]) -> Tensor:
        features, weight = projection
        # A block-diagonal matrix [H * C, len(parts) * H].
        stacked = torch.stack(parts, dim=-1).permute(1, 2, 0)
        matrix = stacked.diag_embed(dim1=0, dim2=3).flatten(2).flatten(0, 1)
        if weight is not None:
            matrix = (weight.detach() if detach_inputs else weight).t() @ matrix
        features = features.detach() if detach_inputs else features
        return linear(features.to(matrix.dtype), matrix.t())

    # The logits are exponentiated, so autocast must not reduce their precision.
    with torch.autocast(vectors.src.device.type, enabled=False):
        if inputs.x_dst is inputs.x_src:
            src, dst = project(inputs.x_src, [vectors.src, vectors.dst]).chunk(2, 1)
        else:
            src = project(inputs.x_src, [vectors.src])
            if inputs.x_dst is None:
                dst = src.new_zeros(inputs.adjacency.spec.num_dst_nodes, src.shape[1])
            else:
                dst = project(inputs.x_dst, [vectors.dst])
        edge = None
        if inputs.edge_attr is not None and vectors.edge is not None:
            edge = project(inputs.edge_attr, [vectors.edge])
    use_sigmoid = inputs.use_sigmoid
    return AttentionLogits(src, dst, edge, inputs.edge_mask, inputs.negative_slope, use_sigmoid)
