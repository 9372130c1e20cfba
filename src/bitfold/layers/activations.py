"""Quantizers for activations, queries, keys and values, which round as compressed-tensors does."""

from typing import Any

import torch
from torch import Tensor, nn

from bitfold.devices import exact_exp
from bitfold.formats.floats import E2M1, E4M3, SMALLEST_SCALE, binade
from bitfold.formats.grid import round_to_codes
from bitfold.formats.scheme import FLOAT_TYPES, Scheme
from bitfold.layers.linear import straight_through
from bitfold.layers.rounded import gate

RANGE_MOMENTUM = 0.9


def _scale_and_zero(low: Tensor, high: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    low, high = low.clamp(max=0), high.clamp(min=0)
    extent = 2 * torch.maximum(-low, high) if scheme.symmetric else high - low
    scale = _divided(extent, scheme.hi - scheme.lo)
    scale = scale.masked_fill(scale == 0, torch.finfo(torch.float32).eps)
    if scheme.symmetric:
        return scale, torch.zeros_like(scale)
    return scale, round_to_codes(scheme.lo - low / scale, scheme)


def _divided(values: Tensor, number: float) -> Tensor:
    """Divide by a number as the CPU does. CUDA would multiply by its reciprocal."""
    return values / values.new_full((), number)


class Quantizer(nn.Module):
    observing = False  # While True, a quantizer with a static range records it and rounds nothing.

    def stored(self) -> dict[str, Tensor]:
        """Return the tensors of the static range, by their suffixes in compressed-tensors."""
        return {}


class DynamicQuantizer(Quantizer):
    """Gives each vector along the last dimension its own range, so that nothing is clipped."""

    def __init__(self, bits: int, symmetric: bool = False) -> None:
        super().__init__()
        self.scheme = Scheme(bits, symmetric=symmetric)

    def forward(self, inputs: Tensor) -> Tensor:
        values = inputs.detach().float()
        low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
        scale, zero = _scale_and_zero(low, high, self.scheme)
        rounded = round_to_codes((values / scale).add_(zero), self.scheme).sub_(zero).mul_(scale)
        return straight_through(rounded.to(inputs.dtype), inputs)


class _LearnedStep(torch.autograd.Function):
    """Rounding with LSQ's gradients (Esser et al. 2019). It keeps only the input for backward."""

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


class StaticQuantizer(Quantizer):
    """Gives the whole tensor one range: a running min-max, whose step may then be learned."""

    extremes: Tensor

    def __init__(self, bits: int, symmetric: bool = False) -> None:
        super().__init__()
        self.scheme = Scheme(bits, "tensor", symmetric=symmetric)
        self.register_buffer("extremes", torch.zeros(2))
        self.log_gain = nn.Parameter(torch.zeros(1), requires_grad=False)

    def scale_and_zero(self) -> tuple[Tensor, Tensor]:
        scale, zero = _scale_and_zero(self.extremes[:1], self.extremes[1:], self.scheme)
        return scale * exact_exp(self.log_gain).float().to(scale.device), zero

    def stored(self) -> dict[str, Tensor]:
        scale, zero = self.scale_and_zero()
        zeros = {} if self.scheme.symmetric else {"zero_point": zero.to(torch.int8)}
        return {"scale": scale, **zeros}

    def forward(self, inputs: Tensor) -> Tensor:
        if self.observing:
            seen = torch.stack(inputs.detach().float().aminmax())
            self.extremes.lerp_(seen, 1 - RANGE_MOMENTUM if self.extremes.any() else 1.0)
            return inputs
        rounded = _LearnedStep.apply(inputs.float(), *self.scale_and_zero(), self.scheme)
        return rounded.to(inputs.dtype)


class FloatQuantizer(Quantizer):
    """Rounds to FP8 (a scale for each token, or one for all) or FP4 (a scale for each group)."""

    largest: Tensor

    def __init__(self, kind: str, static: bool) -> None:
        super().__init__()
        self.kind = kind
        self.observes = static or kind == "NVFP4"
        if self.observes:
            self.register_buffer("largest", torch.zeros(1))

    def stored(self) -> dict[str, Tensor]:
        """Return the static scale, rounded to bfloat16 since a server may load it as that."""
        if not self.observes:
            return {}
        largest = self.largest.clamp(min=SMALLEST_SCALE)
        if self.kind == "FP8":
            return {"scale": _divided(largest, E4M3.largest).bfloat16().float()}
        return {"global_scale": (E4M3.largest * E2M1.largest / largest).bfloat16().float()}

    def _scale(self, groups: Tensor) -> Tensor:
        stored = self.stored()
        if "scale" in stored:
            return stored["scale"]
        peaks = groups.abs().amax(-1, keepdim=True).clamp_(min=SMALLEST_SCALE)
        if self.kind == "FP8":
            return _divided(peaks, E4M3.largest)
        if self.kind == "MXFP4":  # A mantissa of 1.75 or more goes to the next power.
            return binade(peaks + binade(peaks) / 4) / 4
        scale = E4M3.nearest(stored["global_scale"] * _divided(peaks, E2M1.largest))
        return scale.masked_fill_(scale == 0, 1) / stored["global_scale"]

    def forward(self, inputs: Tensor) -> Tensor:
        values = inputs.detach().float()
        if self.observing and self.observes:
            self.largest.copy_(self.largest.maximum(values.abs().max()))
            return inputs
        groups = values.unflatten(-1, (-1, FLOAT_TYPES[self.kind].group_size or values.shape[-1]))
        scale = self._scale(groups)
        element = E4M3 if self.kind == "FP8" else E2M1
        rounded = element.nearest(groups / scale).mul_(scale).flatten(-2)
        return straight_through(rounded.to(inputs.dtype), inputs)
