"""Optimized implementations of attention and stable learning that do not use tar_ext's kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.nn import GATConv
from torch_geometric.utils import softmax


class SparsePattern:
    """The CSR structure of a graph, with one row per target node, and that of its transpose."""

    def __init__(self, edge_index: Tensor, num_nodes: int) -> None:
        self.size = (num_nodes, num_nodes)
        self.col, self.row = edge_index[:, (edge_index[1] * num_nodes + edge_index[0]).argsort()]
        nodes = torch.arange(num_nodes + 1, device=edge_index.device)
        self.rowptr = torch.searchsorted(self.row.contiguous(), nodes)
        self.transposed_perm = self.col.argsort(stable=True)
        self.transposed_rowptr = torch.searchsorted(self.col[self.transposed_perm], nodes)
        self.transposed_col = self.row[self.transposed_perm]

    def create_matrix(self, values: Tensor) -> Tensor:
        return torch.sparse_csr_tensor(
            self.rowptr, self.col, values, self.size, check_invariants=False
        )

    def create_transposed_matrix(self, values: Tensor) -> Tensor:
        values = values.index_select(0, self.transposed_perm)
        return torch.sparse_csr_tensor(
            self.transposed_rowptr, self.transposed_col, values, self.size, check_invariants=False
        )


class _CsrMatmul(torch.autograd.Function):
    """A CSR product whose backward pass neither sorts nor materializes a dense matrix."""

    @staticmethod
    def forward(ctx: Any, alpha: Tensor, x: Tensor, pattern: SparsePattern) -> Tensor:
        ctx.save_for_backward(alpha, x)
        ctx.pattern = pattern
        return pattern.create_matrix(alpha) @ x

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        alpha, x = ctx.saved_tensors
        grad_out = grad_out.contiguous()
        matrix = ctx.pattern.create_matrix(alpha)
        grad_alpha = torch.sparse.sampled_addmm(matrix, grad_out, x.t(), beta=0).values()
        grad_x = ctx.pattern.create_transposed_matrix(alpha) @ grad_out
        return grad_alpha, grad_x, None


def run_sparse_attention(conv: GATConv, pattern: SparsePattern, x: Tensor) -> Tensor:
    """Computes `conv(x, edge_index)` with a segment softmax and one sparse product per head."""
    x = conv.lin(x).view(len(x), conv.heads, -1)
    src_logits = torch.einsum("nhc,hc->nh", x, conv.att_src[0])
    dst_logits = torch.einsum("nhc,hc->nh", x, conv.att_dst[0])
    logits = src_logits.index_select(0, pattern.col) + dst_logits.index_select(0, pattern.row)
    alpha = softmax(functional.leaky_relu(logits, 0.2), pattern.row, num_nodes=len(x))
    heads = zip(alpha.t().contiguous(), x.transpose(0, 1).contiguous(), strict=True)
    outputs = [_CsrMatmul.apply(head_alpha, head_x, pattern) for head_alpha, head_x in heads]
    return torch.cat(outputs, dim=1) + conv.bias


@dataclass(frozen=True)
class _EnvOutput:
    risk: Tensor
    attention_weights: list[Tensor]


class PygStableGAT(nn.Module):
    """Stable learning on two `GATConv` layers, whose attention vectors are swapped per environment.

    Unlike tar_ext, it does not recompute the attention to stop the local term's gradient from
    reaching the backbone, so it does less work.

    Args:
        data: `x`, `y` (-1 for unlabeled nodes), `train_mask`, and `edge_index` with self loops.
        environments: [K, N] booleans, the nodes of each constructed environment.
    """

    def __init__(
        self, data: Data, environments: Tensor, heads: int, hidden_channels: int, num_classes: int
    ) -> None:
        super().__init__()
        self.x = data.x
        self.y = data.y
        self.edge_index = data.edge_index
        self.env_masks = [data.train_mask, *environments]
        self.conv1 = GATConv(data.x.shape[1], hidden_channels // heads, heads, add_self_loops=False)
        self.conv2 = GATConv(hidden_channels, num_classes, add_self_loops=False)
        self.norm = nn.BatchNorm1d(hidden_channels)
        self.shared_parameters = list(self.parameters())
        self.attention_names = [name for name, _ in self.named_parameters() if "att_" in name]
        self.env_attention = nn.ParameterList(
            self.get_parameter(name).detach().repeat(len(environments), 1, 1)
            for name in self.attention_names
        )

    def forward(self) -> tuple[Tensor, list[Tensor]]:
        """Returns each node's loss and each layer's attention weights."""
        x, (_, alpha1) = self.conv1(self.x, self.edge_index, return_attention_weights=True)
        x = functional.dropout(self.norm(x).relu(), 0.5)
        x, (_, alpha2) = self.conv2(x, self.edge_index, return_attention_weights=True)
        losses = functional.cross_entropy(x, self.y, reduction="none", ignore_index=-1)
        return losses, [alpha1, alpha2]

    def compute_losses(self) -> Iterator[Tensor]:
        """Yields the three losses of one iteration."""
        risks, _ = self._run_constructed_envs(train_shared=False)
        yield risks.sum()

        risks, outputs = self._run_constructed_envs(train_shared=True)
        observed = self._run_env(0)
        local_term = sum(
            functional.mse_loss(observed_alpha, alpha.detach())
            for output in outputs
            for observed_alpha, alpha in zip(
                observed.attention_weights, output.attention_weights, strict=True
            )
        )
        yield risks.std() + observed.risk + local_term

        risks, _ = self._run_constructed_envs(train_shared=False)
        yield risks.std()

    def _run_constructed_envs(self, train_shared: bool) -> tuple[Tensor, list[_EnvOutput]]:
        """Unfreezes either the shared or the environments' parameters, and runs environments 1+."""
        for parameter in self.shared_parameters:
            parameter.requires_grad_(train_shared)
        self.env_attention.requires_grad_(not train_shared)
        outputs = [self._run_env(env) for env in range(1, len(self.env_masks))]
        return torch.stack([output.risk for output in outputs]), outputs

    def _run_env(self, env: int) -> _EnvOutput:
        overrides = {}
        if env > 0:
            for name, vectors in zip(self.attention_names, self.env_attention, strict=True):
                overrides[name] = vectors[env - 1 : env]
        losses, attention_weights = functional_call(self, overrides)
        return _EnvOutput(losses[self.env_masks[env]].mean(), attention_weights)
