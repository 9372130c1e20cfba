"""What kind of grid a layer is on. No torch import, so that resolve can use it."""

import math
from dataclasses import dataclass
from typing import Literal

TERNARY = 1.58
SCALE_BYTES = 2


@dataclass(frozen=True)
class Scheme:
    """value = scale * (code - zero), with integer codes from `lo` to `hi`.

    The zero is 0 on a symmetric grid, -1/2 on a midrise one (which has no level at 0),
    and one integer a group on an asymmetric one.
    """

    bits: float
    group_size: int | Literal["tensor"] | None = None  # None: one scale an output channel
    symmetric: bool = True
    midrise: bool = False

    @property
    def levels(self) -> int:
        return 3 if self.bits == TERNARY else 1 << int(self.bits)

    @property
    def lo(self) -> int:
        return -(self.levels // 2)

    @property
    def hi(self) -> int:
        return self.lo + self.levels - 1

    @property
    def width(self) -> int:
        """The whole number of bits that holds a code."""
        return math.ceil(self.bits)

    @property
    def word(self) -> tuple[int, int]:
        """The smallest packed unit, as (codes, bytes)."""
        if self.bits == TERNARY:
            return 5, 1
        common = math.gcd(8, self.width)
        return 8 // common, self.width // common

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        if self.group_size == "tensor":
            return 1, 1
        return rows, columns // (self.group_size or columns)

    def packed_bytes(self, codes: int) -> int:
        word_codes, word_bytes = self.word
        return math.ceil(codes / word_codes) * word_bytes

    def stored_bytes(self, rows: int, columns: int) -> int:
        """Codes, scales and zeros of one matrix in a checkpoint."""
        groups = math.prod(self.scale_shape(rows, columns))
        zeros = 0 if self.symmetric else self.packed_bytes(groups)
        return self.packed_bytes(rows * columns) + SCALE_BYTES * groups + zeros
