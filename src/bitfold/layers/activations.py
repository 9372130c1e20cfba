"""Asymmetric quantizers for activations, queries, keys and values."""

from typing import Any

import torch
from torch import Tensor, nn

from bitfold.formats.grid import round_to_codes
from bitfold.formats.scheme import Scheme
from bitfold.layers.linear import straight_through
from bitfold.layers.rounded import gate

RANGE_MOMENTUM = 0.9


def _scale_and_zero(low: Tensor, high: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    low, high = low.clamp(max=0), high.clamp(min=0)
    # A tensor as divisor: CUDA would turn division by a number into a product.
    scale = (high - low) / low.new_full((), scheme.hi - scheme.lo)
    scale = scale.masked_fill(scale == 0, torch.finfo(torch.float32).eps)
    return scale, round_to_codes(scheme.lo - low / scale, scheme)


class DynamicQuantizer(nn.Module):
    """Each vector along the last dimension gets its own range, so nothing is clipped."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.scheme = Scheme(bits, symmetric=False)

    def forward(self, inputs: Tensor) -> Tensor:
        values = inputs.detach().float()
        low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
        scale, zero = _scale_and_zero(low, high, self.scheme)
        rounded = round_to_codes((values / scale).add_(zero), self.scheme).sub_(zero).mul_(scale)
        return straight_through(rounded.to(inputs.dtype), inputs)


class _LearnedStep(torch.autograd.Function):
    """LSQ's gradients (Esser et al. 2019), keeping only the input for backward."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: Tensor, zero: Tensor, scheme: Scheme) -> Tensor:
        ctx.scheme = scheme
        ctx.save_for_backward(inputs, scale, zero)
        return round_to_codes(inputs / scale + zero, scheme).sub_(zero).mul_(scale)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, scale, zero = ctx.saved_tensors
        positions = inputs / scale + zero
        inside = gate(grads[0], positions, ctx.scheme.lo - 0.5, ctx.scheme.hi + 0.5)
        grad_scale = None
        if ctx.needs_input_grad[1]:
            steps = round_to_codes(positions, ctx.scheme) - zero
            grad_scale = ((grads[0] * steps).sum() - (inside * inputs).sum() / scale).view_as(scale)
        return inside, grad_scale, None, None


class StaticQuantizer(nn.Module):
    """One range for the whole tensor: a running min-max, whose step may then be learned."""

    extremes: Tensor

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.scheme = Scheme(bits, "tensor", symmetric=False)
        self.observing = False
        self.register_buffer("extremes", torch.zeros(2))
        self.log_gain = nn.Parameter(torch.zeros(1), requires_grad=False)

    def scale_and_zero(self) -> tuple[Tensor, Tensor]:
        scale, zero = _scale_and_zero(self.extremes[:1], self.extremes[1:], self.scheme)
        return scale * self.log_gain.double().exp().float(), zero

    def forward(self, inputs: Tensor) -> Tensor:
        if self.observing:
            seen = torch.stack(inputs.detach().float().aminmax())
            self.extremes.lerp_(seen, 1 - RANGE_MOMENTUM if self.extremes.any() else 1.0)
            return inputs
        rounded = _LearnedStep.apply(inputs.float(), *self.scale_and_zero(), self.scheme)
        return rounded.to(inputs.dtype)
