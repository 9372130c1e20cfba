"""sparse and sparse_qat: only the masked blocks train."""

from torch import Tensor

from bitfold.layers.blocks import Blocks, SparseRoundedWeight, SparseWeight
from bitfold.layers.frozen_codes import FrozenCodesWeight
from bitfold.layers.linear import WeightModule
from bitfold.layers.scales import Scales
from bitfold.methods.setup import Setup, swap_layers
from bitfold.models.structure import Model


def _blocks(setup: Setup, name: str, weight: Tensor) -> Blocks:
    mask = setup.calibration.masks[name]
    return Blocks(mask, len(weight) // len(mask))


def sparse(model: Model, setup: Setup) -> None:
    swap_layers(model, setup.targets, lambda name, w: SparseWeight(w, _blocks(setup, name, w)))


def sparse_qat(model: Model, setup: Setup) -> None:
    def make(name: str, weight: Tensor) -> WeightModule:
        start = setup.calibration.starts[name]
        # A scale's gradient needs the dense weight gradient that this method avoids.
        scales = Scales(start.grid, "fixed")
        if name not in setup.calibration.masks:
            return FrozenCodesWeight(scales, start.positions())
        return SparseRoundedWeight(scales, start.positions(), _blocks(setup, name, weight))

    swap_layers(model, setup.targets, make)
