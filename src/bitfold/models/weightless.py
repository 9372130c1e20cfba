"""A model made from its config alone. It has every module and shape, and takes no memory."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitfold.models.graph import Model, is_linear, shape_of


def stand_ins(outline: Model, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return a state dict in which all values of a tensor are one number in memory."""
    state = outline.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}
    return {
        name: torch.ones(1, dtype=dtype if tensor.is_floating_point() else tensor.dtype)
        .expand(tensor.numel())
        .view(tensor.shape)
        for name, tensor in state.items()
        if name in first_names.values()
    }


def without_products(model: Model) -> Model:
    """Have each linear layer return zeros, so that tracing the model takes no time."""
    for layer in filter(is_linear, model.modules()):
        layer.forward = partial(_zeros, shape_of(layer)[0])
    return model


def _zeros(width: int, inputs: Tensor, *_: Any) -> Tensor:
    return inputs.new_zeros(*inputs.shape[:-1], width)
