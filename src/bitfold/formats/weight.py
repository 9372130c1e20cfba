"""The quantized weight, which every quantizer makes and every exporter reads."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bitfold.formats.grid import Grid, format_of, round_to_codes
from bitfold.formats.packing import pack, unpack
from bitfold.formats.scheme import Scheme
from bitfold.tensorfile import AnyTensor, bytes_of, loaded

WEIGHTS_AT_ONCE = 1 << 25  # Rounding and decoding take several floats for each.


@dataclass(frozen=True)
class QuantizedWeight:
    scheme: Scheme
    shape: tuple[int, int]
    stored: Mapping[str, AnyTensor]  # the packed codes and the grid, as a checkpoint has them

    @classmethod
    def from_positions(cls, positions: Tensor, grid: Grid) -> "QuantizedWeight":
        rows, columns = positions.shape
        parts = positions.split(max(1, WEIGHTS_AT_ONCE // columns))
        codes = torch.cat([round_to_codes(part, grid.scheme).to(torch.int8) for part in parts])
        return cls.from_packed(pack(codes, grid.scheme).cpu(), grid.to("cpu"), (rows, columns))

    @classmethod
    def from_packed(cls, packed: Tensor, grid: Grid, shape: tuple[int, int]) -> "QuantizedWeight":
        return cls(grid.scheme, shape, {"codes": packed, **grid.tensors()})

    @property
    def packed(self) -> Tensor:
        return loaded(self.stored["codes"])

    @property
    def grid(self) -> Grid:
        tensors = {key: loaded(t) for key, t in self.stored.items() if key != "codes"}
        return format_of(self.scheme).from_tensors(tensors, self.scheme)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.stored.values())

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        """Return the weight in the memory of a device, still packed."""
        return replace(self, stored={k: loaded(t).to(device) for k, t in self.stored.items()})

    def codes(self) -> Tensor:
        return unpack(self.packed, self.scheme, self.shape)

    def dequantize(self) -> Tensor:
        grid, codes = self.grid, self.codes()
        if codes.numel() <= WEIGHTS_AT_ONCE or self.scheme.group_size == "tensor":
            return grid.decode(codes)
        values, step = grid.scale.new_empty(self.shape), WEIGHTS_AT_ONCE // self.shape[1]
        for rows in (slice(start, start + step) for start in range(0, len(codes), step)):
            values[rows] = grid.rows(rows).decode(codes[rows])
        return values

    def take(self, rows: Tensor) -> "QuantizedWeight":
        """Return the weight of some rows. Where it can, it leaves the others packed."""
        scheme, shape = self.scheme, (len(rows), self.shape[1])
        if scheme.type and not scheme.is_float:
            stored = {k: loaded(t).view(self.shape[0], -1)[rows] for k, t in self.stored.items()}
            return QuantizedWeight(scheme, shape, stored | {"codes": stored["codes"].flatten()})
        if shape[1] % scheme.word[0]:
            packed = pack(self.codes()[rows], scheme)
        else:
            packed = self.packed.view(self.shape[0], -1)[rows].flatten()
        grid = self.grid if scheme.group_size == "tensor" else self.grid.rows(rows)
        return self.from_packed(packed, grid, shape)

    def rows(self, indices: Tensor) -> Tensor:
        """Decode only some rows, as an embedding looks them up."""
        return self.take(indices.flatten()).dequantize().view(*indices.shape, -1)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.from_packed(self.packed, self.grid, self.shape).stored.values():
            digest.update(bytes_of(loaded(tensor)))
        return digest.hexdigest()
