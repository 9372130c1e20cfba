"""full: every weight of the chosen layers trains, in float."""

from bitfold.methods.setup import Setup
from bitfold.models.graph import Model
from bitfold.models.lazy import Lazy, make_stock


def apply(model: Model, setup: Setup) -> None:
    """Unfreeze the target layers. They keep their stored dtype until `widen` makes them float32."""
    for layer in map(model.get_submodule, setup.targets):
        if isinstance(layer, Lazy):
            make_stock(layer, layer.stored)
        layer.requires_grad_()
