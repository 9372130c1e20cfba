"""lr_qat (Bondarenko, Del Chiaro and Nagel 2024): a low-rank adapter inside the rounding."""

import math

import torch
from torch import Tensor, nn

from bitfold.formats.grid import grouped
from bitfold.formats.positions import PositionStorage
from bitfold.layers.linear import Gradients, straight_through, weight_gradient
from bitfold.layers.product import product
from bitfold.layers.rounded import RoundedWeight, Scales
from bitfold.methods.setup import Setup, swap_layers
from bitfold.models.graph import Model

FLOAT32_BITS = 24


def snap(factor: Tensor, bits: int) -> Tensor:
    """Round to integers of at most `bits` bits, times one power of two."""
    peak = factor.detach().abs().max().clamp(min=2.0**-40)
    step = peak / torch.frexp(peak).mantissa * 2.0**-bits
    return straight_through((factor.detach() / step).round_().mul_(step), factor)


class LowRankWeight(RoundedWeight):
    """A weight whose positions are Φ₀ + gain * A @ B, with Φ₀ frozen.

    A is [out, rank] and B is [rank, in]. Both are snapped so that float32 holds every partial sum
    of their product exactly. The order of summation then cannot flip a code, on any device or
    number of threads.
    """

    frozen: Tensor

    def __init__(
        self,
        scales: Scales,
        frozen: Tensor,
        storage: PositionStorage,
        adapter: tuple[Tensor, Tensor],
        gain: float,
    ) -> None:
        super().__init__(scales)
        self.register_buffer("frozen", frozen)
        self.storage = storage
        self.a, self.b = nn.Parameter(adapter[0]), nn.Parameter(adapter[1])
        self.gain = gain
        self.factor_bits = (FLOAT32_BITS - math.ceil(math.log2(len(self.b)))) // 2

    def factors(self) -> tuple[Tensor, ...]:
        a = snap(self.a * self.gain, self.factor_bits)
        return self.scales(), a, snap(self.b, self.factor_bits)

    def positions(self, *factors: Tensor) -> Tensor:
        _, a, b = factors
        return self.storage.add_to(product(a, b), self.frozen)

    def differentiate(
        self, grad_outputs: Tensor, inputs: Tensor, *factors: Tensor
    ) -> tuple[Tensor, Gradients]:
        scale, a, b = factors
        positions = self.positions(*factors)
        grad_weight = weight_gradient(grad_outputs, inputs)
        grad_positions = self.per_step_(self.unclipped(grad_weight, positions), positions)
        grouped(grad_positions, self.scheme).mul_(scale[..., None])
        weight, grad_scale = self.backward_to_scale(grad_weight, self.codes_(positions), scale)
        return weight, (grad_scale, product(grad_positions, b.T), product(a.T, grad_positions))


def apply(model: Model, setup: Setup) -> None:
    train = setup.train
    rank = train.adapter_rank
    gain = train.adapter_alpha / rank

    def make(name: str) -> LowRankWeight:
        start = setup.calibration.starts[name].centred(train.centring)
        rows, columns = start.storage.shape
        a, b = torch.zeros(rows, rank), torch.empty(rank, columns)
        if start.adapter:
            a, b = (factor / math.sqrt(gain) for factor in start.adapter)
        elif train.adapter_init == "kaiming":
            nn.init.kaiming_uniform_(b, a=math.sqrt(5))
        else:
            b.normal_(std=rank**-0.5)
        scales = Scales(start.grid, train.scales)
        return LowRankWeight(scales, start.stored, start.storage, (a, b), gain)

    swap_layers(model, setup.targets, make)
