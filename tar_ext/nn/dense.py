"""Dense operations whose large results are allocated in huge pages on a CPU.

Each function equals its counterpart in torch, and calls it for small tensors, on other devices,
under autocast and under `torch.compile`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tar_ext.native.huge_pages import allocate, is_large_matrix
from tar_ext.nn.fused import has_modified_call


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `functional.linear` for `weight` [out_channels, in_channels]."""
    if is_large_matrix(x, max(weight.shape)):
        return _Linear.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `x + bias` for `x` [N, C] and `bias` [C], or `x` without a bias."""
    if bias is None:
        return x
    if is_large_matrix(x, len(bias)) and bias.dtype == x.dtype:
        return _AddBias.apply(x, bias)
    return x + bias


def apply_module(module: nn.Module, x: Tensor) -> Tensor:
    """Returns `module(x)`. A plain `nn.Linear` or `nn.BatchNorm1d` is computed in huge pages."""
    if torch.compiler.is_compiling() or has_modified_call(module):
        return module(x)
    if type(module) is nn.Linear:
        return linear(x, module.weight, module.bias)
    if (
        type(module) is nn.BatchNorm1d
        and module.training
        and module.affine
        and module.momentum is not None
        and is_large_matrix(x, module.num_features)
        and x.dtype == module.weight.dtype == torch.float32
        and x.shape[1] == module.num_features
        and x.shape[0] > 1
    ):
        return _BatchNorm.apply(x, module.weight, module.bias, module)
    return module(x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_grad_x, needs_grad_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_grad_weight else None, weight if needs_grad_x else None)
        out = allocate((len(x), len(weight)), x.dtype)
        if bias is None:
            return torch.mm(x, weight.t(), out=out)
        return torch.addmm(bias, x, weight.t(), out=out)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_grad_x, needs_grad_weight, needs_grad_bias = ctx.needs_input_grad
        return (
            linear(grad_out, weight.t()) if needs_grad_x else None,
            grad_out.t() @ x if needs_grad_weight else None,
            grad_out.sum(dim=0) if needs_grad_bias else None,
        )


class _AddBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        return torch.add(x, bias, out=allocate(x.shape, x.dtype))

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor | None]:
        _, needs_grad_bias = ctx.needs_input_grad
        return grad_out, grad_out.sum(dim=0) if needs_grad_bias else None


class _BatchNorm(torch.autograd.Function):
    """`nn.BatchNorm1d` in training mode."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, module: Any) -> Tensor:
        running_mean = running_var = None
        if module.track_running_stats and module.running_mean is not None:
            module.num_batches_tracked.add_(1)
            running_mean = module.running_mean
            running_var = module.running_var
        results = (allocate(x.shape, x.dtype), torch.empty_like(bias), torch.empty_like(bias))
        out, mean, inverse_std = torch.native_batch_norm(
            x,
            weight,
            bias,
            running_mean,
            running_var,
            True,
            module.momentum,
            module.eps,
            out=results,
        )
        ctx.eps = module.eps
        ctx.save_for_backward(x, weight, mean, inverse_std)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        # Grad mode is enabled here only for create_graph=True, where torch computes `grad_x` too.
        is_differentiable = torch.is_grad_enabled()
        grad_x, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad_out,
            x,
            weight,
            running_mean=None,
            running_var=None,
            save_mean=mean,
            save_invstd=inverse_std,
            train=True,
            eps=ctx.eps,
            output_mask=[is_differentiable, True, True],
        )
        if not is_differentiable:
            scale = weight * inverse_std
            x_factor = -scale * inverse_std * grad_weight / len(x)
            offset = -scale * grad_bias / len(x) - x_factor * mean
            grad_x = torch.addcmul(offset, x, x_factor, out=allocate(x.shape, x.dtype))
            grad_x.addcmul_(grad_out, scale)
        return grad_x, grad_weight, grad_bias, None
