"""Levels that are not evenly spaced. They are integers, so fast lookups can replace searches."""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from bitfold.formats.blocks import Blocks
from bitfold.formats.scheme import Scheme

REACH = 128  # no level is further from 0


@dataclass(frozen=True)
class _Lookups:
    levels: Tensor
    gaps: Tensor  # from each level to the next
    segment: Tensor  # by floor(x) + REACH: the last level at or below x that has a next one
    nearest: Tensor  # by floor(2x) + 2 * REACH: the level nearest to x
    middle: Tensor  # 2 * REACH


@cache
def _lookups(table: tuple[int, ...], device: torch.device) -> _Lookups:
    with torch.inference_mode(False):
        levels = torch.tensor(table, dtype=torch.float32, device=device)
        halves = torch.arange(-2 * REACH, 2 * REACH, device=device) / 2
        segment = torch.bucketize(halves[::2].contiguous(), levels[1:-1], right=True).int()
        nearest = levels[torch.bucketize(halves, levels[:-1] + levels.diff() / 2, right=True)]
        return _Lookups(levels, levels.diff(), segment, nearest, levels.new_tensor(2 * REACH))


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten()).view(*indices.shape, *table.shape[1:])


def _cell(values: Tensor, reach: int) -> Tensor:
    return values.floor().clamp_(-reach, reach - 1).add_(reach).int()


class Table(Blocks):
    """A type whose levels are listed in a table."""

    levels: ClassVar[tuple[int, ...]]  # one for each code, rising

    @classmethod
    def reach(cls, scheme: Scheme) -> tuple[float, float]:
        return cls.levels[0], cls.levels[-1]

    def nearest_levels(self, units: Tensor, costs: Tensor) -> Tensor:
        tables = _lookups(self.levels, units.device)
        cells = torch.add(tables.middle, units, alpha=2).clamp_(0, 4 * REACH - 1).int()
        return tables.nearest.index_select(0, cells.flatten()).view_as(units)

    def locate(self, weights: Tensor) -> Tensor:
        """Interpolate linearly between two levels, so that rounding turns at their midpoint."""
        tables = _lookups(self.levels, weights.device)
        units = weights / self.scale
        segment = look_up(tables.segment, _cell(units, REACH))
        units.sub_(look_up(tables.levels, segment)).div_(look_up(tables.gaps, segment))
        return units.add_(segment.add_(self.scheme.lo))

    def level_(self, codes: Tensor) -> Tensor:
        return look_up(_lookups(self.levels, codes.device).levels, codes.sub_(self.scheme.lo).int())

    def spacing(self, positions: Tensor) -> Tensor:
        below = positions.floor().clamp_(self.scheme.lo, self.scheme.hi - 1).sub_(self.scheme.lo)
        return look_up(_lookups(self.levels, positions.device).gaps, below.int())
