"""Compact storage for a layer's frozen starting positions, LR-QAT's Φ₀."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitfold.devices import for_float64
from bitfold.formats.grid import round_to_codes
from bitfold.formats.packing import pack, unpack
from bitfold.formats.scheme import Scheme

MAX_FIXED_POINT_BITS = 6  # of a code, which leaves two bits of a byte for the fraction


@dataclass(frozen=True)
class PositionStorage:
    """The form in which one matrix's positions are stored."""

    kind: str  # fixed, integer, float32, float16, bfloat16; or none: use the source weights
    scheme: Scheme
    shape: tuple[int, int]

    @classmethod
    def choose(cls, kind: str, scheme: Scheme, shape: tuple[int, int]) -> "PositionStorage":
        default = "fixed" if scheme.width <= MAX_FIXED_POINT_BITS else "float16"
        return cls(default if kind == "auto" else kind, scheme, shape)

    @property
    def _fixed_point_step(self) -> float:
        return 2.0 ** (self.scheme.width - 8)

    def store(self, positions: Tensor) -> Tensor:
        """Clip to the grid and round to the storage type, never across a code's boundary.

        A position that crossed one would undo GPTQ's choice by a whole step.
        """
        if self.kind == "none":
            return positions.new_empty(0)
        codes = round_to_codes(positions, self.scheme)
        if self.kind == "integer":
            return pack(codes, self.scheme)
        if self.kind == "fixed":
            resolution = self._fixed_point_step
        else:
            resolution = torch.finfo(getattr(torch, self.kind)).eps * max(-self.scheme.lo, 2) / 2
        reach = max(0.5 - resolution, 0.0)
        fraction = positions.clamp(self.scheme.lo, self.scheme.hi).sub_(codes).clamp_(-reach, reach)
        kept = fraction.add_(codes)
        if self.kind == "fixed":
            return kept.div_(resolution).round_().to(torch.int8)
        return kept.to(getattr(torch, self.kind))

    def add_to(self, target: Tensor, stored: Tensor) -> Tensor:
        """Add stored positions to a float32 matrix, in place."""
        if self.kind == "integer":
            return target.add_(unpack(stored, self.scheme, self.shape))
        return target.add_(stored, alpha=self._fixed_point_step if self.kind == "fixed" else 1)

    def load(self, stored: Tensor) -> Tensor:
        return self.add_to(torch.zeros(self.shape, device=stored.device), stored)


def loftq(positions: Tensor, scheme: Scheme, rank: int, rounds: int = 3) -> tuple[Tensor, Tensor]:
    """Return the A and B of LoftQ (Li et al. 2023).

    It alternates between rounding `positions - AB` and an SVD of what the rounding leaves.
    """
    positions = for_float64(positions).clamp(scheme.lo, scheme.hi)
    product = torch.zeros_like(positions)
    for _ in range(rounds):
        residual = positions - round_to_codes(positions - product, scheme)
        u, singular, vh = torch.linalg.svd(residual, full_matrices=False)
        root = singular[:rank].sqrt()
        a, b = u[:, :rank] * root, root[:, None] * vh[:rank]
        product = a @ b
    return a.contiguous(), b.contiguous()
