"""The serializable configuration of a node classification model."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from tar_ext import checks
from tar_ext.errors import ConfigError, InputError, Parameter
from tar_ext.models.polynormer import Polynormer
from tar_ext.models.stacks import APPNP, GAT, GCN, SGC
from tar_ext.nn import EnvAttentionConv

MODELS = {"gcn": GCN, "gat": GAT, "sgc": SGC, "appnp": APPNP, "polynormer": Polynormer}
ATTENTION_MODELS = ("gat", "polynormer")


@dataclass(frozen=True)
class Backbone:
    """The name and hyperparameters of a model. The defaults are those of the GOOD benchmark.

    Args:
        name: a key of `MODELS`.
        hidden: the number of hidden channels, summed over the heads.
        layers: the number of graph convolutions.
        heads: the number of attention heads. Only "gat" and "polynormer" use it.
        dropout: the dropout probability of the hidden states.
        input_dropout: the dropout probability of the input features.
        classifier: whether a linear layer follows the last convolution. If false, that convolution
            outputs the logits. "polynormer" always has a linear output layer.
    """

    name: str = "gcn"
    hidden: int = 300
    layers: int = 3
    heads: int = 1
    dropout: float = 0.5
    input_dropout: float = 0.0
    classifier: bool = True

    def __post_init__(self) -> None:
        if self.name not in MODELS:
            raise InputError(f"there is no model {self.name!r}; choose from {', '.join(MODELS)}")
        for name in ("hidden", "layers", "heads"):
            checks.check_int(name, getattr(self, name), 100_000, min_value=1)
        for name in ("dropout", "input_dropout"):
            checks.check_float(name, getattr(self, name), 1)

    def build(
        self, in_channels: int, out_channels: int, num_envs: int = 1, weighted: bool = False
    ) -> nn.Module:
        """Returns a newly initialized model.

        Args:
            in_channels: the number of input features.
            out_channels: the number of classes.
            num_envs: the number of attention vectors per layer. A value above 1 requires a model
                with attention.
            weighted: whether attention is scaled by a `Graph`'s edge weights. The other models
                always use them.
        """
        options: dict[str, Any] = {
            "hidden": self.hidden,
            "layers": self.layers,
            "dropout": self.dropout,
            "input_dropout": self.input_dropout,
        }
        if self.name != "polynormer":
            options["classifier"] = self.classifier
        if self.name in ATTENTION_MODELS:
            if self.hidden % self.heads != 0:
                raise ConfigError(
                    f"{self.hidden} hidden channels are not divisible by {self.heads} heads; set ",
                    Parameter("hidden"),
                    " to a multiple of ",
                    Parameter("heads"),
                )
            options["heads"] = self.heads
            options["num_envs"] = num_envs
        elif num_envs > 1:
            raise InputError(
                f"this method needs attention, but the model {self.name!r} has none; choose the "
                f"model {' or '.join(ATTENTION_MODELS)}"
            )
        model = MODELS[self.name](in_channels, out_channels, **options)
        for module in model.modules():
            if isinstance(module, EnvAttentionConv):
                module.use_edge_weight = weighted
        return model
