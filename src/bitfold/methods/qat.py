"""qat: every weight trains, as in LSQ (Esser et al. 2019) and ParetoQ (Liu et al. 2025)."""

import math

import torch
from torch import Tensor, nn
from torch.linalg import vecdot

from bitfold.formats.grid import Grid, grouped, round_to_codes
from bitfold.formats.scheme import Scheme
from bitfold.layers.linear import Gradients, weight_gradient
from bitfold.layers.rounded import RoundedWeight, Scales, gate
from bitfold.methods.setup import Setup, swap_layers
from bitfold.models.graph import Model, matrix_of

STRETCHED_CLIP = 0.99


def gradient_window(scheme: Scheme) -> tuple[float, float]:
    """Return the open interval of positions in which the gradient reaches the float weight."""
    low, high = float(scheme.lo), float(scheme.hi)
    if scheme.is_stretched:
        centre, reach = (low + high) / 2, STRETCHED_CLIP * scheme.steps_per_alpha
        low, high = centre - reach, centre + reach
    # The papers include both ends.
    margin = 2.0**-23 * max(-low, 1.0)
    return low - margin, high + margin


class LatentWeight(RoundedWeight):
    """A trainable float matrix W, rounded to a grid whose scales may train too."""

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
        grid = self.scales.grid(scale).over_groups()
        grad_weight = weight_gradient(grad_outputs, inputs)
        grad_latent = gate(grad_weight, positions, *gradient_window(self.scheme))
        levels = grid.level_(grouped(self.codes_(positions), self.scheme))
        grad_scale = None
        if scale.requires_grad:
            grad_scale = self._scale_gradient(grad_weight, grad_latent, levels, scale)
        return grid.value_(levels).view_as(latent), (grad_scale, grad_latent)

    def _scale_gradient(
        self, grad_weight: Tensor, grad_latent: Tensor, levels: Tensor, scale: Tensor
    ) -> Tensor:
        """Return the gradient of the scales s.

        ∂Ŵ/∂s is `level - W/s` inside the window and `level` outside, with W counted from level 0.
        """
        scheme = self.scheme
        everywhere, inside = grouped(grad_weight, scheme), grouped(grad_latent, scheme)
        gradient = vecdot(everywhere, levels)
        if scheme.levels == 3:
            # Outside the window ParetoQ's ternary ∂Ŵ/∂α is ±1, not its outer level of ±2/3.
            gradient = torch.lerp(vecdot(inside, levels), gradient, scheme.steps_per_alpha)
        if scheme.levels > 2:  # ParetoQ's binary ∂Ŵ/∂α is the sign everywhere.
            lowest = (
                self.scales.grid(scale).over_groups().value_(torch.zeros_like(scale)[..., None])
            )
            gradient -= vecdot(inside, grouped(self.latent, scheme) - lowest) / scale
        if self.scales.mode == "linear":
            gradient /= math.sqrt(self.latent.numel() * max(scheme.hi, 1))
        return gradient


class AnchoredWeight(LatentWeight):
    """A trainable matrix W, rounded on the starting grid so that a learned scale moves no code.

    Under LSQ every change of a scale rounds the weights afresh, which undoes a GPTQ start.
    """

    def positions(self, *factors: Tensor) -> Tensor:
        return self.scales.grid(self.scales.start).positions(factors[1])

    def differentiate(
        self, grad_outputs: Tensor, inputs: Tensor, *factors: Tensor
    ) -> tuple[Tensor, Gradients]:
        scale = factors[0]
        positions = self.positions(*factors)
        grad_weight = weight_gradient(grad_outputs, inputs)
        grad_latent = self.unclipped(grad_weight, positions)
        grouped(grad_latent, self.scheme).mul_((scale / self.scales.start)[..., None])
        weight, grad_scale = self.backward_to_scale(grad_weight, self.codes_(positions), scale)
        return weight, (grad_scale, grad_latent)


def weights_at(positions: Tensor, grid: Grid) -> Tensor:
    """Return the float matrix that has these positions on the grid."""
    codes = round_to_codes(positions, grid.scheme)
    spacing = grid.spacing(positions)
    beyond = (positions - codes) * (1 if spacing is None else spacing)
    beyond = grouped(beyond, grid.scheme) * grid.scale[..., None]
    return grid.decode_(codes) + beyond.view_as(codes)


def apply(model: Model, setup: Setup) -> None:
    def make(name: str) -> LatentWeight:
        start = setup.calibration.starts[name].centred(setup.train.centring)
        scales = Scales(start.grid, setup.train.scales)
        if start.storage.kind == "none":
            return LatentWeight(scales, matrix_of(model.get_submodule(name)))
        return AnchoredWeight(scales, weights_at(start.positions(), start.grid))

    swap_layers(model, setup.targets, make)
    for name in setup.targets:
        if (bias := model.get_submodule(name).bias) is not None:
            bias.requires_grad_()
