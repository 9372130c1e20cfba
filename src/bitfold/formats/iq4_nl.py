"""llama.cpp's IQ4_NL: value = scale * LEVELS[code], with a float16 scale for each 32 weights.

The levels crowd near 0, where the weights are. They are ggml's table, by Iwan Kawrakow.
"""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from bitfold.formats.grid import Grid, grouped
from bitfold.formats.packing import ggml_blocks, nibbles
from bitfold.formats.scheme import Scheme, Search

LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# The levels at which to try a group's largest weight. The table is lopsided, so both ends differ.
PEAKS = (*range(-148, -99, 8), *range(92, 141, 8))
REACH = 128  # no level is further from 0


@dataclass(frozen=True)
class _Tables:
    levels: Tensor
    gaps: Tensor  # from each level to the next
    segment: Tensor  # by floor(x) + REACH: the last level at or below x that has a next one
    nearest: Tensor  # by floor(2x) + 2 * REACH: the level nearest to x


@cache
def _tables(device: torch.device) -> _Tables:
    # The levels are integers, so lookups can stand in for searches, which are far slower.
    with torch.inference_mode(False):
        levels = torch.tensor(LEVELS, dtype=torch.float32, device=device)
        halves = torch.arange(-2 * REACH, 2 * REACH, device=device) / 2
        segment = torch.bucketize(halves[::2].contiguous(), levels[1:-1], right=True).int()
        nearest = levels[torch.bucketize(halves, levels[:-1] + levels.diff() / 2, right=True)]
        return _Tables(levels, levels.diff(), segment, nearest)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten()).view(indices.shape)


def _cell(values: Tensor, reach: int) -> Tensor:
    return values.floor().clamp_(-reach, reach - 1).add_(reach).int()


class Iq4Nl(Grid):
    @classmethod
    def fit(
        cls, weight: Tensor, scheme: Scheme, search: Search, importance: Tensor | None = None
    ) -> Grid:
        """Each trial gives codes q, whose best scale is Σ c·w·q / Σ c·q² for importance c."""
        groups, nearest = grouped(weight, scheme), _tables(weight.device).nearest
        costs = weight.new_ones(weight.shape[1]) if importance is None else importance
        costs = costs.view(-1, groups.shape[-1])
        peak = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
        units, weighted = groups / peak.masked_fill(peak == 0, 1), groups * costs
        best, scale = weight.new_zeros(peak.shape[:2]), weight.new_zeros(peak.shape[:2])
        for level in PEAKS:
            levels = _look_up(nearest, _cell(units * (2 * level), 2 * REACH))
            overlap = torch.linalg.vecdot(levels, weighted)
            trial = overlap / torch.linalg.vecdot(levels.square_(), costs)
            saving = overlap.mul_(trial)  # the error is Σ c·w² less this
            scale, best = trial.where(saving > best, scale), saving.maximum(best)
        grid = cls(scheme, scale)
        return replace(grid, scale=grid.storable(scale))

    def locate(self, weights: Tensor) -> Tensor:
        """Linear between two levels, so that their midpoint is where rounding turns."""
        tables, units = _tables(weights.device), weights / self.scale
        segment = _look_up(tables.segment, _cell(units, REACH))
        units.sub_(_look_up(tables.levels, segment)).div_(_look_up(tables.gaps, segment))
        return units.add_(segment.add_(self.scheme.lo))

    def level_(self, codes: Tensor) -> Tensor:
        return _look_up(_tables(codes.device).levels, codes.sub_(self.scheme.lo).int())

    def spacing(self, positions: Tensor) -> Tensor:
        below = positions.floor().clamp_(self.scheme.lo, self.scheme.hi - 1)
        return _look_up(_tables(positions.device).gaps, below.sub_(self.scheme.lo).int())

    def ggml(self, codes: Tensor) -> tuple[str, Tensor]:
        return "IQ4_NL", ggml_blocks(len(codes), [self.scale], *nibbles(codes, 4))
