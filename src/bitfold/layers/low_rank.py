"""LR-QAT (Bondarenko, Del Chiaro and Nagel 2024): a low-rank adapter inside the rounding."""

import math

import torch
from torch import Tensor, nn

from bitfold.layers.linear import Gradients, straight_through
from bitfold.layers.rounded import RoundedWeight
from bitfold.layers.scales import Scales
from bitfold.quant.grid import grouped
from bitfold.quant.positions import PositionFormat

FLOAT32_BITS = 24


def snap(factor: Tensor, bits: int) -> Tensor:
    """Round to integers of at most `bits` bits, times one power of two."""
    peak = factor.detach().abs().max().clamp(min=2.0**-40)
    step = peak / torch.frexp(peak).mantissa * 2.0**-bits
    return straight_through((factor.detach() / step).round_().mul_(step), factor)


class LowRankWeight(RoundedWeight):
    """positions = Φ₀ + gain * A @ B, with Φ₀ frozen, A [out, rank] and B [rank, in].

    A and B are snapped so that float32 holds every partial sum of their product exactly.
    The order of summation then cannot flip a code, on any device or number of threads.
    """

    frozen: Tensor

    def __init__(
        self,
        scales: Scales,
        frozen: Tensor,
        frozen_format: PositionFormat,
        adapter: tuple[Tensor, Tensor],
        gain: float,
    ) -> None:
        super().__init__(scales)
        self.register_buffer("frozen", frozen)
        self.frozen_format = frozen_format
        self.a, self.b = nn.Parameter(adapter[0]), nn.Parameter(adapter[1])
        self.gain = gain
        self.factor_bits = (FLOAT32_BITS - math.ceil(math.log2(len(self.b)))) // 2

    def factors(self) -> tuple[Tensor, ...]:
        a = snap(self.a * self.gain, self.factor_bits)
        return self.scales(), a, snap(self.b, self.factor_bits)

    def positions(self, *factors: Tensor) -> Tensor:
        _, a, b = factors
        return self.frozen_format.add_to(a @ b, self.frozen)

    def differentiate(
        self, grad_outputs: Tensor, inputs: Tensor, *factors: Tensor
    ) -> tuple[Tensor, Gradients]:
        scale, a, b = factors
        weight, grad_scale, grad_positions = self.backward_to_codes(grad_outputs, inputs, *factors)
        grouped(grad_positions, self.scheme).mul_(scale[..., None])
        return weight, (grad_scale, grad_positions @ b.T, a.T @ grad_positions)
