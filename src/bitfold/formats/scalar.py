"""The types of ggml and MLX that round each weight alone: their searches and their bytes.

The layouts are ggml's, by Georgi Gerganov and Iwan Kawrakow, as is IQ4's table.
"""

from dataclasses import replace
from itertools import product
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import normalize

from bitfold.formats.blocks import Blocks, by_trial, spaced
from bitfold.formats.grid import Grid, grouped, round_to_codes
from bitfold.formats.packing import bit_fields, nibbles
from bitfold.formats.scheme import Scheme, Search
from bitfold.formats.tables import Table
from bitfold.formats.uniform import LARGEST_IN_BOTH


class Symmetric(Blocks):
    """A type with no minimum.

    A scale may be negative, so a group's largest weight can go to either end of the levels.
    """

    peaks: ClassVar[tuple[float, ...]]  # the levels at which to try a group's largest weight

    def __init_subclass__(cls) -> None:
        cls.trial_count = len(cls.peaks) if hasattr(cls, "peaks") else 0

    @classmethod
    def usual(cls, groups: Tensor, scheme: Scheme) -> tuple[Tensor, None]:
        return groups.abs().amax(-2) / cls.reach(scheme)[0], None

    def trials(self, groups: Tensor) -> Self:
        low, high = groups.amin(-2), groups.amax(-2)
        return self.with_scales(high.where(high > -low, low) / by_trial(self.peaks, low))


