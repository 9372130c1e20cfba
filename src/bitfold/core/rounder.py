"""Rounding matrices that share an input, by whichever form of GPTQ their format takes."""

from collections.abc import Callable

import torch
from torch import Tensor

from bitfold.core.batched import diagonal, for_each_row
from bitfold.core.descent import descend, refit
from bitfold.core.gptq import Feedback, compensate, factorize, importance
from bitfold.core.grouped import GroupFeedback, blocks_of, factorize_groups, solve_groups
from bitfold.formats.grid import Grid, fit, stack
from bitfold.formats.scheme import Scheme, Search

Placed = tuple[Grid, Tensor]  # a grid, and the weights' positions on it just before rounding
Solved = dict[str, Placed]

LARGEST_WHOLE = 1 << 27  # weights. The solver takes several copies of those that it has in hand.


class Rounder:
    """Rounds matrices under one H, which it factors once for each order of the columns.

    The search for a uniform grid's scales weighs each column by H's diagonal. If `guided`, it uses
    the column's variance instead, and a descent on the codes and the scales follows.

    With a batch of Hessians, the matrices are those of each member in turn.
    """

    def __init__(self, hessian: Tensor, damping: float, search: Search, guided: bool) -> None:
        self._hessian, self._damping, self._search, self._guided = hessian, damping, search, guided
        self._by_column: Feedback | None = None
        self._by_group: dict[object, GroupFeedback] = {}

    def _groups(self, scheme: Scheme) -> GroupFeedback:
        if (key := (scheme.group_size, blocks_of(scheme).vector)) not in self._by_group:
            self._by_group[key] = factorize_groups(self._hessian, self._damping, scheme)
        return self._by_group[key]

    def feedback(self, scheme: Scheme) -> Feedback:
        if scheme.in_blocks:
            return self._groups(scheme).columns
        self._by_column = self._by_column or factorize(self._hessian, self._damping)
        return self._by_column

    @property
    def retries(self) -> int:
        used = [self._by_column, *(groups.columns for groups in self._by_group.values())]
        return max((feedback.retries for feedback in used if feedback), default=0)

    def solve(self, matrices: list[Tensor], scheme: Scheme) -> list[Placed]:
        if self._hessian.ndim == 3:
            ((grid, positions),) = self._solve([torch.cat(matrices)], scheme)
            # One move to the host, since each makes it wait.
            return split(grid.to("cpu"), positions.cpu(), list(map(len, matrices)))
        if len(matrices) == 1:
            return [by_rows(matrices[0], scheme, lambda rows: self._solve([rows], scheme)[0])]
        return self._solve(matrices, scheme)

    def _solve(self, matrices: list[Tensor], scheme: Scheme) -> list[Placed]:
        results = self._in_turn(matrices, scheme)
        if not self._guided:
            return results
        return [self._improved(m, *placed) for m, placed in zip(matrices, results, strict=True)]

    def _in_turn(self, matrices: list[Tensor], scheme: Scheme) -> list[Placed]:
        if scheme.in_blocks:
            stacked = torch.cat(matrices)
            grid, positions = solve_groups(stacked, scheme, self._groups(scheme), self._search)
            return split(grid, positions, list(map(len, matrices)))
        feedback = self.feedback(scheme)
        costs = importance(feedback.variances if self._guided else diagonal(self._hessian))
        grids = [fit(m, scheme, self._search, for_each_row(costs, len(m))) for m in matrices]
        return list(zip(grids, compensate(matrices, grids, feedback), strict=True))

    def _improved(self, matrix: Tensor, grid: Grid, positions: Tensor) -> Placed:
        scheme = grid.scheme
        # A codebook's weights cannot move alone, and at 8 bits there is no error worth the time.
        if not scheme.has_codebook and scheme.width < 8:
            positions = descend(matrix, grid, positions, self._hessian)
        if scheme.has_free_scales:
            grid = refit(matrix, grid, positions, self._hessian)
        return grid, positions


def by_rows(matrix: Tensor, scheme: Scheme, place: Callable[[Tensor], Placed]) -> Placed:
    """Place a huge matrix, such as a head, a part at a time. Its rows are independent."""
    if matrix.numel() <= LARGEST_WHOLE or scheme.group_size == "tensor":
        return place(matrix)
    step, grids, positions = LARGEST_WHOLE // 4 // matrix.shape[1], [], torch.empty_like(matrix)
    for rows in (slice(start, start + step) for start in range(0, len(matrix), step)):
        grid, positions[rows] = place(matrix[rows])
        grids.append(grid)
    return stack(grids), positions


def split(grid: Grid, positions: Tensor, heights: list[int]) -> list[Placed]:
    if len(heights) == 1:
        return [(grid, positions)]
    parts = torch.arange(len(positions), device=positions.device).split(heights)
    return [(grid.rows(rows), positions[rows]) for rows in parts]


def by_scheme(schemes: dict[str, Scheme]) -> dict[Scheme, list[str]]:
    layers: dict[Scheme, list[str]] = {}
    for name, scheme in schemes.items():
        layers.setdefault(scheme, []).append(name)
    return layers


def gptq(weights: dict[str, Tensor], schemes: dict[str, Scheme], rounder: Rounder) -> Solved:
    solved: Solved = {}
    for scheme, names in by_scheme(schemes).items():
        solved.update(zip(names, rounder.solve([weights[n] for n in names], scheme), strict=True))
    return solved
