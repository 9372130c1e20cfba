"""The part that all quantization-aware weight modules share."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from bitfold.devices import exact_exp, for_float64
from bitfold.formats.grid import Grid, grouped, round_to_codes
from bitfold.formats.weight import QuantizedWeight
from bitfold.layers.linear import WeightModule, straight_through

ALPHA_FLOOR = 1e-5


class Scales(nn.Module):
    """Gives the scales as they will be stored, so that fusing changes nothing.

    `log` learns log(s / s₀), for which one learning rate fits every layer. `linear` learns the
    papers' variable: s, or ParetoQ's α. `fixed` learns nothing.
    """

    start: Tensor

    def __init__(self, grid: Grid, mode: str) -> None:
        super().__init__()
        self.scheme = grid.scheme
        self.mode = mode
        self._format = type(grid)
        frozen = grid.fields()
        self.register_buffer("start", frozen.pop("scale"))
        self._frozen = list(frozen)
        for name, field in frozen.items():
            self.register_buffer(name, field)
        if mode == "log":
            self.learned = nn.Parameter(torch.zeros(grid.stored_scale().shape))
        elif mode == "linear":
            self.learned = nn.Parameter(grid.stored_scale().abs() * grid.scheme.steps_per_alpha)

    def forward(self) -> Tensor:
        if self.mode == "fixed":
            return self.start
        grid = self.grid(self.start)
        start = grid.stored_scale()
        if self.mode == "log":
            value = (for_float64(start) * exact_exp(self.learned.detach())).float().to(start.device)
            # The same value and derivative, with no float64 tensor kept for backward.
            scale = torch.addcmul(value, value, self.learned - self.learned.detach())
        else:
            alpha = straight_through(self.learned.clamp(min=ALPHA_FLOOR), self.learned)
            scale = alpha * start.sign() * (1 / self.scheme.steps_per_alpha)
        return grid.spread(straight_through(grid.storable(scale.detach()), scale))

    def grid(self, scale: Tensor) -> Grid:
        return self._format(self.scheme, scale, **{n: getattr(self, n) for n in self._frozen})


class RoundedWeight(WeightModule):
    """A weight module that builds Ŵ = s * level(round(positions)). Its first factor is s."""

    def __init__(self, scales: Scales) -> None:
        super().__init__()
        self.scales = scales
        self.scheme = scales.scheme

    @abstractmethod
    def positions(self, *factors: Tensor) -> Tensor:
        """Return the positions as a new tensor, with the same bits on every device.

        Training and fusing both round it, and must get the same codes.
        """

    def codes_(self, positions: Tensor) -> Tensor:
        # In place, since one buffer stays in the cache where three would not.
        return round_to_codes(positions, self.scheme, out=positions)

    def build(self, *factors: Tensor) -> Tensor:
        return self.scales.grid(factors[0]).decode_(self.codes_(self.positions(*factors)))

    def backward_to_scale(
        self, grad_weight: Tensor, codes: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return Ŵ, and the scale's gradient with the codes fixed. Overwrites both matrices."""
        grid = self.scales.grid(scale).over_groups()
        levels = grid.level_(grouped(codes, self.scheme))
        grad_scale = None
        if scale.requires_grad:
            grad_scale = grouped(grad_weight, self.scheme).mul_(levels).sum(-1)
        return grid.value_(levels).view_as(codes), grad_scale

    def unclipped(self, gradient: Tensor, positions: Tensor) -> Tensor:
        """Apply the straight-through estimator: no gradient where a position is off the grid."""
        return gate(gradient, positions, self.scheme.lo - 0.5, self.scheme.hi + 0.5)

    def per_step_(self, gradient: Tensor, positions: Tensor) -> Tensor:
        """Turn a gradient with respect to levels into one with respect to positions, in place."""
        spacing = self.scales.grid(self.scales.start).spacing(positions)
        return gradient if spacing is None else gradient.mul_(spacing)

    @torch.no_grad()
    def fuse(self) -> QuantizedWeight:
        factors = self.factors()
        grid = self.scales.grid(factors[0].detach())
        return QuantizedWeight.from_positions(self.positions(*factors), grid)


def gate(gradient: Tensor, positions: Tensor, low: float, high: float) -> Tensor:
    """Return `gradient` where low < position < high and 0 elsewhere, in one pass with no mask."""
    return torch.ops.aten.hardtanh_backward(gradient, positions, low, high)
