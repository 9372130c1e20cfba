"""A grid whose scales may train."""

import torch
from torch import Tensor, nn

from bitfold.layers.linear import straight_through
from bitfold.quant.grid import Grid, storable_scale
from bitfold.quant.ranges import steps_per_alpha

ALPHA_FLOOR = 1e-5


class Scales(nn.Module):
    """Gives the scales as they will be stored, in float16, so that fusing changes nothing.

    `log` learns log(s / s₀), for which one rate fits every layer. `linear` learns the papers'
    own variable: s, or ParetoQ's α. `fixed` learns nothing.
    """

    start: Tensor
    zero: Tensor | None

    def __init__(self, grid: Grid, mode: str) -> None:
        super().__init__()
        self.scheme = grid.scheme
        self.mode = mode
        self.register_buffer("start", grid.scale)
        self.register_buffer("zero", grid.zero)
        if mode == "log":
            self.learned = nn.Parameter(torch.zeros_like(grid.scale))
        elif mode == "linear":
            self.learned = nn.Parameter(grid.scale.abs() * steps_per_alpha(grid.scheme))

    def forward(self) -> Tensor:
        if self.mode == "fixed":
            return self.start
        if self.mode == "log":
            # Devices disagree in the last bit of a float32 exp, which would move some scales.
            value = (self.start * self.learned.detach().double().exp()).float()
            # The same value and derivative, with no float64 tensor kept for backward.
            scale = torch.addcmul(value, value, self.learned - self.learned.detach())
        else:
            alpha = straight_through(self.learned.clamp(min=ALPHA_FLOOR), self.learned)
            scale = alpha * self.start.sign() * (1 / steps_per_alpha(self.scheme))
        return straight_through(storable_scale(scale.detach()), scale)

    def grid(self, scale: Tensor) -> Grid:
        return Grid(self.scheme, scale, self.zero)
