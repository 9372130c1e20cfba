"""The part that all quantization-aware weight modules share."""

from abc import abstractmethod

import torch
from torch import Tensor

from bitfold.layers.linear import WeightModule, weight_gradient
from bitfold.layers.scales import Scales
from bitfold.quant.grid import grouped, round_to_codes
from bitfold.quant.weight import QuantizedWeight


class RoundedWeight(WeightModule):
    """Ŵ = s * (round(positions) - zero). The scale is the first factor."""

    def __init__(self, scales: Scales) -> None:
        super().__init__()
        self.scales = scales
        self.scheme = scales.scheme

    @abstractmethod
    def positions(self, *factors: Tensor) -> Tensor:
        """A new tensor, with the same bits on every device: training and fusing both round it."""

    def build(self, *factors: Tensor) -> Tensor:
        # In place, since one buffer stays in the cache where three would not.
        scale, positions = factors[0], self.positions(*factors)
        codes = round_to_codes(positions, self.scheme, out=positions)
        return self.scales.grid(scale).steps(codes).mul_(scale[..., None]).view_as(codes)

    def backward_to_codes(
        self, grad_outputs: Tensor, inputs: Tensor, *factors: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Ŵ, the scale's gradient with the codes held, and Ŵ's gradient where nothing clips."""
        scale, positions = factors[0], self.positions(*factors)
        grad_weight = weight_gradient(grad_outputs, inputs)
        unclipped = gate(grad_weight, positions, self.scheme.lo - 0.5, self.scheme.hi + 0.5)
        steps = self.scales.grid(scale).steps(round_to_codes(positions, self.scheme, positions))
        grad_scale = None
        if scale.requires_grad:
            grad_scale = grouped(grad_weight, self.scheme).mul_(steps).sum(-1)
        return steps.mul_(scale[..., None]).view_as(positions), grad_scale, unclipped

    @torch.no_grad()
    def fuse(self) -> QuantizedWeight:
        factors = self.factors()
        grid = self.scales.grid(factors[0].detach())
        return QuantizedWeight.from_positions(self.positions(*factors), grid)


def gate(gradient: Tensor, positions: Tensor, low: float, high: float) -> Tensor:
    """`gradient` where low < position < high and 0 elsewhere, in one pass with no mask."""
    return torch.ops.aten.hardtanh_backward(gradient, positions, low, high)
