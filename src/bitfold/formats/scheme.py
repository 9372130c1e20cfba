"""Which format a matrix is stored in, and what that costs. No torch import."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from bitfold.errors import BitfoldError, some

TERNARY = 1.58
SCALE_BYTES = 2

RangeRule = Literal["auto", "minmax", "lp", "signed", "paretoq"]


@dataclass(frozen=True)
class NamedType:
    grid: str  # its class, as module.Class in this package
    bits: int  # of a code
    group_size: int | None  # weights that share a scale; None: a row
    block: int  # a row's length must be a multiple of this
    block_bytes: int
    codebook: bool = False  # Its weights are rounded in vectors, so no code can move alone.


# llama.cpp's types, from the smallest.
GGML_TYPES = {
    "IQ2_XXS": NamedType("codebooks.Iq2Xxs", 2, 32, 256, 66, codebook=True),
    "IQ2_XS": NamedType("codebooks.Iq2Xs", 2, 16, 256, 74, codebook=True),
    "IQ2_S": NamedType("codebooks.Iq2S", 2, 16, 256, 82, codebook=True),
    "Q2_K": NamedType("scalar.Q2_K", 2, 16, 256, 84),
    "IQ3_XXS": NamedType("codebooks.Iq3Xxs", 3, 32, 256, 98, codebook=True),
    "IQ3_S": NamedType("codebooks.Iq3S", 3, 32, 256, 110, codebook=True),
    "Q3_K": NamedType("scalar.Q3_K", 3, 16, 256, 110),
    "IQ4_XS": NamedType("scalar.Iq4Xs", 4, 32, 256, 136),
    "IQ4_NL": NamedType("scalar.Iq4Nl", 4, 32, 32, 18),
    "Q4_0": NamedType("scalar.Q4_0", 4, 32, 32, 18),
    "Q4_K": NamedType("scalar.Q4_K", 4, 32, 256, 144),
    "Q4_1": NamedType("scalar.Q4_1", 4, 32, 32, 20),
    "Q5_0": NamedType("scalar.Q5_0", 5, 32, 32, 22),
    "Q5_K": NamedType("scalar.Q4_K", 5, 32, 256, 176),
    "Q5_1": NamedType("scalar.Q4_1", 5, 32, 32, 24),
    "Q6_K": NamedType("scalar.Q6_K", 6, 16, 256, 210),
    "Q8_0": NamedType("scalar.Q8_0", 8, 32, 32, 34),
}
# The types of GPU servers.
FLOAT_TYPES = {
    "MXFP4": NamedType("floats.Mxfp4", 4, 32, 32, 17),
    "NVFP4": NamedType("floats.Nvfp4", 4, 16, 16, 9),
    "FP8": NamedType("floats.Fp8", 8, None, 1, 1),
}
# MLX's affine types, from the smallest: a scale and a minimum of 16 bits for each group.
MLX_BITS, MLX_GROUPS = (2, 3, 4, 5, 6, 8), (128, 64, 32)
MLX_TYPES = {
    f"MLX{bits}_G{group}": NamedType("scalar.Affine", bits, group, group, bits * group // 8 + 4)
    for bits in MLX_BITS
    for group in MLX_GROUPS
}
TYPES = GGML_TYPES | FLOAT_TYPES | MLX_TYPES  # the values of quant.type
# llama-quantize's presets, each with the bits a weight of its file of Llama-3-8B.
PRESET_BITS = {
    **{"IQ2_XXS": 2.39, "IQ2_XS": 2.60, "IQ2_S": 2.75, "IQ2_M": 2.94, "Q2_K_S": 2.98, "Q2_K": 3.17},
    **{"IQ3_XXS": 3.26, "IQ3_XS": 3.51, "Q3_K_S": 3.65, "IQ3_S": 3.67, "IQ3_M": 3.77},
    **{"Q3_K_M": 4.00, "Q3_K_L": 4.31, "IQ4_XS": 4.43, "Q4_0": 4.64, "IQ4_NL": 4.66},
    **{"Q4_K_S": 4.67, "Q4_K_M": 4.90, "Q4_1": 5.11, "Q5_0": 5.58, "Q5_K_S": 5.58, "Q5_K_M": 5.71},
    **{"Q5_1": 6.04, "Q6_K": 6.57, "Q8_0": 8.51},
}
# People choose these for their kernels, so the blocks keep that type.
PLAIN_PRESETS = "Q4_0", "Q4_1", "IQ4_NL", "Q5_0", "Q5_1", "Q8_0"
# The weights and bytes of a block. Only uniform grids are written as the first two.
GGML_SIZES = {
    "Q1_0": (128, 18),
    "TQ1_0": (256, 54),
    "MXFP4": (32, 17),
    **{name: (kind.block, kind.block_bytes) for name, kind in GGML_TYPES.items()},
}


def types_near(bits: float, columns: int) -> list[str]:
    """Return the ggml types that fit rows of `columns` weights and are nearest to `bits`."""
    fitting = {name: kind.bits for name, kind in GGML_TYPES.items() if not columns % kind.block}
    nearest = min(fitting.values(), key=lambda type_bits: abs(type_bits - bits), default=None)
    return [name for name, type_bits in fitting.items() if type_bits == nearest]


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
    # Whether a uniform grid's float16 scales are exact in bfloat16 too. The layout is the same.
    bfloat16_scales: bool = field(default=False, compare=False)

    @classmethod
    def named(cls, name: str) -> "Scheme":
        return cls(TYPES[name].bits, TYPES[name].group_size, type=name)

    @property
    def has_codebook(self) -> bool:
        return bool(self.type and TYPES[self.type].codebook)

    @property
    def is_float(self) -> bool:
        return self.type in FLOAT_TYPES

    @property
    def in_blocks(self) -> bool:
        """Whether the scales are chosen by trial, a group at a time."""
        return bool(self.type and self.group_size)

    @property
    def has_free_scales(self) -> bool:
        """Whether each scale is a separate float, and finer than FP4's scales."""
        separate = not self.type or TYPES[self.type].block == self.group_size
        return not self.in_blocks or (separate and not self.is_float)

    @property
    def label(self) -> str:
        return self.type or f"{self.bits:g} bits"

    @property
    def levels(self) -> int:
        return 3 if self.bits == TERNARY else 1 << self.width

    @property
    def lo(self) -> int:
        return -(self.levels // 2)

    @property
    def hi(self) -> int:
        return self.lo + self.levels - 1

    @property
    def width(self) -> int:
        """The whole number of bits that holds a code. A codebook saves about one of them."""
        return math.ceil(self.bits) + self.has_codebook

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
        """The ratio of α, by which ParetoQ states its grids, to our scale."""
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
        """Return the bytes of a matrix's codes, scales and zeros, or of a named type's blocks."""
        if self.type:
            kind = TYPES[self.type]
            return rows * (columns // kind.block * kind.block_bytes + (0 if self.in_blocks else 4))
        groups = math.prod(self.scale_shape(rows, columns))
        zeros = 0 if self.symmetric else self.packed_bytes(groups)
        return self.packed_bytes(rows * columns) + SCALE_BYTES * groups + zeros

    def ggml_type(self, columns: int) -> str:
        """Return the smallest ggml type that holds rows of `columns` weights exactly."""
        group = self.group_size if isinstance(self.group_size, int) else columns
        if self.type:
            return self.type
        if self.levels == 3 and group % 256 == 0:
            return "TQ1_0"
        if self.levels == 2 and group % 128 == 0:
            return "Q1_0"
        return "Q8_0" if self.symmetric_width > 5 else f"Q{max(self.symmetric_width, 4)}_0"


def too_large(names: Iterable[str]) -> BitfoldError:
    return BitfoldError(
        f"{some(names)}: a weight is larger than 65,504, which float16 scales may not reach. "
        "Leave the layer in float with a rule in quant.layers, such as {match: NAME, bits: 16}."
    )


def needs_bfloat16(schemes: Iterable[Scheme]) -> bool:
    """Return whether any scheme is FP4.

    compressed-tensors unpacks FP4 to bfloat16, so the rest of the model must be bfloat16 too.
    """
    return any(scheme.is_float and scheme.bits == 4 for scheme in schemes)


@dataclass(frozen=True)
class Search:
    """How a uniform grid's scales are chosen. A named type has a search of its own."""

    rule: RangeRule = "auto"
    power: float = 2.4  # of the rule lp
    percentile: float = 100  # of the rule minmax
    feedback: bool = True  # whether a solver will pass the rounding errors on
    positive: bool = False  # whether `auto` keeps to positive scales
    largest: float = 0.0  # the largest magnitude in all the layers that share an input, if known
