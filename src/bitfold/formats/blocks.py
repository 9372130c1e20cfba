"""What ggml's types share: value = scale * level - minimum, for each group of 16 or 32 weights.

In a block of 256, each group's scale is a small integer factor times the block's float16, and
so is its minimum. The fields hold those products, which are exact in float32.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Self

import torch
from torch import Tensor

from bitfold.devices import traits
from bitfold.formats.grid import Grid, grouped, stack
from bitfold.formats.scheme import TYPES, Scheme, Search


@dataclass(frozen=True)
class Blocks(Grid):
    """A grid whose scales are chosen by trial, a group at a time, and are stored in blocks."""

    factor: Tensor | None = None  # float32 holding integers, in the types with blocks of 256
    minimum: Tensor | None = None
    minimum_factor: Tensor | None = None

    factors: ClassVar[range | None] = None  # the factors that can be stored; 0 is never used
    trial_count: ClassVar[int]
    vector: ClassVar[int] = 1  # neighbouring weights that are rounded together

    # What a type defines. `groups` are [..., weights of a group, rows], and fields [..., rows].

    @classmethod
    def usual(cls, groups: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor | None]:
        """Return each group's scale and minimum as they would be with no search."""
        raise NotImplementedError

    def trials(self, groups: Tensor) -> Self:
        """Return the grids to try under this frame's float16s, with fields [trials, ..., rows]."""
        raise NotImplementedError

    def nearest_levels(self, units: Tensor, costs: Tensor) -> Tensor:
        """Round [..., weights, n] values, in units of the scale. `costs` weigh their errors."""
        return units.round().clamp_(*self.reach(self.scheme))

    @classmethod
    def reach(cls, scheme: Scheme) -> tuple[float, float]:
        """Return the lowest and the highest level."""
        return scheme.lo, scheme.hi

    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        """Return the blocks' bytes field by field, from codes counted from 0. All [blocks, n]."""
        raise NotImplementedError

    # The search.

    @classmethod
    def frame(cls, weight: Tensor, scheme: Scheme, largest: float) -> Self:
        """Return the frame: a grid of the blocks' float16s, with room for each group's trials.

        `largest` is for a type with a scale that all rows share, those of other layers too.
        """
        scale, minimum = cls.usual(grouped(weight, scheme)[..., None], scheme)
        grid = cls(scheme, scale[..., 0], minimum=None if minimum is None else minimum[..., 0])
        if cls.factors is None:
            return grid
        ones = torch.ones_like(grid.scale)

        def unit(values: Tensor, largest: int) -> Tensor:
            blocks = values.view(len(values), -1, grid.sharing).amax(-1)
            return grid.storable(blocks / largest).repeat_interleave(grid.sharing, 1)

        grid = replace(grid, scale=unit(grid.scale.abs(), cls.factors[-1]), factor=ones)
        if grid.minimum is None:
            return grid
        minimum = unit(grid.minimum.clamp(min=0), cls.factors[-1])
        return replace(grid, minimum=minimum, minimum_factor=ones)

    def with_scales(self, wanted: Tensor) -> Self:
        """Return this frame with the nearest scales to `wanted` that it can store."""
        if self.factors is None:
            return replace(self, scale=self.storable(wanted))
        first, last, step = self.factors[0], self.factors[-1], self.factors.step
        factor = ((wanted / self.scale - first) / step).round_().mul_(step).add_(first)
        factor = factor.clamp_(first, last).masked_fill_(factor == 0, 1)
        return replace(self, scale=self.scale * factor, factor=factor)

    def units(self, groups: Tensor) -> Tensor:
        """Return `groups` in the units of each of these trials: [..., weights, trials * rows]."""
        trials = self.map(lambda field: field.movedim(0, -2)[..., None, :, :].contiguous())
        values = groups[..., None, :]
        if trials.minimum is not None:
            values = values + trials.minimum
        return (values / trials.scale).flatten(-2)

    def best(self, errors: Tensor, *tried: Tensor) -> tuple[Self, list[Tensor]]:
        """Return each row's best of these trials, and that trial's part of each tensor in `tried`.

        `errors` are squared errors, each in the units of its trial.
        """
        count = len(self.scale)
        errors = errors.unflatten(-1, (count, -1)) * self.scale.movedim(0, -2).square()
        winner = errors.min(-2).indices
        grid = self.map(lambda field: field.gather(0, winner[None])[0])
        rows = winner.shape[-1]
        places = (winner * rows + torch.arange(rows, device=winner.device))[..., None, :]
        return grid, [t.gather(-1, places.expand(*t.shape[:-1], rows)) for t in tried]

    @classmethod
    def rows_at_once(cls, columns: int, device: torch.device) -> int:
        return max(1, traits(device).weights_per_search // (columns * cls.trial_count))

    @classmethod
    def quantize(
        cls, weight: Tensor, scheme: Scheme, search: Search, importance: Tensor | None = None
    ) -> tuple[Grid, Tensor]:
        size = group_size(scheme)
        largest = largest_of(weight, search)
        costs = weight.new_ones(weight.shape[1]) if importance is None else importance
        grids: list[Grid] = []
        positions = []
        for rows in weight.split(cls.rows_at_once(size * 4, weight.device)):
            frame = cls.frame(rows, scheme, largest).map(lambda field: field.T)
            best_grids, best_levels = [], []
            groups = rows.T.reshape(-1, size, len(rows))
            group_costs = costs.view(-1, size)
            step = max(1, cls.rows_at_once(size, weight.device) // len(rows))
            for part in (slice(at, at + step) for at in range(0, len(groups), step)):
                trials = frame.map(lambda field, part=part: field[part]).trials(groups[part])  # type: ignore[misc]
                units = trials.units(groups[part])
                levels = trials.nearest_levels(units, group_costs[part])
                errors = group_costs[part, None] @ units.sub_(levels).square_()
                grid, (levels,) = trials.best(errors[:, 0], levels)
                best_grids.append(grid)
                best_levels.append(levels)
            grid = stack(best_grids).map(lambda field: field.T.contiguous())
            levels = torch.cat(best_levels).flatten(0, 1).T
            grids.append(grid)
            positions.append(grid.positions(rows if cls.vector == 1 else grid.values(levels)))
        return stack(grids), torch.cat(positions)

    @classmethod
    def fit(
        cls, weight: Tensor, scheme: Scheme, search: Search, importance: Tensor | None = None
    ) -> Grid:
        return cls.quantize(weight, scheme, search, importance)[0]

    # The interface of a format.

    def values(self, levels: Tensor) -> Tensor:
        return self.over_groups().value_(grouped(levels.clone(), self.scheme)).reshape(levels.shape)

    def locate(self, weights: Tensor) -> Tensor:
        if self.minimum is None:
            return weights / self.scale
        return (weights + self.minimum).div_(self.scale).add_(self.scheme.lo)

    def level_(self, codes: Tensor) -> Tensor:
        return codes if self.minimum is None else codes.sub_(self.scheme.lo)

    def value_(self, levels: Tensor) -> Tensor:
        values = levels.mul_(self.scale)
        return values if self.minimum is None else values.sub_(self.minimum)

    @property
    def sharing(self) -> int:
        return _sharing(self.scheme)

    def stored_scale(self) -> Tensor:
        return self.scale if self.factor is None else (self.scale / self.factor)[:, :: self.sharing]

    def spread(self, stored: Tensor) -> Tensor:
        if self.factor is None:
            return stored
        return stored.repeat_interleave(self.sharing, 1) * self.factor

    def tensors(self) -> dict[str, Tensor]:
        stored = {"scale": self.stored_scale().half()}
        if self.factor is not None:
            stored["factor"] = self.factor.to(torch.int8)
        if self.minimum is not None and self.minimum_factor is not None:
            # Any group but those whose factor is 0 tells the block's float16.
            units = self.minimum / self.minimum_factor.clamp(min=1)
            stored["minimum"] = units.unflatten(1, (-1, self.sharing)).amax(-1).half()
            stored["minimum_factor"] = self.minimum_factor.to(torch.int8)
        elif self.minimum is not None:
            stored["minimum"] = self.minimum.half()
        return stored

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], scheme: Scheme) -> Grid:
        names = "scale", "factor", "minimum", "minimum_factor"
        fields = {name: tensors[name].float() for name in names if name in tensors}
        for name, factor in (names[:2], names[2:]):
            if factor in fields:
                fields[name] = fields[name].repeat_interleave(_sharing(scheme), 1) * fields[factor]
        return cls(scheme, **fields)

    def ggml(self, codes: Tensor) -> Tensor:
        name = self.scheme.type or ""
        unsigned = (codes.reshape(-1, TYPES[name].block).int() - self.scheme.lo).to(torch.uint8)
        return torch.cat(self.fields_of_block(unsigned), 1).view(len(codes), -1)

    def by_block(self) -> dict[str, Tensor]:
        """Return `tensors` as [blocks, n]: the float16s as bytes, and the factors as integers."""
        return {
            name: tensor.reshape(-1, 1).view(torch.uint8)
            if tensor.is_floating_point()
            else tensor.reshape(-1, self.sharing).int()
            for name, tensor in self.tensors().items()
        }


def group_size(scheme: Scheme) -> int:
    assert isinstance(scheme.group_size, int)
    return scheme.group_size


def largest_of(weight: Tensor, search: Search) -> float:
    return search.largest or float(torch.linalg.vector_norm(weight, torch.inf))


def _sharing(scheme: Scheme) -> int:
    """Return the number of groups in a block."""
    return TYPES[scheme.type or ""].block // group_size(scheme)


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def by_trial(values: tuple[float, ...], like: Tensor) -> Tensor:
    """Return `values` along a new first axis, to broadcast with the field `like`."""
    return constant(values, like.device).view(-1, *[1] * like.ndim)


def spaced(first: float, last: float, count: int) -> tuple[float, ...]:
    return tuple(first + (last - first) * index / (count - 1) for index in range(count))
