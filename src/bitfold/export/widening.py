"""Restating a quantized weight on a plain symmetric grid, for formats that know no other."""

import torch
from torch import Tensor

from bitfold.export.rules import symmetric_width
from bitfold.quant.weight import QuantizedWeight


def on_symmetric_grid(weight: QuantizedWeight) -> tuple[Tensor, Tensor, int]:
    """Int8 codes, scales and a width such that scale * code is the very same value."""
    grid = weight.grid
    doubling = 2 if grid.scheme.midrise else 1
    codes = weight.codes()
    if grid.has_offset:
        codes = (grid.steps(codes) * doubling).reshape(weight.shape).to(torch.int8)
    return codes, grid.scale / doubling, symmetric_width(grid.scheme)
