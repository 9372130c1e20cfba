"""lr_qat, qat and scales: the methods that train a whole layer through its quantizer."""

import math

import torch
from torch import Tensor

from bitfold.config.methods import adapter_alpha, adapter_rank
from bitfold.layers.frozen_codes import FrozenCodesWeight
from bitfold.layers.latent import AnchoredWeight, LatentWeight
from bitfold.layers.low_rank import LowRankWeight
from bitfold.layers.scales import Scales
from bitfold.methods.setup import Setup, swap_layers, train_biases
from bitfold.models.structure import Model


def lr_qat(model: Model, setup: Setup) -> None:
    rank = adapter_rank(setup.train)
    gain = adapter_alpha(setup.train) / rank

    def make(name: str, weight: Tensor) -> LowRankWeight:
        start = setup.calibration.starts[name]
        a, b = torch.zeros(len(weight), rank), torch.empty(rank, weight.shape[1])
        if start.adapter:
            a, b = (factor / math.sqrt(gain) for factor in start.adapter)
        elif setup.train.adapter_init == "kaiming":
            torch.nn.init.kaiming_uniform_(b, a=math.sqrt(5))
        else:
            b.normal_(std=rank**-0.5)
        scales = Scales(start.grid, setup.train.scales)
        return LowRankWeight(scales, start.stored, start.format, (a, b), gain)

    swap_layers(model, setup.targets, make)


def qat(model: Model, setup: Setup) -> None:
    def make(name: str, weight: Tensor) -> LatentWeight:
        start = setup.calibration.starts[name]
        scales = Scales(start.grid, setup.train.scales)
        if start.format.storage == "none":
            return LatentWeight(scales, weight)
        return AnchoredWeight(scales, start.grid.decode(start.positions()))

    swap_layers(model, setup.targets, make)
    train_biases(model, setup.targets)


def scales(model: Model, setup: Setup) -> None:
    def make(name: str, _: Tensor) -> FrozenCodesWeight:
        start = setup.calibration.starts[name]
        return FrozenCodesWeight(Scales(start.grid, setup.train.scales), start.positions())

    swap_layers(model, setup.targets, make)
