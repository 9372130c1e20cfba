"""GPTQ for ggml's types and FP4: a group at a time, with its scale chosen by trial.

Scales that are fixed beforehand suit weights that the feedback has since moved. Here each of a
group's trial scales goes through the feedback, and the one with the least true error is kept.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from bitfold.core.batched import (
    Members,
    add_product_,
    add_rows_,
    chunks,
    columns_in,
    diagonal,
    from_columns,
    sum_rows,
)
from bitfold.core.gptq import Feedback, factorize
from bitfold.core.replay import replayed
from bitfold.formats.blocks import Blocks, group_size, largest_of
from bitfold.formats.grid import Grid, format_of, stack
from bitfold.formats.scheme import Scheme, Search

PANEL = 8  # weights of a group that meet the earlier ones in one product; a codebook's vector
# More rows keep a GPU busy as it is, and a graph would hold on to the memory of their trials.
MOST_ROWS_REPLAYED = 1 << 14


def blocks_of(scheme: Scheme) -> type[Blocks]:
    kind = format_of(scheme)
    assert issubclass(kind, Blocks)
    return kind


@dataclass(frozen=True)
class GroupFeedback:
    """H as a block LDL. All but `columns` are by group, in the order of rounding."""

    columns: Feedback
    between: Tensor  # how the errors of earlier groups move a group's weights, [size, columns]
    within: Tensor  # how a group's weights miss their targets, from what each rounding left over
    costs: Tensor  # of a square of what a rounding leaves over

    def of(self, members: Members) -> "GroupFeedback":
        parts = self.between[members], self.within[members], self.costs[members]
        return GroupFeedback(self.columns.of(members), *parts)


def group_order(costs: Tensor, *sizes: int) -> Tensor:
    """Order the columns in groups of each size, costliest first. The smallest keep their order."""
    order = torch.arange(costs.numel(), device=costs.device).view(-1, costs.shape[-1])
    for size in sizes:
        parts = order.view(len(order), -1, size)
        ranks = costs.flatten()[parts].sum(-1).argsort(descending=True, stable=True)
        order = parts.gather(1, ranks[..., None].expand_as(parts)).flatten(0, 1)
    return order.view(costs.shape) % costs.shape[-1]


def factorize_groups(hessian: Tensor, damping: float, scheme: Scheme) -> GroupFeedback:
    size, vector = group_size(scheme), blocks_of(scheme).vector
    columns = factorize(hessian, damping, group_order(diagonal(hessian), size, vector))
    between, blocks = _by_block(columns.weights, size)
    steps, vectors = _by_block(blocks, vector)
    identity = torch.eye(size, device=hessian.device)
    within = solve_triangular(steps.flatten(-3, -2), identity, upper=False, unitriangular=True)
    variances = columns.variances.gather(-1, columns.order).view(*vectors.shape[:-2], 1, vector)
    costs = (variances @ vectors.square()).view(within.shape[:-1])
    return GroupFeedback(columns, between, within.contiguous(), costs)


def _by_block(lower: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return bands of rows, each divided by its block on the diagonal, and those blocks."""
    bands = lower.unflatten(-2, (-1, size))
    blocks = bands.unflatten(-1, (-1, size)).diagonal(dim1=-4, dim2=-2).movedim(-1, -3)
    return solve_triangular(blocks, bands, upper=False).contiguous(), blocks.contiguous()


def solve_groups(
    weight: Tensor, scheme: Scheme, feedback: GroupFeedback, search: Search
) -> tuple[Grid, Tensor]:
    """Return the grid, and the positions just before their rounding."""
    limit = 2 * blocks_of(scheme).rows_at_once(group_size(scheme), weight.device)
    largest, grids, positions = largest_of(weight, search), [], torch.empty_like(weight)
    for rows, members in chunks(len(weight), feedback.columns.weights, limit):
        grid, positions[rows] = _solve(weight[rows], scheme, feedback.of(members), largest)
        grids.append(grid)
    return stack(grids), positions


def _solve(
    weight: Tensor, scheme: Scheme, feedback: GroupFeedback, largest: float
) -> tuple[Grid, Tensor]:
    kind, order, size = blocks_of(scheme), feedback.columns.order, group_size(scheme)
    columns, groups = columns_in(order, weight), order[..., ::size] // size
    errors, grids, is_small = torch.empty_like(columns), [], len(weight) <= MOST_ROWS_REPLAYED
    round_group = replayed(_round_group, weight.device) if is_small else _round_group
    by_group = zip(
        kind.frame(weight, scheme, largest).map(partial(columns_in, groups)).unbind(-2),
        *(t.unbind(-3) for t in (feedback.between, feedback.within)),
        feedback.costs.unbind(-2),
        *(t.split(size, -2) for t in (columns, errors)),
        strict=True,
    )
    with torch.inference_mode():
        for index, (frame, between, within, costs, current, error) in enumerate(by_group):
            start = index * size
            target = add_product_(current.clone(), between[..., :start], errors[..., :start, :])
            grid, values, placed = round_group(frame, target, within, costs)
            torch.sub(current, values, out=error)
            current.copy_(placed)
            grids.append(grid.map(lambda field: field.view(1, -1)))
    grid = stack(grids).map(lambda field: field.unflatten(1, (*order.shape[:-1], -1)))
    grid = grid.map(lambda field: from_columns(groups, field.movedim(0, -2)))
    return grid, grid.positions(from_columns(order, columns))


def _round_group(
    frame: Blocks, target: Tensor, within: Tensor, costs: Tensor
) -> tuple[Blocks, Tensor, Tensor]:
    """Return a group's best grid, its values on that, and those just before their rounding."""
    trials = frame.trials(target)
    left = _round_in_turn(trials, trials.units(target), within, costs)
    grid, (left,) = trials.best(sum_rows(costs, left.square()), left)
    values = add_product_(target, within, left.mul_(grid.scale[..., None, :]), alpha=-1)
    return grid, values, left.add_(values) if frame.vector == 1 else values


def _round_in_turn(trials: Blocks, units: Tensor, within: Tensor, costs: Tensor) -> Tensor:
    """Overwrite [..., weights, n] values with what their rounding leaves over."""
    for start in range(0, units.shape[-2], PANEL):
        rows = slice(start, start + PANEL)
        panel, passed = units[..., rows, :], within[..., rows, :]
        add_product_(panel, passed[..., :start], units[..., :start, :], alpha=-1)
        if trials.vector > 1:
            panel -= trials.nearest_levels(panel, costs[..., rows])
            continue
        steps = zip(panel.unbind(-2), passed[..., rows].unbind(-2), strict=True)
        for index, (values, weights) in enumerate(steps):
            if index:
                add_rows_(values, weights[..., :index], panel[..., :index, :], alpha=-1)
            values -= trials.nearest_levels(values, costs)
    return units
