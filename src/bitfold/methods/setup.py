"""What a method is given."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from bitfold.config.jobs import Activations
from bitfold.config.params import TrainParams
from bitfold.layers.linear import Linear, WeightModule
from bitfold.models.calibration import Calibration
from bitfold.models.structure import Model, matrix_of


@dataclass(frozen=True)
class Setup:
    train: TrainParams
    targets: list[str]  # the layers that the method takes over
    calibration: Calibration
    activations: Activations | None = None


def swap_layers(
    model: Model, names: list[str], make: Callable[[str, Tensor], WeightModule]
) -> None:
    """Put our Linear in place of each layer. `make` gets its name and [out, in] matrix."""
    for name in names:
        layer = model.get_submodule(name)
        model.set_submodule(name, Linear(make(name, matrix_of(layer)), layer.bias))


def train_biases(model: Model, names: list[str]) -> None:
    for name in names:
        if (bias := model.get_submodule(name).bias) is not None:
            bias.requires_grad_()
