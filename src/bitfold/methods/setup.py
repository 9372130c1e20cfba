"""The settings and the calibration that a training method is given."""

from collections.abc import Callable
from dataclasses import dataclass

from bitfold.checkpoint.calibration import Calibration
from bitfold.config.jobs import Activations
from bitfold.config.params import TrainParams
from bitfold.formats.weight import QuantizedWeight
from bitfold.layers.linear import Linear, WeightModule
from bitfold.models.graph import Model


@dataclass(frozen=True)
class Setup:
    train: TrainParams
    targets: list[str]  # the layers that the method takes over
    calibration: Calibration
    activations: Activations | None = None

    def frozen(self) -> dict[str, QuantizedWeight]:
        """Return the embeddings and head that calibration rounded, which training leaves alone."""
        starts = self.calibration.starts.items()
        return {name: start.rounded() for name, start in starts if name not in self.targets}


def swap_layers(model: Model, names: list[str], make: Callable[[str], WeightModule]) -> None:
    """Replace each named layer by a bitfold `Linear` around the weight module `make(name)`."""
    for name in names:
        model.set_submodule(name, Linear(make(name), model.get_submodule(name).bias))
