"""The quantized weight, which every quantizer makes and every exporter reads."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from bitfold.formats.grid import Grid, format_of, round_to_codes
from bitfold.formats.packing import pack, unpack
from bitfold.formats.scheme import Scheme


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
        return cls(format_of(scheme).from_tensors(tensors, scheme), shape, tensors["codes"])

    def tensors(self) -> dict[str, Tensor]:
        return {"codes": self.packed, **self.grid.tensors()}

    def codes(self) -> Tensor:
        return unpack(self.packed, self.grid.scheme, self.shape)

    def dequantize(self) -> Tensor:
        return self.grid.decode(self.codes())

    def digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.tensors().values():
            digest.update(tensor.contiguous().numpy().tobytes())
        return digest.hexdigest()
