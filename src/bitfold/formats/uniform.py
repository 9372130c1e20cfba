"""Evenly spaced levels: value = scale * (code - zero), with a float16 scale.

The zero is 0 on a symmetric grid, -1/2 on a midrise one (which has no level at 0), and one
integer a group on an asymmetric one. 11 bits of scale times 9 of code fit a float32 exactly.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bitfold.formats.grid import LARGEST_SCALE, Grid, grouped, least_error
from bitfold.formats.packing import bit_fields, nibbles, pack, unpack
from bitfold.formats.scheme import GGML_SIZES, Scheme, Search

LARGEST_IN_BOTH = 65280.0  # the largest value that both float16 and bfloat16 hold


def storable_scale(scale: Tensor, scheme: Scheme) -> Tensor:
    """Round scales to float16s whose halves are float16s too.

    An export can then double a midrise grid's codes.
    """
    magnitude = scale.float().abs().clamp(2.0**-23, LARGEST_SCALE)
    if scheme.bfloat16_scales:
        magnitude = magnitude.clamp_(max=LARGEST_IN_BOTH).bfloat16().float()
    return ((magnitude / 2).half().float() * 2).copysign(scale.float())


@dataclass(frozen=True)
class Uniform(Grid):
    zero: Tensor | None = None  # float32 holding integers; asymmetric grids only

    @classmethod
    def fit(
        cls, weight: Tensor, scheme: Scheme, search: Search, importance: Tensor | None = None
    ) -> Grid:
        rule = search.rule
        if rule == "auto" and search.feedback and search.positive and scheme.symmetric:
            return positive_search(weight, scheme, importance)
        if rule == "auto" and search.feedback:
            rule = "signed" if scheme.symmetric else "lp"
        elif rule == "auto" and (scheme.midrise or scheme.levels == 3):
            rule = "paretoq"  # Min-max would round nearly every weight to 0, or to the largest.
        if rule == "signed":
            return signed_search(weight, scheme, importance)
        if rule == "lp":
            return lp_search(weight, scheme, search.power)
        if rule == "paretoq":
            return paretoq_start(weight, scheme)
        return min_max(weight, scheme, search.percentile if rule == "minmax" else 100)

    @property
    def offset(self) -> Tensor | float | None:
        return -0.5 if self.scheme.midrise else self.zero

    def locate(self, weights: Tensor) -> Tensor:
        positions = weights / self.scale
        return positions if self.offset is None else positions.add_(self.offset)

    def level_(self, codes: Tensor) -> Tensor:
        return codes if self.offset is None else codes.sub_(self.offset)

    def storable(self, scale: Tensor) -> Tensor:
        return storable_scale(scale, self.scheme)

    def tensors(self) -> dict[str, Tensor]:
        zero = {} if self.zero is None else {"zero": pack(self.zero, self.scheme)}
        return super().tensors() | zero

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], scheme: Scheme) -> Grid:
        scale = tensors["scale"].float()
        if scheme.symmetric:
            return cls(scheme, scale)
        return cls(scheme, scale, unpack(tensors["zero"], scheme, tuple(scale.shape)).float())

    def as_symmetric(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Return int8 codes of `scheme.symmetric_width` bits, and scales, for the same values."""
        if self.offset is None:
            return codes, self.scale
        doubling = 2 if self.scheme.midrise else 1
        levels = self.over_groups().level_(grouped(codes.float(), self.scheme))
        return (levels * doubling).reshape(codes.shape).to(torch.int8), self.scale / doubling

    def ggml(self, codes: Tensor) -> Tensor:
        rows, columns = codes.shape
        name = self.scheme.ggml_type(columns)
        if name == "TQ1_0":
            from gguf.quants import TQ1_0

            # Its scale is each block's largest magnitude, which is ours.
            return torch.from_numpy(TQ1_0.quantize(self.decode(codes).numpy()))
        codes, scale = self.as_symmetric(codes)
        block = GGML_SIZES[name][0]
        codes = codes.reshape(-1, block)
        bits = int(name[1])
        if bits == 1:
            fields = [bit_fields(codes > 0, 1)]
        elif bits == 8:
            fields = [codes.view(torch.uint8)]
        else:
            fields = nibbles(codes + (1 << bits - 1), bits)
        scale = scale.expand(rows, -1).repeat_interleave(columns // block // scale.shape[1], 1)
        halves = scale.half().reshape(-1, 1).view(torch.uint8)
        return torch.cat([halves, *fields], 1).view(rows, -1)


def min_max(weight: Tensor, scheme: Scheme, percentile: float = 100) -> Uniform:
    return _spanning(*_extremes(weight, scheme, percentile), scheme)


def lp_search(weight: Tensor, scheme: Scheme, power: float) -> Uniform:
    """Return the grid of the shrunk range with the least sum of |w - ŵ|^power."""
    low, high = _extremes(weight, scheme)
    candidates = (_spanning(low * f, high * f, scheme) for f in _shrink_factors(1.0, scheme))
    return least_error(weight, candidates, power)


def signed_search(weight: Tensor, scheme: Scheme, importance: Tensor | None = None) -> Uniform:
    """Put each group's largest weight at `lo`, whatever its sign, so that every level serves."""
    low, high = _extremes(weight, scheme)
    start = torch.where(high > -low, high, low) / (scheme.lo + (0.5 if scheme.midrise else 0.0))
    factors = _shrink_factors(1.1, scheme)
    if scheme.midrise or scheme.lo == -scheme.hi:
        start = start.abs()  # These grids are their own mirror image.
    elif scheme.levels == 4:  # So much is clipped that the other side often needs `lo` more.
        factors += [-factor for factor in factors[2:-2]]
    candidates = (Uniform(scheme, storable_scale(start * f, scheme)) for f in factors)
    return least_error(weight, candidates, 2, importance)


def positive_search(weight: Tensor, scheme: Scheme, importance: Tensor | None = None) -> Uniform:
    """Search positive scales only: some kernels that multiply integers take no negative one."""
    low, high = _extremes(weight, scheme)
    shift = 0.5 if scheme.midrise else 0.0
    start = torch.maximum(low / (scheme.lo + shift), high / (scheme.hi + shift))
    candidates = (
        Uniform(scheme, storable_scale(start * f, scheme)) for f in _shrink_factors(1.0, scheme)
    )
    return least_error(weight, candidates, 2, importance)


def paretoq_start(weight: Tensor, scheme: Scheme) -> Uniform:
    magnitudes = grouped(weight, scheme).abs()
    if scheme.levels == 2:
        alpha = magnitudes.mean(-1)
    else:
        alpha = magnitudes.amax(-1) / (1 if scheme.is_stretched else scheme.hi)
    return Uniform(scheme, storable_scale(alpha / scheme.steps_per_alpha, scheme))


def _spanning(low: Tensor, high: Tensor, scheme: Scheme) -> Uniform:
    """Return the grid whose outer levels reach `low` and `high`."""
    if scheme.symmetric:
        top = scheme.hi + (0.5 if scheme.midrise else 0.0)
        return Uniform(scheme, storable_scale(torch.maximum(-low, high) / top, scheme))
    scale = storable_scale((high - low) / (scheme.hi - scheme.lo), scheme)
    zero = (scheme.lo - low / scale).round().clamp(scheme.lo, scheme.hi)
    return Uniform(scheme, scale, zero)


def _extremes(weight: Tensor, scheme: Scheme, percentile: float = 100) -> tuple[Tensor, Tensor]:
    groups = grouped(weight, scheme)
    size = groups.shape[-1]
    cut = min(round((size - 1) * (1 - percentile / 100)), size // 2)
    if cut:
        low, high = groups.kthvalue(1 + cut).values, groups.kthvalue(size - cut).values
    else:
        low, high = groups.amin(-1), groups.amax(-1)
    # An integer zero inside [lo, hi] needs 0 inside the range.
    return low.clamp(max=0), high.clamp(min=0)


def _shrink_factors(largest: float, scheme: Scheme) -> list[float]:
    # The fewer the levels, the more clipping pays.
    if scheme.levels > 4:
        smallest = 0.55
    elif scheme.levels > 2:
        smallest = 0.3
    else:
        smallest = 0.15
    return torch.linspace(largest, smallest, 12, dtype=torch.float64).tolist()
