"""Full-weight QAT, with the gradients of LSQ (Esser et al. 2019) and ParetoQ (Liu et al. 2025)."""

import math

import torch
from torch import Tensor, nn
from torch.linalg import vecdot

from bitfold.layers.linear import Gradients, weight_gradient
from bitfold.layers.rounded import RoundedWeight, gate
from bitfold.layers.scales import Scales
from bitfold.quant.grid import grouped, round_to_codes
from bitfold.quant.ranges import is_stretched, steps_per_alpha
from bitfold.quant.scheme import Scheme

STRETCHED_CLIP = 0.99


def gradient_window(scheme: Scheme) -> tuple[float, float]:
    """The open interval of positions in which the gradient reaches the float weight."""
    low, high = float(scheme.lo), float(scheme.hi)
    if is_stretched(scheme):
        centre, reach = (low + high) / 2, STRETCHED_CLIP * steps_per_alpha(scheme)
        low, high = centre - reach, centre + reach
    # The papers include both ends.
    margin = 2.0**-23 * max(-low, 1.0)
    return low - margin, high + margin


class LatentWeight(RoundedWeight):
    """positions = W / s + zero, where the float matrix W trains."""

    def __init__(self, scales: Scales, weight: Tensor) -> None:
        super().__init__(scales)
        self.latent = nn.Parameter(weight.contiguous())

    def factors(self) -> tuple[Tensor, ...]:
        return self.scales(), self.latent

    def positions(self, *factors: Tensor) -> Tensor:
        scale, latent = factors
        return self.scales.grid(scale).positions(latent)

    def differentiate(
        self, grad_outputs: Tensor, inputs: Tensor, *factors: Tensor
    ) -> tuple[Tensor, Gradients]:
        scale, latent = factors
        positions = self.positions(*factors)
        steps = self.scales.grid(scale).steps(round_to_codes(positions, self.scheme))
        grad_weight = weight_gradient(grad_outputs, inputs)
        grad_latent = gate(grad_weight, positions, *gradient_window(self.scheme))
        grad_scale = None
        if scale.requires_grad:
            grad_scale = self._scale_gradient(grad_weight, grad_latent, steps, scale)
        return steps.mul_(scale[..., None]).view_as(latent), (grad_scale, grad_latent)

    def _scale_gradient(
        self, grad_weight: Tensor, grad_latent: Tensor, steps: Tensor, scale: Tensor
    ) -> Tensor:
        """∂Ŵ/∂s is `steps - W/s` inside the window, and `steps` outside it."""
        scheme = self.scheme
        everywhere, inside = grouped(grad_weight, scheme), grouped(grad_latent, scheme)
        gradient = vecdot(everywhere, steps)
        if scheme.levels == 3:
            # Outside the window ParetoQ's ternary ∂Ŵ/∂α is ±1, not its outer level of ±2/3.
            gradient = torch.lerp(vecdot(inside, steps), gradient, steps_per_alpha(scheme))
        if scheme.levels > 2:  # Its binary ∂Ŵ/∂α is the sign everywhere.
            gradient -= vecdot(inside, grouped(self.latent, scheme)) / scale
        if self.scales.mode == "linear":
            gradient /= math.sqrt(self.latent.numel() * max(scheme.hi, 1))
        return gradient


class AnchoredWeight(LatentWeight):
    """positions = W / s₀ + zero, so that a learned scale stretches the grid and moves no code.

    Under LSQ every change of a scale rounds the weights afresh, which undoes a GPTQ start.
    """

    def positions(self, *factors: Tensor) -> Tensor:
        return self.scales.grid(self.scales.start).positions(factors[1])

    def differentiate(
        self, grad_outputs: Tensor, inputs: Tensor, *factors: Tensor
    ) -> tuple[Tensor, Gradients]:
        scale = factors[0]
        weight, grad_scale, grad_codes = self.backward_to_codes(grad_outputs, inputs, *factors)
        grouped(grad_codes, self.scheme).mul_((scale / self.scales.start)[..., None])
        return weight, (grad_scale, grad_codes)
