"""The interface of a weight format. Solvers, training, checkpoints and exports know no other.

A *code* is an integer from `scheme.lo` to `scheme.hi`, and its *level* is its value in units of
the scale. A *position* is a weight's place among the codes: rounding it gives the nearest one.
Matrices are [out, in].
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Self, TypeVar

import torch
from torch import Tensor

from bitfold.formats.scheme import TYPES, Scheme, Search

LARGEST_SCALE = 65504.0


def round_to_codes(positions: Tensor, scheme: Scheme, out: Tensor | None = None) -> Tensor:
    """Round positions to codes. Training, fusing and PTQ all round here; exports never round."""
    return torch.round(positions, out=out).clamp_(scheme.lo, scheme.hi)


def grouped(matrix: Tensor, scheme: Scheme) -> Tensor:
    """View a matrix as [scale rows, scale columns, the weights that share the scale]."""
    return matrix.reshape(*scheme.scale_shape(*matrix.shape), -1)


@dataclass(frozen=True)
class Grid(ABC):
    """A format, fitted to one matrix. Each tensor field has one entry a group."""

    scheme: Scheme
    scale: Tensor  # float32, holding what the format can store; it may be negative

    # What a format defines. `locate`, `level_`, `value_` and `spacing` are elementwise: they
    # broadcast their argument with the fields.

    @classmethod
    @abstractmethod
    def fit(
        cls, weight: Tensor, scheme: Scheme, search: Search, importance: Tensor | None = None
    ) -> "Grid":
        """Choose the scales. `importance` weighs each column's squared error."""

    @classmethod
    def quantize(
        cls, weight: Tensor, scheme: Scheme, search: Search, importance: Tensor | None = None
    ) -> tuple["Grid", Tensor]:
        """Return the fitted grid, and the positions whose rounding has the least error."""
        grid = cls.fit(weight, scheme, search, importance)
        return grid, grid.positions(weight)

    @abstractmethod
    def locate(self, weights: Tensor) -> Tensor:
        """Return the weights' positions, as a new tensor with the same bits on every device."""

    @abstractmethod
    def level_(self, codes: Tensor) -> Tensor:
        """Return the levels of float32 codes, which may be overwritten."""

    def value_(self, levels: Tensor) -> Tensor:
        """Turn levels into weights, in place. float32 must hold the weights exactly."""
        return levels.mul_(self.scale)

    def spacing(self, positions: Tensor) -> Tensor | None:
        """Return how fast the level grows with each position, or None if that is always 1."""
        return None

    def stored_scale(self) -> Tensor:
        """Return the floats behind the scales, which are what trains. Groups may share one."""
        return self.scale

    def spread(self, stored: Tensor) -> Tensor:
        """Return each group's scale, from floats such as those of `stored_scale`."""
        return stored

    def storable(self, scale: Tensor) -> Tensor:
        """Round the floats of `stored_scale` to the nearest that the format can store, never 0."""
        return scale.abs().clamp(2.0**-24, LARGEST_SCALE).half().float().copysign(scale)

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields as a checkpoint stores them."""
        return {"scale": self.scale.half()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], scheme: Scheme) -> "Grid":
        return cls(scheme, tensors["scale"].float())

    def ggml(self, codes: Tensor) -> Tensor:
        """Return the matrix as [rows, bytes] of the type `scheme.ggml_type`."""
        raise NotImplementedError

    # What follows from that, for whole matrices.

    def fields(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(t) for name, t in self.fields().items()})  # type: ignore[arg-type]

    def over_groups(self) -> Self:
        """Return this grid shaped so that its elementwise methods take a `grouped` matrix."""
        return self.map(lambda field: field[..., None])

    def positions(self, weight: Tensor) -> Tensor:
        return self.over_groups().locate(grouped(weight, self.scheme)).reshape(weight.shape)

    def decode_(self, codes: Tensor) -> Tensor:
        """Return the weights of a matrix of float32 codes, which may be overwritten."""
        grid = self.over_groups()
        return grid.value_(grid.level_(grouped(codes, self.scheme))).reshape(codes.shape)

    def decode(self, codes: Tensor) -> Tensor:
        return self.decode_(codes.to(torch.float32, copy=True))

    def nearest(self, weight: Tensor) -> Tensor:
        positions = self.positions(weight)
        return self.decode_(round_to_codes(positions, self.scheme, out=positions))

    def rows(self, indices: Tensor | slice | int) -> Self:
        return self.map(lambda field: field[indices])

    def unbind(self, dim: int) -> list[Self]:
        """Return the grid at each index of an axis of the fields."""
        fields, kind = self.fields(), type(self)
        # The solvers' loops are bound by the count of calls, and `replace` is a slow one.
        parts = zip(*(field.unbind(dim) for field in fields.values()), strict=True)
        return [kind(**vars(self) | dict(zip(fields, part, strict=True))) for part in parts]

    def to(self, device: torch.device | str) -> Self:
        return self.map(lambda field: field.to(device))


G = TypeVar("G", bound=Grid)


def stack(grids: list[G], heights: list[int] | None = None) -> G:
    """Join the grids of matrices that lie one below the other.

    `heights` has each matrix's number of rows. A scale for a whole matrix is repeated that often.
    """
    pairs = list(zip(grids, heights or [-1] * len(grids), strict=True))
    fields = {
        name: torch.cat([grid.fields()[name].expand(height, -1) for grid, height in pairs])
        for name in grids[0].fields()
    }
    return replace(grids[0], **fields)  # type: ignore[arg-type]


def least_error(
    weight: Tensor, candidates: Iterable[G], power: float, importance: Tensor | None = None
) -> G:
    """Return a grid in which each group takes the candidate with the least error."""
    grids = list(candidates)
    errors = []
    for grid in grids:
        error = grid.nearest(weight).sub_(weight)
        error = error.square_() if power == 2 else error.abs_().pow_(power)
        if importance is not None:
            error *= importance
        errors.append(grouped(error, grid.scheme).sum(-1))
    winner = torch.stack(errors, -1).argmin(-1, keepdim=True)
    fields = {
        name: torch.stack([grid.fields()[name] for grid in grids], -1).gather(-1, winner)[..., 0]
        for name in grids[0].fields()
    }
    return replace(grids[0], **fields)  # type: ignore[arg-type]


def format_of(scheme: Scheme) -> type[Grid]:
    module, _, name = (TYPES[scheme.type].grid if scheme.type else "uniform.Uniform").partition(".")
    grid_class: type[Grid] = getattr(import_module(f"{__package__}.{module}"), name)
    return grid_class


def fit(weight: Tensor, scheme: Scheme, search: Search, importance: Tensor | None = None) -> Grid:
    return format_of(scheme).fit(weight, scheme, search, importance)


def quantize(
    weight: Tensor, scheme: Scheme, search: Search, importance: Tensor | None = None
) -> tuple[Grid, Tensor]:
    return format_of(scheme).quantize(weight, scheme, search, importance)
