"""The part that all quantization-aware weight modules share."""

from abc import abstractmethod

import torch
from torch import Tensor

from bitfold.layers.linear import WeightModule
from bitfold.layers.scales import Scales
from bitfold.quant.grid import round_to_codes
from bitfold.quant.weight import QuantizedWeight


class RoundedWeight(WeightModule):
    """Ŵ = s * (round(positions) - zero). The scale is the first factor."""

    def __init__(self, scales: Scales) -> None:
        super().__init__()
        self.scales = scales
        self.scheme = scales.scheme

    @abstractmethod
    def positions(self, *factors: Tensor) -> Tensor:
        """Must give the same bits on every device: training and fusing both round these."""

    def build(self, *factors: Tensor) -> Tensor:
        codes = round_to_codes(self.positions(*factors), self.scheme)
        return self.scales.grid(factors[0]).decode(codes)

    @torch.no_grad()
    def fuse(self) -> QuantizedWeight:
        factors = self.factors()
        grid = self.scales.grid(factors[0].detach())
        return QuantizedWeight.from_positions(self.positions(*factors), grid)


def gate(gradient: Tensor, positions: Tensor, low: float, high: float) -> Tensor:
    """`gradient` where low < position < high and 0 elsewhere, in one pass with no mask."""
    return torch.ops.aten.hardtanh_backward(gradient, positions, low, high)
