"""The matrix product, by the faster of the two libraries that torch ships for a CPU."""

import math
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor

# With fewer multiplications than this, oneDNN's set-up costs more than it saves.
SMALLEST_FOR_ONEDNN = 1 << 24
# With fewer rows, as in generation, a product costs about as much as with this many.
FEWEST_ROWS = 24
# Without AVX-512, MKL is the faster from about here.
MOST_ROWS_WITH_AVX2 = 128


@cache
def _most_rows_for_onednn() -> float:
    """Return up to how many rows oneDNN is faster than MKL, torch's choice in float32.

    On AMD's CPUs, MKL is slow on few rows and leaves AVX-512 unused. The CPU's name decides and not
    a trial, so that two runs on one machine give the same bits.
    """
    available = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    # The op is private, so a later torch may drop it.
    available = available and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    if not available:
        return 0
    cpu = torch.cpu.get_capabilities()
    if "AMD" not in str(cpu.get("cpu_name")):
        return 0
    return math.inf if cpu.get("avx512_f") else MOST_ROWS_WITH_AVX2


def stock_products() -> AbstractContextManager[None]:
    """Return a context without oneDNN, in which a product equals torch's own bit for bit."""
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and max(left.numel(), FEWEST_ROWS * len(right)) * right.shape[1] >= SMALLEST_FOR_ONEDNN
        # oneDNN copies a transposed left side, which pays only if that is the smaller one.
        and (left.stride(-1) == 1 or len(left) <= right.shape[1])
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
        and 0 < math.prod(left.shape[:-1]) <= _most_rows_for_onednn()
    )


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    # On any other strides oneDNN falls back to a reference kernel, which is far slower.
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")
    return result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        for_left, for_right = ctx.needs_input_grad
        ctx.save_for_backward(left if for_right else None, right if for_left else None)
        return _onednn(left, right)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        return (
            None if right is None else product(grads[0], right.T),
            None if left is None else product(left.T, grads[0]),
        )


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right, where `right` is a matrix."""
    if not _suits_onednn(left, right):
        return left @ right
    result: Tensor = _Product.apply(left.reshape(-1, left.shape[-1]), right)
    return result.view(*left.shape[:-1], -1)


class _UpcastProduct(torch.autograd.Function):
    """Computes inputs @ weightᵀ for a frozen 16-bit weight, saving no float32 copy for backward."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return product(inputs, weight.to(inputs.dtype).T)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return product(grads[0], ctx.saved_tensors[0].to(grads[0].dtype)), None


def affine(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `torch.nn.functional.linear`. A weight in 16 bits acts as its float32 copy would."""
    is_autocast = torch.is_autocast_enabled(device := inputs.device.type)
    has_gradient = inputs.requires_grad or weight.requires_grad
    if inputs.dtype == torch.float32 and not (has_gradient or is_autocast):
        weight = weight.float()
    if weight.dtype != torch.float32 and not weight.requires_grad:
        if is_autocast:
            inputs = inputs.to(torch.get_autocast_dtype(device))
        rows = _UpcastProduct.apply(inputs.reshape(-1, inputs.shape[-1]), weight)
        outputs: Tensor = rows.view(*inputs.shape[:-1], -1)
    elif _suits_onednn(inputs, weight.T):
        outputs = product(inputs, weight.T)
    else:
        return torch.nn.functional.linear(inputs, weight, bias)
    return outputs if bias is None else outputs + bias.to(outputs.dtype)
