"""scales, or PEQA (Kim et al. 2023): the codes are frozen and only the scales train."""

from torch import Tensor

from bitfold.formats.packing import unpack
from bitfold.formats.weight import QuantizedWeight
from bitfold.layers.linear import Gradients, weight_gradient
from bitfold.layers.rounded import RoundedWeight, Scales
from bitfold.methods.setup import Setup, swap_layers
from bitfold.models.graph import Model


class FrozenCodesWeight(RoundedWeight):
    """A weight whose codes are frozen, and stay packed as they are stored."""

    codes: Tensor

    def __init__(self, scales: Scales, start: QuantizedWeight) -> None:
        super().__init__(scales)
        self.register_buffer("codes", start.packed)
        self.shape = start.shape

    def factors(self) -> tuple[Tensor, ...]:
        return (self.scales(),)

    def positions(self, *factors: Tensor) -> Tensor:
        return unpack(self.codes, self.scheme, self.shape).float()

    def codes_(self, positions: Tensor) -> Tensor:
        return positions

    def differentiate(
        self, grad_outputs: Tensor, inputs: Tensor, *factors: Tensor
    ) -> tuple[Tensor, Gradients]:
        if not factors[0].requires_grad:
            return self.build(*factors), (None,)
        grad_weight = weight_gradient(grad_outputs, inputs)
        weight, grad_scale = self.backward_to_scale(grad_weight, self.positions(), factors[0])
        return weight, (grad_scale,)


def apply(model: Model, setup: Setup) -> None:
    def make(name: str) -> FrozenCodesWeight:
        start = setup.calibration.starts[name]
        return FrozenCodesWeight(Scales(start.grid, setup.train.scales), start.rounded())

    swap_layers(model, setup.targets, make)
