"""A model made from its config alone. It has every module and shape, and takes no memory."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitfold.models.graph import Model, first_names, is_linear, shape_of


def stand_ins(outline: Model, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return a state dict in which all values of a tensor are one number in memory."""
    state, distinct = outline.state_dict(keep_vars=True), first_names(outline)
    return {
        name: torch.ones(1, dtype=dtype if tensor.is_floating_point() else tensor.dtype)
        .expand(tensor.numel())
        .view(tensor.shape)
        for name, tensor in state.items()
        if name in distinct
    }


def without_products(model: Model) -> Model:
    """Have each linear layer return zeros, so that tracing the model takes no time."""
    for layer in filter(is_linear, model.modules()):
        layer.forward = partial(_zeros, shape_of(layer)[0])
    return model


def _zeros(width: int, inputs: Tensor, *_: Any) -> Tensor:
    return inputs.new_zeros(*inputs.shape[:-1], width)
