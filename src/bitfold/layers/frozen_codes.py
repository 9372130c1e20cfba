"""PEQA (Kim et al. 2023): the codes are frozen and only the scales train."""

import torch
from torch import Tensor

from bitfold.layers.linear import Gradients, weight_gradient
from bitfold.layers.rounded import RoundedWeight
from bitfold.layers.scales import Scales
from bitfold.quant.grid import grouped, round_to_codes


class FrozenCodesWeight(RoundedWeight):
    codes: Tensor

    def __init__(self, scales: Scales, positions: Tensor) -> None:
        super().__init__(scales)
        self.register_buffer("codes", round_to_codes(positions, self.scheme).to(torch.int8))

    def factors(self) -> tuple[Tensor, ...]:
        return (self.scales(),)

    def positions(self, *factors: Tensor) -> Tensor:
        return self.codes.float()

    def differentiate(
        self, grad_outputs: Tensor, inputs: Tensor, *factors: Tensor
    ) -> tuple[Tensor, Gradients]:
        (scale,) = factors
        steps = self.scales.grid(scale).steps(self.codes)
        grad_scale = None
        if scale.requires_grad:
            grad_weight = grouped(weight_gradient(grad_outputs, inputs), self.scheme)
            grad_scale = grad_weight.mul_(steps).sum(-1)
        return steps.mul_(scale[..., None]).view_as(self.codes), (grad_scale,)
