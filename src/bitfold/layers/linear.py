"""One Linear for every method, and the interface of the weight modules inside it."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.formats.weight import QuantizedWeight
from bitfold.layers.product import product

Gradients = tuple[Tensor | None, ...]


class WeightModule(nn.Module, ABC):
    """Builds an [out, in] float32 matrix from a few tensors, and knows its own derivative."""

    @abstractmethod
    def factors(self) -> tuple[Tensor, ...]:
        """Return the tensors to build from. Autograd carries their gradients to the parameters."""

    @abstractmethod
    def build(self, *factors: Tensor) -> Tensor: ...

    @abstractmethod
    def differentiate(
        self, grad_outputs: Tensor, inputs: Tensor, *factors: Tensor
    ) -> tuple[Tensor, Gradients]:
        """Return the rebuilt matrix and each factor's gradient, from [tokens, width] operands."""

    @abstractmethod
    def fuse(self) -> Tensor | QuantizedWeight:
        """Return the matrix of the forward pass, in its final form."""


class _RebuildingProduct(torch.autograd.Function):
    """Computes inputs @ Ŵᵀ, and builds Ŵ again in backward so that nothing of its size is kept."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, module: WeightModule, *factors: Tensor) -> Tensor:
        ctx.module = module
        ctx.save_for_backward(inputs, *factors)
        return product(inputs, module.build(*factors).to(inputs.dtype).T)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        inputs, *factors = ctx.saved_tensors
        with torch.autocast(inputs.device.type, enabled=False):
            weight, gradients = ctx.module.differentiate(grads[0], inputs, *factors)
            wanted = ctx.needs_input_grad[0]
            grad_inputs = product(grads[0], weight.to(inputs.dtype)) if wanted else None
        return grad_inputs, None, *gradients


class Linear(nn.Module):
    """A linear layer whose matrix a `WeightModule` builds at each use."""

    # T5 casts its activations to `wo.weight.dtype` unless this is None.
    weight = None

    def __init__(self, matrix: WeightModule, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.matrix = matrix
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        device = inputs.device.type
        if torch.is_autocast_enabled(device):
            inputs = inputs.to(torch.get_autocast_dtype(device))
        # Codes are always worked out in float32, whatever the precision of the product.
        with torch.autocast(device, enabled=False):
            rows = inputs.reshape(-1, inputs.shape[-1])
            outputs = _RebuildingProduct.apply(rows, self.matrix, *self.matrix.factors())
        if self.bias is not None:
            outputs = outputs + self.bias.to(outputs.dtype)
        return outputs.view(*inputs.shape[:-1], -1)


def weight_gradient(grad_outputs: Tensor, inputs: Tensor) -> Tensor:
    return product(grad_outputs.T, inputs).float()


def straight_through(value: Tensor, source: Tensor) -> Tensor:
    """Return exactly `value`, with the gradient of `source`."""
    return value.detach() + (source - source.detach()) if source.requires_grad else value
