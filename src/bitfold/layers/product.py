"""The matrix product, by the faster of the two libraries that torch ships for a CPU."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

# In multiplications. Below it, oneDNN's set-up costs more than it saves.
SMALLEST_FOR_ONEDNN = 1 << 24
# With fewer rows, as in generation, a product costs about as much as with this many.
FEWEST_ROWS = 24


@cache
def _prefers_onednn() -> bool:
    """MKL, torch's choice in float32, runs slower kernels on AMD's CPUs.

    The maker decides and not a trial, so that two runs on one machine give the same bits.
    """
    available = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    # The op is private, so a later torch may drop it.
    available = available and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return available and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and max(left.numel(), FEWEST_ROWS * len(right)) * right.shape[1] >= SMALLEST_FOR_ONEDNN
        # It copies a transposed left side, which pays only if that is the smaller one.
        and (left.stride(-1) == 1 or len(left) <= right.shape[1])
        and not torch.is_autocast_enabled("cpu")
        and _prefers_onednn()
    )


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    # On any other strides it falls back to a reference kernel, which is far slower.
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
    """left @ right, where `right` is a matrix."""
    if not _suits_onednn(left, right):
        return left @ right
    result: Tensor = _Product.apply(left.reshape(-1, left.shape[-1]), right)
    return result.view(*left.shape[:-1], -1)


def affine(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    if not _suits_onednn(inputs, weight.T):
        return torch.nn.functional.linear(inputs, weight, bias)
    outputs = product(inputs, weight.T)
    return outputs if bias is None else outputs + bias
