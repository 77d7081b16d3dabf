"""Graph attention with one attention vector per environment."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch_geometric.nn import GATConv
from torch_geometric.nn.inits import glorot

from tar_ext import checks
from tar_ext.errors import InputError
from tar_ext.graph import Adjacency, Graph
from tar_ext.graph.adjacency import read_adjacency
from tar_ext.graph.inputs import is_sparse_matrix, is_sparse_tensor
from tar_ext.nn.attention_arguments import (
    Size,
    get_adjacency_spec,
    has_duplicate_edges,
    project_edges,
    project_nodes,
)
from tar_ext.nn.attention_compute import AttentionInputs, AttentionVectors, attend
from tar_ext.nn.environments import EnvAttention
from tar_ext.nn.fused import FusedConv, is_plain_linear
from tar_ext.nn.graph_forms import (
    convert_for_pyg,
    format_attention_weights,
    get_sparse_values,
    prepare_graph,
)

type NodeFeatures = Tensor | tuple[Tensor, Tensor | None]

_VECTOR_NAMES = ("att_src", "att_dst", "att_edge")


class EnvAttentionConv(EnvAttention, FusedConv, GATConv):
    """PyG's `GATConv` on fused kernels, with one attention vector per environment.

    The other arguments are those of `GATConv`. With one environment, so is the `state_dict`.
    Environment 0 is the observed environment, which is used for inference.

    Args:
        num_envs: the number of environments, including the observed one.
        score: "softmax" over each node's incoming edges, as in `GATConv`, or an unnormalized
            "sigmoid".

    Attributes:
        att_src, att_dst, att_edge: [1, heads, out_channels], the attention vector of environment 0.
        env_att_src, env_att_dst, env_att_edge: [num_envs - 1, heads, out_channels], those of the
            other environments.
        use_edge_weight: whether a `Graph`'s edge weights scale the attention before the softmax is
            normalized, so that weight k equals k duplicate edges. An added self loop has weight 1.
    """

    score = "softmax"
    use_edge_weight = False

    if TYPE_CHECKING:  # PyG does not declare the types of its attributes

        def __getattr__(self, name: str) -> Any: ...

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        residual: bool = False,
        *,
        num_envs: int = 1,
        score: Literal["softmax", "sigmoid"] = "softmax",
        **kwargs: Any,
    ) -> None:
        if kwargs.get("node_dim") == 0:  # GATConv passes this value itself
            del kwargs["node_dim"]
        GATConv.__init__(
            self,
            in_channels=in_channels,
            out_channels=checks.check_int("out_channels", out_channels, checks.MAX_SIZE, 1),
            heads=checks.check_int("heads", heads, checks.MAX_SIZE, min_value=1),
            concat=concat,
            negative_slope=negative_slope,
            dropout=checks.check_float("dropout", dropout, 1),
            add_self_loops=add_self_loops,
            edge_dim=edge_dim,
            fill_value=fill_value,
            bias=bias,
            residual=residual,
            **kwargs,
        )
        self.score = _check_score(score)
        self.create_environments(num_envs)
        for vectors in self.constructed_parameters():
            glorot(vectors)

    @classmethod
    def from_gat(cls, conv: GATConv, *, num_envs: int = 1) -> "EnvAttentionConv":
        """Returns a copy of `conv`, with its attention vector in all `num_envs` environments."""
        if not isinstance(conv, GATConv):
            raise TypeError(f"conv is a {type(conv).__name__}; pass a GATConv")
        for base in type(conv).__mro__[: type(conv).__mro__.index(GATConv)]:
            for name in vars(base):
                is_method = callable(getattr(GATConv, name, None)) and not name.startswith("_")
                # PyG adds its generated methods to every subclass that it constructs.
                if is_method and vars(base)[name].__module__ == base.__module__:
                    raise TypeError(
                        f"conv is a {type(conv).__name__}, whose method {name} cannot be "
                        "reproduced; pass a GATConv"
                    )
        layer = copy.deepcopy(conv)
        layer.__class__ = cls
        layer.create_environments(num_envs)
        return layer

    def create_environments(self, num_envs: int) -> None:
        """Replaces the constructed environments by `num_envs - 1` copies of environment 0."""
        self.num_envs = checks.check_int("num_envs", num_envs, checks.MAX_SIZE, min_value=1)
        for name in _VECTOR_NAMES:
            observed = getattr(self, name)
            vectors = None
            if observed is not None and num_envs > 1:
                values = observed.detach().repeat(num_envs - 1, 1, 1)
                vectors = nn.Parameter(values, observed.requires_grad)
            self.register_parameter(f"env_{name}", vectors)
        if "bias" in self._parameters:  # stored optimizer states expect it as the last parameter
            self._parameters["bias"] = self._parameters.pop("bias")

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for vectors in self.constructed_parameters():
            glorot(vectors)

    def constructed_parameters(self) -> list[nn.Parameter]:
        env_vectors = [getattr(self, f"env_{name}", None) for name in _VECTOR_NAMES]
        return [vectors for vectors in env_vectors if vectors is not None]

    def forward(
        self,
        x: NodeFeatures,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
        *,
        env: int | Sequence[int] | None = None,
        edge_mask: Tensor | None = None,
    ) -> Any:
        """Applies the layer.

        Args:
            x: [N, in_channels], dense or sparse, or a tuple of source and destination features.
            edge_index: any graph that `geometric_reweight` accepts. The edges of a `Graph` that
                have weight 0 are dropped, and its other weights require `use_edge_weight`.
            edge_attr: [E, edge_dim]. The default is the values of a sparse matrix, if they have
                this shape.
            size: `(num_src_nodes, num_dst_nodes)`, either of which may be None.
            return_attention_weights: also return the weights, in `GATConv`'s form and edge order.
            env: an environment, or a sequence of environments that share one projection. With a
                sequence, the results have a leading dimension of size `len(env)`. The default is
                0, or the environment that `StableLearning` is evaluating.
            edge_mask: [E] booleans, False for an edge to drop. It replaces a `Graph`'s weights.

        Returns:
            [num_dst_nodes, heads * out_channels], or [num_dst_nodes, out_channels] without
            `concat`.
        """
        if env is None:
            env = self._get_default_env()
        elif isinstance(env, Sequence) and len(env) == 0:
            raise InputError(f"env is {env!r}; pass at least one environment")
        if edge_mask is None and isinstance(edge_index, Graph):
            edge_mask = edge_index.edge_weight
        graph = prepare_graph(edge_index, self.flow)
        adjacency = self._read_adjacency(x, graph, size)
        if isinstance(adjacency, str):
            self._check_fallback(graph, env, reason=adjacency)
            graph, edge_attr = convert_for_pyg(graph, edge_attr, edge_mask)
            self._prepare_fallback()
            return GATConv.forward(self, x, graph, edge_attr, size, return_attention_weights)

        x_dst = x if isinstance(x, Tensor) else x[1]
        residual = None if self.res is None or x_dst is None else self.res(x_dst)
        inputs = self._read_inputs(x, graph, adjacency, edge_attr, edge_mask)
        is_sequence = isinstance(env, Sequence)
        envs = env if isinstance(env, Sequence) else [env]
        env_vectors = [self._get_attention_vectors(env_index) for env_index in envs]
        results = attend(inputs, env_vectors, bool(return_attention_weights), self.attention_cache)
        outs, alphas = zip(*results, strict=True)
        out = torch.stack(outs) if is_sequence else outs[0]
        if residual is not None:
            out = out + residual
        if not return_attention_weights:
            return out
        alpha = torch.stack(alphas) if is_sequence else alphas[0]
        return out, format_attention_weights(graph, adjacency, alpha)

    def _read_adjacency(self, x: NodeFeatures, graph: Any, size: Size) -> Adjacency | str:
        """Returns the edges in the direction of `graph`, or the reason to fall back to PyG."""
        reason = self._get_fallback_reason()
        if reason is not None:
            return reason
        if self.node_dim != 0 or self.att_src.shape != (1, self.heads, self.out_channels):
            return "a changed node_dim, heads or out_channels"
        x_src, x_dst = (x, x) if isinstance(x, Tensor) else x
        spec = get_adjacency_spec(x_src, x_dst, graph, size, self.add_self_loops)
        if spec is None:
            return "an EdgeIndex whose sparse_size differs from the size of x"
        is_homogeneous = x_dst is x_src and self.lin is not None
        if self.flow == "target_to_source" and not is_homogeneous:
            return "flow='target_to_source' with bipartite features"
        adjacency = read_adjacency(graph, x_src, spec)
        # PyG merges the duplicate entries of a torch matrix when it adds self loops.
        is_merged = spec.add_self_loops and is_sparse_matrix(graph) and not is_sparse_tensor(graph)
        topology = adjacency.topology
        if is_merged and topology is not None and topology.get_cached(has_duplicate_edges):
            return "a sparse matrix with duplicate entries; call its coalesce()"
        return adjacency

    def _check_fallback(self, graph: Any, env: int | Sequence[int], reason: str) -> None:
        """Raises if the call uses a feature that `GATConv.forward` lacks."""
        if self.attention_cache is not None:
            feature = "stable learning"
        elif env != 0:
            feature = f"env={env}"
        elif self.score != "softmax":
            feature = f"score={self.score!r}"
        elif self.use_edge_weight and isinstance(graph, Graph) and graph.edge_weight is not None:
            feature = "use_edge_weight"
        else:
            return
        raise NotImplementedError(f"EnvAttentionConv with {feature} does not support {reason}")

    def _read_inputs(
        self,
        x: NodeFeatures,
        graph: Any,
        adjacency: Adjacency,
        edge_attr: Tensor | None,
        edge_mask: Tensor | None,
    ) -> AttentionInputs:
        x_src, x_dst = (x, x) if isinstance(x, Tensor) else x
        lin = self.lin
        src = project_nodes(self.lin_src if lin is None else lin, x_src)
        if x_dst is None:
            dst = None
        elif lin is not None and x_dst is x_src and (x is x_src or is_plain_linear(lin)):
            dst = src
        else:
            dst = project_nodes(self.lin_dst if lin is None else lin, x_dst)

        if edge_mask is not None:
            checks.check_edge_weight_shape(edge_mask, adjacency.edge_index, "edge_mask")
            edge_mask = edge_mask.bool()
        edge = None
        if self.lin_edge is not None:
            values = get_sparse_values(graph)
            if edge_attr is None and values is not None and values.dim() > 1:
                edge_attr = values
            if edge_attr is not None:
                edge = project_edges(
                    self.lin_edge, edge_attr, adjacency, edge_mask, self.fill_value
                )
        if edge_mask is not None:
            edge_mask = nn.functional.pad(edge_mask, (0, adjacency.spec.num_self_loops), value=True)
        is_weighted = self.use_edge_weight and isinstance(graph, Graph)
        return AttentionInputs(
            adjacency=adjacency.transpose() if self.flow == "target_to_source" else adjacency,
            x_src=src,
            x_dst=dst,
            edge_attr=edge,
            edge_mask=edge_mask,
            edge_weight=graph.edge_weight if is_weighted else None,
            message_scale=self._get_explainer_mask(adjacency),
            negative_slope=self.negative_slope,
            use_sigmoid=_check_score(self.score) == "sigmoid",
            dropout=checks.check_float("dropout", self.dropout, 1) if self.training else 0.0,
            concat=self.concat,
            bias=self.bias,
        )

    def _get_attention_vectors(self, env: int) -> AttentionVectors:
        env = checks.check_int("env", env, self.num_envs - 1)
        if env == 0:
            edge = None if self.att_edge is None else self.att_edge.squeeze(0)
            return AttentionVectors(env, self.att_src.squeeze(0), self.att_dst.squeeze(0), edge)
        edge = None if self.env_att_edge is None else self.env_att_edge[env - 1]
        return AttentionVectors(env, self.env_att_src[env - 1], self.env_att_dst[env - 1], edge)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Loads the attention vector of a `GATConv`'s checkpoint into all environments."""
        for name in _VECTOR_NAMES:
            observed = state_dict.get(prefix + name)
            if self.num_envs > 1 and observed is not None:
                vectors = observed.detach().repeat(self.num_envs - 1, 1, 1)
                state_dict.setdefault(f"{prefix}env_{name}", vectors)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __repr__(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, heads={self.heads}"
        return f"EnvAttentionConv({sizes}, num_envs={self.num_envs})"


def _check_score(score: str) -> str:
    if score not in ("softmax", "sigmoid"):
        raise InputError(f"score is {score!r}; pass 'softmax' or 'sigmoid'")
    return score
