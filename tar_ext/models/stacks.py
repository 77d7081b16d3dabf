"""Backbones that stack graph convolutions of one type."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tar_ext.nn import EnvAttentionConv, GCNConv, dropout, propagate
from tar_ext.nn.dense import apply_module
from tar_ext.nn.dropout import relu_dropout


class ConvStack(nn.Module):
    """A stack of layers that each apply a convolution, batch norm, ReLU and dropout.

    Args:
        create_conv: `create_conv(in_channels, out_channels, is_hidden)` returns one convolution,
            whose projection is its attribute `lin`. `is_hidden` is false if it outputs the logits.
        in_channels: the number of input features.
        out_channels: the number of classes.
        hidden: the number of hidden channels.
        layers: the number of convolutions.
        dropout: the dropout probability of the hidden states.
        input_dropout: the dropout probability of the input features.
        classifier: if true, the last layer has no ReLU and a linear layer follows it, as in the
            GOOD benchmark. If false, the last convolution outputs the logits.
    """

    def __init__(
        self,
        create_conv: Callable[[int, int, bool], nn.Module],
        in_channels: int,
        out_channels: int,
        *,
        hidden: int = 300,
        layers: int = 3,
        dropout: float = 0.5,
        input_dropout: float = 0.0,
        classifier: bool = True,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.input_dropout = input_dropout
        self.has_classifier = classifier
        num_hidden_layers = layers if classifier else layers - 1
        self.convs = nn.ModuleList()
        for index in range(layers):
            is_hidden = index < num_hidden_layers
            conv_in_channels = in_channels if index == 0 else hidden
            conv_out_channels = hidden if is_hidden else out_channels
            self.convs.append(create_conv(conv_in_channels, conv_out_channels, is_hidden))
        self.norms = nn.ModuleList(nn.BatchNorm1d(hidden) for _ in range(num_hidden_layers))
        self.classifier = nn.Linear(hidden, out_channels) if classifier else nn.Identity()

    def forward(
        self, x: Tensor, graph: Any, *, return_hidden: bool = False, **conv_options: Any
    ) -> Any:
        """Computes the logits.

        Args:
            x: [N, in_channels] node features, dense or sparse CSR.
            graph: any graph that `geometric_reweight` accepts.
            return_hidden: whether to also return the input of the output layer, which is the
                classifier or, without one, the last convolution.
            conv_options: keyword arguments for every convolution, such as `env`.

        Returns:
            The logits [N, out_channels], or with `return_hidden` the logits and the hidden states
            [N, hidden].
        """
        hidden = dropout(x, self.input_dropout, self.training)
        for index in range(len(self.norms)):
            hidden = self.convs[index](hidden, graph, **conv_options)
            hidden = self.apply_norm_and_activation(index, hidden)
        if self.has_classifier:
            logits = apply_module(self.classifier, hidden)
        else:
            logits = self.convs[-1](hidden, graph, **conv_options)
        return (logits, hidden) if return_hidden else logits

    def get_output_weight(self) -> Tensor:
        """Returns the [out_channels, hidden] weight of the output layer."""
        if self.has_classifier:
            return self.classifier.get_parameter("weight")
        return self.convs[-1].get_parameter("lin.weight")

    def apply_norm_and_activation(self, index: int, x: Tensor) -> Tensor:
        """Applies the row-wise operations that follow convolution `index` to `x` [n, hidden]."""
        x = apply_module(self.norms[index], x)
        if index < len(self.convs) - 1:
            return relu_dropout(x, self.dropout, self.training)
        return dropout(x, self.dropout, self.training)


class GCN(ConvStack):
    """A graph convolutional network (Kipf and Welling 2017).

    Args:
        in_channels: the number of input features.
        out_channels: the number of classes.
        options: the keyword arguments of `ConvStack`.
    """

    def __init__(self, in_channels: int, out_channels: int, **options: Any) -> None:
        def create_conv(in_channels: int, out_channels: int, is_hidden: bool) -> nn.Module:
            return GCNConv(in_channels, out_channels)

        super().__init__(create_conv, in_channels, out_channels, **options)


class GAT(ConvStack):
    """A graph attention network (Veličković et al. 2018). `env=` in the call selects the attention.

    Args:
        in_channels: the number of input features.
        out_channels: the number of classes.
        heads: the number of heads of a hidden layer, whose outputs are concatenated to `hidden`
            channels. A layer that outputs the logits has one head.
        num_envs: the number of attention vectors per layer, including the observed environment's.
        options: the keyword arguments of `ConvStack`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        heads: int = 1,
        num_envs: int = 1,
        **options: Any,
    ) -> None:
        def create_conv(in_channels: int, out_channels: int, is_hidden: bool) -> nn.Module:
            num_heads = heads if is_hidden else 1
            return EnvAttentionConv(
                in_channels, out_channels // num_heads, num_heads, num_envs=num_envs
            )

        super().__init__(create_conv, in_channels, out_channels, **options)


class SGC(ConvStack):
    """A stack of simplified graph convolutions (Wu et al. 2019).

    Args:
        in_channels: the number of input features.
        out_channels: the number of classes.
        hops: the number of propagation steps in each convolution.
        options: the keyword arguments of `ConvStack`.
    """

    def __init__(
        self, in_channels: int, out_channels: int, *, hops: int = 2, **options: Any
    ) -> None:
        def create_conv(in_channels: int, out_channels: int, is_hidden: bool) -> nn.Module:
            return GCNConv(in_channels, out_channels, hops=hops)

        super().__init__(create_conv, in_channels, out_channels, **options)


class APPNP(GCN):
    """A GCN whose logits are smoothed by personalized PageRank (Gasteiger et al. 2019).

    Args:
        in_channels: the number of input features.
        out_channels: the number of classes.
        hops: the number of smoothing steps.
        teleport: the weight of the unsmoothed logits in each step.
        options: the keyword arguments of `ConvStack`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        hops: int = 5,
        teleport: float = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, **options)
        self.hops = hops
        self.teleport = teleport

    def forward(
        self, x: Tensor, graph: Any, *, return_hidden: bool = False, **conv_options: Any
    ) -> Any:
        logits, hidden = super().forward(x, graph, return_hidden=True, **conv_options)
        smoothed = self.smooth_logits(logits, graph)
        return (smoothed, hidden) if return_hidden else smoothed

    def smooth_logits(self, logits: Tensor, graph: Any) -> Tensor:
        """Applies personalized PageRank to `logits` [N, out_channels]."""
        smoothed = logits
        for _ in range(self.hops):
            smoothed = propagate(smoothed, graph).lerp(logits, self.teleport)
        return smoothed
