"""Activations that one elementwise pass gives back are not kept for backward.

In a gated MLP that is the activation function's output and its product: a quarter of all that a
block keeps. Autograd holds their operands anyway, so the bits are the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# By autograd's name for the node that made a tensor.
REMAKERS: dict[str, Callable[[Any], Tensor]] = {
    "SiluBackward0": lambda node: functional.silu(node._saved_self),
    "GeluBackward0": lambda node: functional.gelu(
        node._saved_self, approximate=node._saved_approximate
    ),
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
}


def _remake(node: Any, shape: torch.Size) -> Tensor:
    with torch.no_grad():
        return REMAKERS[node.name()](node).reshape(shape)


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    whole = tensor if tensor._base is None else tensor._base
    node = whole.grad_fn
    same = whole.numel() == tensor.numel() and whole.is_contiguous() and tensor.is_contiguous()
    # A product keeps an operand only if the other one needs a gradient.
    if node and same and node.name() in REMAKERS and all(own for own, _ in node.next_functions):
        return partial(_remake, node, tensor.shape)
    return tensor.detach().detach


def recomputing_elementwise() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda give: give())
