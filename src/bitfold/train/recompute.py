"""Recomputing cheap activations in the backward pass, so that they need not be kept.

One elementwise pass gives back the output of an RMS norm, and in a gated MLP that of the
activation function and its product. Autograd holds their operands anyway, so the bits are the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# How to recompute a tensor, by autograd's name for the node that made it.
REMAKERS: dict[str, Callable[[Any], Tensor]] = {
    "SiluBackward0": lambda node: functional.silu(node._saved_self),
    "GeluBackward0": lambda node: functional.gelu(
        node._saved_self, approximate=node._saved_approximate
    ),
    "MulBackward0": lambda node: node._saved_self * _second_factor(node),
}


def _second_factor(node: Any) -> Tensor:
    """Return a product's second factor.

    Autograd does not keep it if the first is frozen, as a norm's gains may be, so it is recomputed.
    """
    (first, _), (second, _) = node.next_functions
    return node._saved_other if first else REMAKERS[second.name()](second)


def _can_remake(node: Any) -> bool:
    if not node or node.name() not in REMAKERS:
        return False
    first, *others = (parent for parent, _ in node.next_functions)
    return all(others) if first else _can_remake(others[0])


def _remake(node: Any, shape: torch.Size) -> Tensor:
    with torch.no_grad():
        return REMAKERS[node.name()](node).reshape(shape)


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    whole = tensor if tensor._base is None else tensor._base
    node = whole.grad_fn
    same = whole.numel() == tensor.numel() and whole.is_contiguous() and tensor.is_contiguous()
    if same and _can_remake(node):
        return partial(_remake, node, tensor.shape)
    return tensor.detach().detach


def recomputing_elementwise() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda give: give())
