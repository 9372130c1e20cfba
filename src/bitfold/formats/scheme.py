"""Which format a matrix is stored in, and what that costs. No torch import."""

import math
from dataclasses import dataclass
from typing import Literal

TERNARY = 1.58
SCALE_BYTES = 2

RangeRule = Literal["auto", "minmax", "lp", "signed", "paretoq"]


@dataclass(frozen=True)
class NamedType:
    grid: str  # its class, as module.Class in this package
    bits: int  # of a code
    group_size: int  # weights that share a scale
    block: int  # a row's length must be a multiple of this
    block_bytes: int
    exports: tuple[str, ...]  # that hold it, besides dense and bitfold


# The values of quant.type.
TYPES = {
    "IQ4_NL": NamedType("iq4_nl.Iq4Nl", 4, 32, block=32, block_bytes=18, exports=("gguf",)),
}


@dataclass(frozen=True)
class Scheme:
    """Integer codes from `lo` to `hi`, in groups that share a scale.

    With no `type` the levels are evenly spaced, and `symmetric` and `midrise` say where 0 is.
    """

    bits: float
    group_size: int | Literal["tensor"] | None = None  # None: one scale an output channel
    symmetric: bool = True
    midrise: bool = False  # no level at 0
    type: str | None = None

    @classmethod
    def named(cls, name: str) -> "Scheme":
        return cls(TYPES[name].bits, TYPES[name].group_size, type=name)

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
    def symmetric_width(self) -> int:
        """The bits of the plain symmetric grid that holds a uniform grid's levels."""
        return self.width + (1 if self.midrise or not self.symmetric else 0)

    @property
    def is_stretched(self) -> bool:
        """Whether this is ParetoQ's ternary or 2-bit grid, whose bins divide [-α, α] evenly."""
        return self.levels == 3 or (self.midrise and self.levels > 2)

    @property
    def steps_per_alpha(self) -> float:
        """ParetoQ states its grids through α; our scale is α divided by this."""
        if self.levels == 2:
            return 0.5
        return self.levels / 2 if self.is_stretched else 1.0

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

    def nbytes(self, rows: int, columns: int) -> int:
        """Codes, scales and zeros of one matrix in a checkpoint."""
        if self.type:
            return rows * columns // TYPES[self.type].block * TYPES[self.type].block_bytes
        groups = math.prod(self.scale_shape(rows, columns))
        zeros = 0 if self.symmetric else self.packed_bytes(groups)
        return self.packed_bytes(rows * columns) + SCALE_BYTES * groups + zeros


@dataclass(frozen=True)
class Search:
    """How a uniform grid's scales are chosen. A named type has a search of its own."""

    rule: RangeRule = "auto"
    power: float = 2.4  # of lp
    percentile: float = 100  # of minmax
    feedback: bool = True  # whether a solver will pass the rounding errors on