class Offset(Blocks):
    """A type whose levels go from 0 upwards, with a minimum that is subtracted."""

    # How far inside a group's extremes to try each end of the levels, in steps.
    insets: ClassVar[tuple[float, ...]] = spaced(-0.4, 0.8, 6)
    trial_count = len(insets) ** 2

    @classmethod
    def reach(cls, scheme: Scheme) -> tuple[float, float]:
        return 0, scheme.levels - 1

    @classmethod
    def usual(cls, groups: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
        low = groups.amin(-2)
        if cls.factors:  # These minima have one sign.
            low = low.clamp(max=0)
        return (groups.amax(-2) - low) / (scheme.levels - 1), -low

    def storable_minimum(self, minimum: Tensor) -> Tensor:
        return minimum.half().float()

    def trials(self, groups: Tensor) -> Self:
        step, minimum = self.usual(groups, self.scheme)
        steps = self.scheme.levels - 1
        below, above = (
            by_trial(end, step) for end in zip(*product(self.insets, repeat=2), strict=True)
        )
        grid = self.with_scales(step * (1 - (below + above) / steps))
        # The middle of the levels stays where it was wanted, however the scale was rounded.
        wanted = minimum + (step * (above - below - steps) + grid.scale * steps) / 2
        if self.factors is None or self.minimum is None:
            return replace(grid, minimum=self.storable_minimum(wanted))
        factor = (wanted / self.minimum).round_().clamp_(0, self.factors[-1])
        return replace(grid, minimum=self.minimum * factor, minimum_factor=factor)


class Q4_0(Symmetric):  # noqa: N801
    peaks = spaced(-9.2, -6.4, 24)

    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        return [self.by_block()["scale"], *nibbles(codes, self.scheme.width)]


class Q5_0(Q4_0):  # noqa: N801
    peaks = spaced(-17.0, -13.4, 24)


class Q8_0(Symmetric):  # noqa: N801
    # Never -128: llama.cpp's kernels negate codes, and that one has no opposite.
    peaks = spaced(118.0, 127.0, 13)

    @classmethod
    def reach(cls, scheme: Scheme) -> tuple[float, float]:
        return -scheme.hi, scheme.hi

    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        return [self.by_block()["scale"], codes ^ 128]


class Q4_1(Offset):  # noqa: N801
    @classmethod
    def quantize(
        cls, weight: Tensor, scheme: Scheme, search: Search, importance: Tensor | None = None
    ) -> tuple[Grid, Tensor]:
        """Search, then refit scale and minimum, both free floats, to the codes by least squares."""
        grid, positions = super().quantize(weight, scheme, search, importance)
        levels = grouped(round_to_codes(positions, scheme) - scheme.lo, scheme)
        costs = torch.ones_like(weight[0]) if importance is None else importance
        costs = normalize(costs.view(-1, levels.shape[-1]), p=1, dim=-1)
        groups = grouped(weight, scheme)
        middle = vecdot(levels, costs)
        levels -= middle[..., None]
        slope = vecdot(levels * groups, costs) / vecdot(levels.square(), costs)
        scale = grid.storable(slope.where(levels.amax(-1) > levels.amin(-1), grid.scale))
        assert isinstance(grid, Offset)
        minimum = grid.storable_minimum(scale * middle - vecdot(groups, costs))
        grid = cls(scheme, scale, minimum=minimum)
        return grid, grid.positions(weight)

    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        assert self.minimum is not None
        block = replace(self, minimum=-self.minimum).by_block()  # ggml adds this type's minimum.
        return [block["scale"], block["minimum"], *nibbles(codes, self.scheme.width)]


class Affine(Q4_1):
    """MLX's, whose scales and minima are in the model's type. Ours are exact in either 16 bits."""

    def storable(self, scale: Tensor) -> Tensor:
        return super().storable(self.storable_minimum(scale))

    def storable_minimum(self, minimum: Tensor) -> Tensor:
        return minimum.clamp(-LARGEST_IN_BOTH, LARGEST_IN_BOTH).bfloat16().half().float()


class Q2_K(Offset):  # noqa: N801
    factors = range(16)
    insets = spaced(-0.15, 0.6, 6)

    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        block = self.by_block()
        factors = bit_fields(torch.cat([block["factor"], block["minimum_factor"]], 1), 4, 16)
        return [factors, bit_fields(codes, 2, 32), block["scale"], block["minimum"]]


class Q3_K(Symmetric):  # noqa: N801
    factors = range(-32, 32)
    peaks = spaced(-5.0, -3.0, 16) + spaced(2.6, 3.7, 8)

    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        block = self.by_block()
        factor = block["factor"] + 32
        factors = bit_fields(factor, 4, 8), bit_fields(factor >> 4, 2, 4)
        return [bit_fields(codes >> 2, 1, 32), bit_fields(codes, 2, 32), *factors, block["scale"]]


class Q4_K(Offset):  # noqa: N801
    factors = range(64)

    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        block = self.by_block()
        # The first four groups' six bits stand whole. The top two of the others' go above them.
        halves = [block[name].chunk(2, 1) for name in ("factor", "minimum_factor")]
        early, late = (torch.cat(pair, 1) for pair in zip(*halves, strict=True))
        factors = (early | late >> 4 << 6).to(torch.uint8), bit_fields(late, 4, 4)
        fifth = [bit_fields(codes >> 4, 1, 32)] if self.scheme.width == 5 else []
        return [block["scale"], block["minimum"], *factors, *fifth, bit_fields(codes, 4, 32)]


class Q6_K(Symmetric):  # noqa: N801
    factors = range(-128, 128)
    peaks = spaced(-32.6, -26.0, 24)

    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        block = self.by_block()
        factors = bit_fields(block["factor"], 8)
        return [bit_fields(codes, 4, 64), bit_fields(codes >> 4, 2, 32), factors, block["scale"]]


class Iq4Nl(Symmetric, Table):
    # The levels crowd near 0, where the weights are.
    levels = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    peaks = spaced(-146, -96, 16) + spaced(88, 134, 16)

    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        return [self.by_block()["scale"], *nibbles(codes, 4)]


class Iq4Xs(Iq4Nl):
    factors = range(-32, 32)

    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        block = self.by_block()
        factor = block["factor"] + 32
        return [
            block["scale"],
            bit_fields(factor >> 4, 2),
            bit_fields(factor, 4),
            *nibbles(codes, 4),
        ]
