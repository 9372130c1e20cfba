"""A scheme with its scales and zeros, and the one rounding function.

A *position* is a weight in grid steps, W / scale + zero. Rounding it gives its code.
Matrices are [out, in].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitfold.quant.scheme import Scheme

SMALLEST_SCALE = 2.0**-23
LARGEST_SCALE = 65504.0


def round_to_codes(positions: Tensor, scheme: Scheme, out: Tensor | None = None) -> Tensor:
    """Training, fusing and PTQ all round here, and exports never round."""
    return torch.round(positions, out=out).clamp_(scheme.lo, scheme.hi)


def storable_scale(scale: Tensor) -> Tensor:
    """The nearest finite, non-zero float16, in float32.

    Its half is a float16 too, so that an export can double a midrise grid's codes exactly.
    """
    magnitude = scale.float().abs().clamp(SMALLEST_SCALE, LARGEST_SCALE)
    return ((magnitude / 2).half().float() * 2).copysign(scale.float())


def grouped(matrix: Tensor, scheme: Scheme) -> Tensor:
    """View a matrix as [scale rows, scale columns, the weights that share the scale]."""
    return matrix.reshape(*scheme.scale_shape(*matrix.shape), -1)


@dataclass(frozen=True)
class Grid:
    scheme: Scheme
    scale: Tensor  # float32 holding float16 values, which may be negative
    zero: Tensor | None = None  # int8, shaped as the scale; asymmetric grids only

    @property
    def has_offset(self) -> bool:
        return self.zero is not None or self.scheme.midrise

    @property
    def offset(self) -> Tensor:
        """The zero of every group in float32, for any kind of grid."""
        if self.zero is not None:
            return self.zero.float()
        return torch.full_like(self.scale, -0.5 if self.scheme.midrise else 0.0)

    def positions(self, weight: Tensor) -> Tensor:
        positions = grouped(weight, self.scheme) / self.scale[..., None]
        if self.has_offset:
            positions += self.offset[..., None]
        return positions.reshape(weight.shape)

    def steps(self, codes: Tensor) -> Tensor:
        """code - zero, grouped."""
        steps = grouped(codes.float(), self.scheme)
        return steps - self.offset[..., None] if self.has_offset else steps

    def decode(self, codes: Tensor) -> Tensor:
        """Exact: 11 significant bits of scale times at most 9 of code fit a float32."""
        return (self.steps(codes) * self.scale[..., None]).reshape(codes.shape)

    def nearest(self, weight: Tensor) -> Tensor:
        return self.decode(round_to_codes(self.positions(weight), self.scheme))

    @classmethod
    def stacked(cls, grids: list["Grid"]) -> "Grid":
        """Of matrices one below the other, each with scales of its own for every row."""
        zeros = [grid.zero for grid in grids if grid.zero is not None]
        scale = torch.cat([grid.scale for grid in grids])
        return cls(grids[0].scheme, scale, torch.cat(zeros) if zeros else None)

    def rows(self, indices: Tensor) -> "Grid":
        zero = None if self.zero is None else self.zero[indices]
        return Grid(self.scheme, self.scale[indices], zero)

    def to(self, device: torch.device | str) -> "Grid":
        zero = None if self.zero is None else self.zero.to(device)
        return Grid(self.scheme, self.scale.to(device), zero)
