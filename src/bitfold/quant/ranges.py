"""Choosing each group's scale and zero."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from bitfold.quant.grid import Grid, grouped, storable_scale
from bitfold.quant.scheme import Scheme


@dataclass(frozen=True)
class _Groups:
    """A matrix's groups, with what a search needs to score a grid on them."""

    weight: Tensor
    scheme: Scheme
    power: float = 2.0
    column_importance: Tensor | None = None

    def error(self, grid: Grid) -> Tensor:
        error = grid.nearest(self.weight).sub_(self.weight)
        error = error.square_() if self.power == 2 else error.abs_().pow_(self.power)
        if self.column_importance is not None:
            error *= self.column_importance
        return grouped(error, self.scheme).sum(-1)

    def best(self, candidates: Iterable[Grid]) -> Grid:
        grids = list(candidates)
        winner = torch.stack([self.error(grid) for grid in grids], -1).argmin(-1, keepdim=True)

        def choose(values: list[Tensor]) -> Tensor:
            return torch.stack(values, -1).gather(-1, winner).squeeze(-1)

        zeros = [grid.zero for grid in grids if grid.zero is not None]
        scale = choose([grid.scale for grid in grids])
        return Grid(self.scheme, scale, choose(zeros) if zeros else None)


def _spanning(low: Tensor, high: Tensor, scheme: Scheme) -> Grid:
    """The grid whose outer levels reach `low` and `high`."""
    if scheme.symmetric:
        top = scheme.hi + (0.5 if scheme.midrise else 0.0)
        return Grid(scheme, storable_scale(torch.maximum(-low, high) / top))
    scale = storable_scale((high - low) / (scheme.hi - scheme.lo))
    zero = (scheme.lo - low / scale).round().clamp(scheme.lo, scheme.hi)
    return Grid(scheme, scale, zero.to(torch.int8))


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
    smallest = 0.55 if scheme.levels > 4 else 0.3 if scheme.levels > 2 else 0.15
    return torch.linspace(largest, smallest, 12, dtype=torch.float64).tolist()


def min_max(weight: Tensor, scheme: Scheme, percentile: float = 100) -> Grid:
    return _spanning(*_extremes(weight, scheme, percentile), scheme)


def lp_search(weight: Tensor, scheme: Scheme, power: float) -> Grid:
    """The shrunk range with the least sum of |w - ŵ|^power."""
    low, high = _extremes(weight, scheme)
    candidates = (_spanning(low * f, high * f, scheme) for f in _shrink_factors(1.0, scheme))
    return _Groups(weight, scheme, power).best(candidates)


def signed_search(weight: Tensor, scheme: Scheme, column_importance: Tensor | None = None) -> Grid:
    """Put each group's largest weight at `lo`, whatever its sign, so that every level serves."""
    low, high = _extremes(weight, scheme)
    start = torch.where(high > -low, high, low) / (scheme.lo + (0.5 if scheme.midrise else 0.0))
    if scheme.midrise or scheme.lo == -scheme.hi:
        start = start.abs()  # These grids are their own mirror image.
    candidates = (Grid(scheme, storable_scale(start * f)) for f in _shrink_factors(1.1, scheme))
    return _Groups(weight, scheme, column_importance=column_importance).best(candidates)


def steps_per_alpha(scheme: Scheme) -> float:
    """ParetoQ states its grids through α; our scale is α divided by this."""
    if scheme.levels == 2:
        return 0.5
    return scheme.levels / 2 if is_stretched(scheme) else 1.0


def is_stretched(scheme: Scheme) -> bool:
    """Whether this is ParetoQ's ternary or 2-bit grid, whose bins divide [-α, α] evenly."""
    return scheme.levels == 3 or (scheme.midrise and scheme.levels > 2)


def paretoq_start(weight: Tensor, scheme: Scheme) -> Grid:
    magnitudes = grouped(weight, scheme).abs()
    if scheme.levels == 2:
        alpha = magnitudes.mean(-1)
    else:
        alpha = magnitudes.amax(-1) / (1 if is_stretched(scheme) else scheme.hi)
    return Grid(scheme, storable_scale(alpha / steps_per_alpha(scheme)))
