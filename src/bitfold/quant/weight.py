"""The quantized weight, which every quantizer makes and every exporter reads."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bitfold.quant.grid import Grid, round_to_codes
from bitfold.quant.packing import pack, unpack
from bitfold.quant.scheme import Scheme


@dataclass(frozen=True)
class QuantizedWeight:
    grid: Grid
    shape: tuple[int, int]
    packed: Tensor

    @classmethod
    def from_positions(cls, positions: Tensor, grid: Grid) -> "QuantizedWeight":
        codes = round_to_codes(positions, grid.scheme)
        rows, columns = positions.shape
        return cls(grid.to("cpu"), (rows, columns), pack(codes, grid.scheme).cpu())

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], scheme: Scheme, shape: tuple[int, int]
    ) -> "QuantizedWeight":
        return cls(grid_from_tensors(tensors, scheme), shape, tensors["codes"])

    def tensors(self) -> dict[str, Tensor]:
        return {"codes": self.packed, **grid_tensors(self.grid)}

    def codes(self) -> Tensor:
        return unpack(self.packed, self.grid.scheme, self.shape)

    def dequantize(self) -> Tensor:
        return self.grid.decode(self.codes())

    def digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.tensors().values():
            digest.update(tensor.contiguous().numpy().tobytes())
        return digest.hexdigest()


def grid_tensors(grid: Grid) -> dict[str, Tensor]:
    tensors = {"scale": grid.scale.to(torch.float16)}
    if grid.zero is not None:
        tensors["zero"] = pack(grid.zero, grid.scheme)
    return tensors


def grid_from_tensors(tensors: Mapping[str, Tensor], scheme: Scheme) -> Grid:
    scale = tensors["scale"].float()
    zero = None if scheme.symmetric else unpack(tensors["zero"], scheme, tuple(scale.shape))
    return Grid(scheme, scale, zero)
