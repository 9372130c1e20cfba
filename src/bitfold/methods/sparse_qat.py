"""sparse_qat: Sylva's blocks, trained inside the rounding."""

import torch
from torch import Tensor, nn

from bitfold.formats.grid import grouped, round_to_codes
from bitfold.layers.linear import Gradients
from bitfold.layers.rounded import RoundedWeight, Scales
from bitfold.methods.scales import FrozenCodesWeight
from bitfold.methods.setup import Setup, swap_layers
from bitfold.methods.sparse import Blocks
from bitfold.models.graph import Model


class SparseRoundedWeight(RoundedWeight):
    """A weight whose chosen blocks train, in grid steps. Other codes and all scales are frozen."""

    codes: Tensor
    block_scales: Tensor

    def __init__(self, scales: Scales, positions: Tensor, blocks: Blocks) -> None:
        super().__init__(scales)
        self.blocks = blocks
        self.register_buffer("codes", round_to_codes(positions, self.scheme).to(torch.int8))
        spread = scales.start[..., None].expand_as(grouped(positions, self.scheme))
        self.register_buffer("block_scales", blocks.read(spread.reshape(positions.shape)))
        self.values = nn.Parameter(blocks.read(positions))

    def factors(self) -> tuple[Tensor, ...]:
        return self.scales(), self.values

    def positions(self, *factors: Tensor) -> Tensor:
        return self.blocks.write(self.codes.float(), factors[1])

    def differentiate(
        self, grad_outputs: Tensor, inputs: Tensor, *factors: Tensor
    ) -> tuple[Tensor, Gradients]:
        gradient = self.blocks.gradient(grad_outputs, inputs) * self.block_scales
        inside = self.per_step_(self.unclipped(gradient, factors[1]), factors[1])
        return self.build(*factors), (None, inside)


def apply(model: Model, setup: Setup) -> None:
    def make(name: str) -> RoundedWeight:
        start = setup.calibration.starts[name]
        mask = setup.calibration.masks.get(name)
        # A scale's gradient needs the dense weight gradient that this method avoids.
        scales = Scales(start.grid, "fixed")
        if mask is None:
            return FrozenCodesWeight(scales, start.rounded())
        positions = start.positions()
        return SparseRoundedWeight(scales, positions, Blocks(mask, len(positions) // len(mask)))

    swap_layers(model, setup.targets, make)
