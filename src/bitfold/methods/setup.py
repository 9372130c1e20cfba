"""What a method is given."""

from collections.abc import Callable
from dataclasses import dataclass

from bitfold.checkpoint.calibration import Calibration
from bitfold.config.jobs import Activations
from bitfold.config.params import TrainParams
from bitfold.layers.linear import Linear, WeightModule
from bitfold.models.graph import Model


@dataclass(frozen=True)
class Setup:
    train: TrainParams
    targets: list[str]  # the layers that the method takes over
    calibration: Calibration
    activations: Activations | None = None


def swap_layers(model: Model, names: list[str], make: Callable[[str], WeightModule]) -> None:
    """Put our Linear in place of each layer, around the weight module made for its name."""
    for name in names:
        model.set_submodule(name, Linear(make(name), model.get_submodule(name).bias))
