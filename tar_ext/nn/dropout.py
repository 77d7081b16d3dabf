"""Dropout that draws 16 random bits per element, whereas torch's CPU dropout draws a double."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tar_ext import checks, native
from tar_ext.graph.csr import replace_csr_values
from tar_ext.native.huge_pages import allocate

_NUM_LEVELS = 2**16  # the distinct values of an int16
_SAMPLES_PER_WORD = 4  # int16 samples in an int64
# The samples drawn at a time, which stay in the cache. It must be a multiple of _SAMPLES_PER_WORD.
_CHUNK_SIZE = 2**18


def dropout(x: Tensor, p: float, training: bool = True) -> Tensor:
    """Applies `torch.nn.functional.dropout`, several times faster on a CPU.

    Args:
        x: a dense tensor of any shape, or a sparse CSR tensor.
        p: the probability that an element is set to 0. On a CPU it is rounded to a multiple of
            1/65,536, and the scale of the other elements matches the rounded value.
        training: if False, `x` is returned unchanged.

    Returns:
        A tensor with the shape and layout of `x`.
    """
    p = checks.check_float("the dropout rate", p, 1)
    if not training or p == 0:
        return x
    if x.layout == torch.sparse_csr:
        return replace_csr_values(x, dropout(x.values(), p))
    threshold = round(p * _NUM_LEVELS)
    if not x.is_cpu or torch.compiler.is_compiling() or threshold in (0, _NUM_LEVELS):
        return functional.dropout(x, p)
    mask = _sample_mask(x.shape, threshold)
    return _MaskedScale.apply(x, mask, _NUM_LEVELS / (_NUM_LEVELS - threshold))


def relu_dropout(x: Tensor, p: float, training: bool = True) -> Tensor:
    """Computes `dropout(x.relu(), p, training)` for dense `x`, which it may overwrite."""
    p = checks.check_float("the dropout rate", p, 1)
    threshold = round(p * _NUM_LEVELS) if training else 0
    if (
        not x.is_cpu
        or torch.compiler.is_compiling()
        or threshold in (0, _NUM_LEVELS)
        or not x.is_contiguous()
    ):
        return dropout(x.relu_(), p, training)
    mask = _sample_mask(x.shape, threshold)
    return _ReluDropout.apply(x, mask, _NUM_LEVELS / (_NUM_LEVELS - threshold))


def sample_dropout_scale(
    shape: tuple[int, ...], p: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Returns the factors by which `dropout` would multiply a contiguous tensor of `shape`."""
    return dropout(torch.ones(shape, dtype=dtype, device=device), p)


def _sample_mask(shape: torch.Size, threshold: int) -> Tensor:
    """Returns a uint8 tensor whose elements are 0 with probability `threshold / _NUM_LEVELS`."""
    mask = allocate(shape, torch.uint8)
    signed_threshold = threshold - _NUM_LEVELS // 2
    for chunk in mask.view(-1).split(_CHUNK_SIZE):
        num_words = math.ceil(len(chunk) / _SAMPLES_PER_WORD)
        words = torch.empty(num_words, dtype=torch.int64, device="cpu").random_(-(2**63), None)
        samples = words.view(torch.int16)[: len(chunk)]
        if _use_kernels(mask):
            torch.ops.tar_ext.threshold_samples.default(samples, signed_threshold, chunk)
        else:
            torch.ge(samples, signed_threshold, out=chunk.view(torch.bool))
    return mask


def _use_kernels(x: Tensor) -> bool:
    """Small tensors do not gain enough to justify building the kernels."""
    return x.numel() > _CHUNK_SIZE and native.use_kernels(x.device)


class _MaskedScale(torch.autograd.Function):
    """Computes `x * mask * scale`. It saves the mask as bytes, and allocates only its result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.scale = scale
        if x.dtype != torch.float32 or not _use_kernels(x):
            return mask.to(x.dtype).mul_(scale).mul_(x)
        out = allocate(x.shape, x.dtype)
        torch.ops.tar_ext.masked_scale.default(x.contiguous(), mask, scale, False, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        (mask,) = ctx.saved_tensors
        return _MaskedScale.apply(grad_out, mask, ctx.scale), None, None


class _ReluDropout(torch.autograd.Function):
    """Computes `x.relu() * mask * scale` in place, and saves only its result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, scale: float) -> Tensor:
        if x.dtype == torch.float32 and _use_kernels(x):
            torch.ops.tar_ext.masked_scale.default(x, mask, scale, True, x)
        else:
            x.relu_().mul_(mask.to(x.dtype).mul_(scale))
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        (out,) = ctx.saved_tensors
        relu_backward = torch.ops.aten.threshold_backward
        if torch.is_grad_enabled():  # for create_graph=True
            return relu_backward(grad_out, out, 0) * ctx.scale, None, None
        grad_x = relu_backward(grad_out, out, 0, grad_input=allocate(out.shape, out.dtype))
        return grad_x.mul_(ctx.scale), None, None
