"""Polynormer (Deng et al. 2024), as defined in its paper."""

from typing import Any

import torch
from torch import Tensor, nn

from tar_ext.nn import EnvAttentionConv, dropout


class Polynormer(nn.Module):
    """Local attention layers, followed by global linear attention layers.

    Training has two phases with separate output layers. The first uses only the local layers. The
    second begins when `set_progress` receives 0.5 or more, and sets the buffer `use_global`.

    Args:
        in_channels: the number of input features.
        out_channels: the number of classes.
        hidden: the number of hidden channels, summed over the heads.
        layers: the number of local layers.
        global_layers: the number of global layers.
        heads: the number of attention heads.
        dropout: the dropout probability of the hidden states.
        input_dropout: the dropout probability of the input features.
        num_envs: the number of attention vectors per local layer.
    """

    use_global: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        hidden: int = 512,
        layers: int = 5,
        global_layers: int = 1,
        heads: int = 1,
        dropout: float = 0.5,
        input_dropout: float = 0.0,
        num_envs: int = 1,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.input_dropout = input_dropout
        self.embed = nn.Linear(in_channels, hidden)
        self.local_layers = nn.ModuleList(
            _LocalLayer(hidden, heads, dropout, num_envs) for _ in range(layers)
        )
        self.global_layers = nn.ModuleList(
            _GlobalLayer(hidden, heads) for _ in range(global_layers)
        )
        self.norm = nn.LayerNorm(hidden)
        self.global_out = nn.Linear(hidden, hidden)
        self.local_head = nn.Linear(hidden, out_channels)
        self.global_head = nn.Linear(hidden, out_channels)
        self.register_buffer("use_global", torch.tensor(False))

    def set_progress(self, fraction: float) -> None:
        """Selects the training phase from the completed `fraction` of all epochs."""
        self.use_global.fill_(fraction >= 0.5)

    def forward(self, x: Tensor, graph: Any, env: int = 0, *, return_hidden: bool = False) -> Any:
        """Computes the logits.

        Args:
            x: [N, in_channels] node features, dense or sparse CSR.
            graph: any graph that `geometric_reweight` accepts.
            env: the environment whose attention vectors the local layers use.
            return_hidden: whether to also return the input of the output layer.

        Returns:
            The logits [N, out_channels], or with `return_hidden` the logits and the hidden states
            [N, hidden].
        """
        x = self.embed(dropout(x, self.input_dropout, self.training))
        x = dropout(x, self.dropout, self.training)
        hidden = torch.zeros_like(x)
        for layer in self.local_layers:
            x = layer(x, graph, env)
            hidden = hidden + x
        if self.use_global:
            hidden = self.norm(hidden)
            for layer in self.global_layers:
                hidden = self.apply_global_layer(layer, None, hidden)
            logits = self.global_head(hidden)
        else:
            logits = self.local_head(hidden)
        return (logits, hidden) if return_hidden else logits

    def apply_global_layer(self, layer: nn.Module, summary: Tensor | None, x: Tensor) -> Tensor:
        """Updates `x` [n, hidden] from the `summary` of all nodes, by default that of `x`."""
        return dropout(self.global_out(layer(x, summary)).relu(), self.dropout, self.training)

    def get_output_weight(self) -> Tensor:
        """Returns the [out_channels, hidden] weight of the current phase's output layer."""
        return self.global_head.weight if self.use_global else self.local_head.weight


class _LocalLayer(nn.Module):
    def __init__(self, channels: int, heads: int, dropout: float, num_envs: int) -> None:
        super().__init__()
        self.conv = EnvAttentionConv(
            channels, channels // heads, heads, add_self_loops=False, bias=False, num_envs=num_envs
        )
        self.gate = nn.Linear(channels, channels)
        self.skip = nn.Linear(channels, channels)
        self.norm = nn.LayerNorm(channels)
        self.beta = nn.Parameter(torch.zeros(channels))
        self.dropout = dropout

    def forward(self, x: Tensor, graph: Any, env: int) -> Tensor:
        return self.update_nodes(x, self.conv(x, graph, env=env))

    def update_nodes(self, x: Tensor, messages: Tensor) -> Tensor:
        out = (messages + self.skip(x)).relu()
        out = dropout(out, self.dropout, self.training)
        beta = self.beta.sigmoid()
        return (1 - beta) * self.norm(self.gate(x).relu() * out) + beta * out


class _GlobalLayer(nn.Module):
    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.key = nn.Linear(channels, channels)
        self.value = nn.Linear(channels, channels)
        self.gate = nn.Linear(channels, channels)
        self.norm = nn.LayerNorm(channels)
        self.beta = nn.Parameter(torch.zeros(channels))
        self.heads = heads

    def summarize_nodes(self, x: Tensor, key: Tensor | None = None) -> Tensor:
        """Sums the products `key * value`, and in the last column the keys: [H, C, C + 1]."""
        if key is None:
            key = self._compute_keys(x)
        value = self.value(x).unflatten(1, (self.heads, -1))
        key_value = torch.einsum("nhk,nhv->hkv", key, value)
        return torch.cat([key_value, key.sum(dim=0).unsqueeze(2)], dim=2)

    def _compute_keys(self, x: Tensor) -> Tensor:
        return self.key(x).sigmoid().unflatten(1, (self.heads, -1))

    def forward(self, x: Tensor, summary: Tensor | None = None) -> Tensor:
        key = self._compute_keys(x)  # queries and keys share one projection
        if summary is None:
            summary = self.summarize_nodes(x, key)
        key_value = summary[:, :, :-1]
        normalizer = torch.einsum("nhk,hk->nh", key, summary[:, :, -1])
        out = torch.einsum("nhk,hkv->nhv", key, key_value) / normalizer.unsqueeze(2)
        return self.norm(out.flatten(1)) * (self.gate(x) + self.beta.sigmoid())
