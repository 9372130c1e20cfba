"""FP8, NVFP4 and MXFP4, whose levels are small floats. docs/formats.md has their definitions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from bitfold.formats.blocks import Blocks, by_trial, constant
from bitfold.formats.grid import Grid, grouped, least_error
from bitfold.formats.packing import bit_fields, nibbles
from bitfold.formats.scheme import Scheme, Search
from bitfold.formats.tables import look_up

EXPONENT_BITS, FRACTION_WIDTH = 0x7F800000, 23  # of a float32
SMALLEST_SCALE = 2.0**-40  # for weights that are all 0


def binade(magnitudes: Tensor) -> Tensor:
    """Return the power of two at or below each magnitude."""
    return (magnitudes.view(torch.int32) & EXPONENT_BITS).view(torch.float32)


@dataclass(frozen=True)
class Minifloat:
    """A small float type. A code counts its values from 0, so its magnitude is the float's bits."""

    width: int  # in bits
    mantissa: int  # in bits
    normal: float  # the smallest value that is not subnormal
    largest: float

    def step(self, values: Tensor) -> Tensor:
        """Return the gap between the two floats on either side of each value."""
        return binade(values.abs().clamp_(self.normal, self.largest)).mul_(2.0**-self.mantissa)

    def nearest(self, values: Tensor) -> Tensor:
        step = self.step(values)
        return (values / step).round_().mul_(step).clamp_(-self.largest, self.largest)

    def locate(self, values: Tensor) -> Tensor:
        step = self.step(values)
        first = 127 + round(math.log2(self.normal)) - self.mantissa  # the smallest step's exponent
        below = ((step.view(torch.int32) >> FRACTION_WIDTH) - first) << self.mantissa
        return values.abs().clamp_(max=self.largest).div_(step).add_(below).copysign_(values)

    @cached_property
    def _levels(self) -> tuple[float, ...]:
        """The level of each code, from the lowest. Codes past the largest value repeat it."""
        half = 1 << self.width - 1
        count = 1 << self.mantissa
        sizes = []
        for code in range(half + 1):
            exponent = max(code // count - 1, 0)
            size = (code - exponent * count) * 2**exponent * self.normal / count
            sizes.append(min(size, self.largest))
        return (*(-size for size in sizes[:0:-1]), *sizes[:half])

    def levels(self, codes: Tensor) -> Tensor:
        indices = (codes + (1 << self.width - 1)).int()
        return look_up(constant(self._levels, codes.device), indices)

    def spacing(self, positions: Tensor) -> Tensor:
        return self.step(self.levels(positions.abs().clamp_(max=len(self._levels) // 2 - 1)))

    def bits(self, codes: Tensor) -> Tensor:
        top = self._levels.index(self.largest) - (1 << self.width - 1)
        return (codes.int().abs().clamp_(max=top) | (codes < 0) << self.width - 1).to(torch.uint8)


E2M1 = Minifloat(4, 1, 1.0, 6.0)
E4M3 = Minifloat(8, 3, 2.0**-6, 448.0)


class Floats(Grid):
    element: ClassVar[Minifloat]

    def locate(self, weights: Tensor) -> Tensor:
        return self.element.locate(weights / self.scale)

    def level_(self, codes: Tensor) -> Tensor:
        return self.element.levels(codes)

    def spacing(self, positions: Tensor) -> Tensor:
        return self.element.spacing(positions)

    def served(self, codes: Tensor) -> dict[str, Tensor]:
        """Return a layer's tensors as compressed-tensors stores and names them."""
        raise NotImplementedError


class Fp8(Floats):
    element = E4M3

    @classmethod
    def fit(
        cls, weight: Tensor, scheme: Scheme, search: Search, importance: Tensor | None = None
    ) -> Grid:
        """Choose among the scales of one octave, since the levels repeat with each doubling."""
        least = (grouped(weight, scheme).abs().amax(-1) / E4M3.largest).clamp_(min=SMALLEST_SCALE)
        trials = (binade(least) * (1 + step / 8) for step in range(8))
        scales = (scale.where(scale >= least, 2 * scale) for scale in trials)
        return least_error(weight, (cls(scheme, scale) for scale in scales), 2, importance)

    def storable(self, scale: Tensor) -> Tensor:
        """Round scales to four bits, as a level has, so that bfloat16 holds every weight."""
        scale = scale.abs().clamp(min=SMALLEST_SCALE)
        step = binade(scale) / 8
        return (scale / step).round_().mul_(step)

    def tensors(self) -> dict[str, Tensor]:
        return {"scale": self.scale}

    def served(self, codes: Tensor) -> dict[str, Tensor]:
        return {"weight": E4M3.bits(codes).view(torch.float8_e4m3fn), "weight_scale": self.scale}


class Fp4(Floats, Blocks):
    element = E2M1

    @classmethod
    def usual(cls, groups: Tensor, scheme: Scheme) -> tuple[Tensor, None]:
        return groups.abs().amax(-2) / E2M1.largest, None

    def nearest_levels(self, units: Tensor, costs: Tensor) -> Tensor:
        return E2M1.nearest(units)

    def served(self, codes: Tensor) -> dict[str, Tensor]:
        return {"weight_packed": bit_fields(E2M1.bits(codes), 4)}


class Mxfp4(Fp4):
    trial_count = 2

    def trials(self, groups: Tensor) -> Self:
        """Try two powers of two, of which neither clips by more than a quarter.

        Clipping a model's few huge weights only looks cheap.
        """
        least = binade(1.5 * self.usual(groups, self.scheme)[0].clamp_(min=SMALLEST_SCALE))
        return replace(self, scale=least * by_trial((1.0, 2.0), least))

    def storable(self, scale: Tensor) -> Tensor:
        return binade(scale.abs().clamp(min=SMALLEST_SCALE) * math.sqrt(2))

    def tensors(self) -> dict[str, Tensor]:
        return {"scale": (self.scale.view(torch.int32) >> FRACTION_WIDTH).to(torch.uint8)}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], scheme: Scheme) -> Grid:
        return cls(scheme, (tensors["scale"].int() << FRACTION_WIDTH).view(torch.float32))

    def served(self, codes: Tensor) -> dict[str, Tensor]:
        return super().served(codes) | {"weight_scale": self.tensors()["scale"]}

    def ggml(self, codes: Tensor) -> Tensor:
        fields = [
            self.tensors()["scale"].reshape(-1, 1),
            *nibbles(E2M1.bits(codes).reshape(-1, 32), 4),
        ]
        return torch.cat(fields, 1).view(len(codes), -1)


@dataclass(frozen=True, kw_only=True)
class Nvfp4(Fp4):
    """FP4 whose scales are each an E4M3 times `unit`.

    As `unit` is a power of two, bfloat16 holds every weight.
    """

    unit: Tensor  # the same in every group

    # The E4M3s to try, counted from the one that puts a group's largest weight at 6.
    offsets: ClassVar[tuple[float, ...]] = tuple(range(-2, 8))
    trial_count = len(offsets)

    @classmethod
    def frame(cls, weight: Tensor, scheme: Scheme, largest: float) -> Self:
        # Room to put the largest weight at the level 3.
        unit = 2.0 ** math.ceil(math.log2(max(largest / (3 * E4M3.largest), SMALLEST_SCALE)))
        units = weight.new_full(scheme.scale_shape(*weight.shape), unit)
        return cls(scheme, units, unit=units)

    def trials(self, groups: Tensor) -> Self:
        usual = E4M3.locate(self.usual(groups, self.scheme)[0] / self.unit).round_()
        codes = (usual + by_trial(self.offsets, usual)).clamp_(1, 126)
        return replace(self, scale=E4M3.levels(codes) * self.unit, unit=self.unit.expand_as(codes))

    def storable(self, scale: Tensor) -> Tensor:
        return E4M3.nearest(scale.abs() / self.unit).clamp_(min=2.0**-9) * self.unit

    def tensors(self) -> dict[str, Tensor]:
        stored = (self.scale / self.unit).to(torch.float8_e4m3fn)
        return {"scale": stored.view(torch.uint8), "unit": self.unit[0, :1].clone()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], scheme: Scheme) -> Grid:
        scale = E4M3.levels(tensors["scale"].float()) * tensors["unit"]  # A Mac's GPU has no FP8.
        return cls(scheme, scale, unit=tensors["unit"].expand_as(scale).contiguous())

    def served(self, codes: Tensor) -> dict[str, Tensor]:
        stored = self.tensors()
        return super().served(codes) | {
            "weight_scale": stored["scale"].view(torch.float8_e4m3fn),
            "weight_global_scale": 1 / stored["unit"],
        }
