"""full: every weight of the chosen layers trains, in float."""

from bitfold.methods.setup import Setup
from bitfold.models.graph import Model
from bitfold.models.lazy import materialize


def apply(model: Model, setup: Setup) -> None:
    materialize(model)
    for name in setup.targets:
        model.get_submodule(name).requires_grad_()
