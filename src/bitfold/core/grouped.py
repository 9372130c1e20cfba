"""GPTQ for ggml's types and FP4: a group at a time, with its scale chosen by trial.

Scales that are fixed beforehand suit weights that the feedback has since moved. Here each of a
group's trial scales goes through the feedback, and the one with the least true error is kept.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from bitfold.core.gptq import Feedback, factorize
from bitfold.formats.blocks import Blocks, group_size, largest_of
from bitfold.formats.grid import Grid, format_of, stack
from bitfold.formats.scheme import Scheme, Search

PANEL = 8  # weights of a group that meet the earlier ones in one product; a codebook's vector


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


def group_order(costs: Tensor, *sizes: int) -> Tensor:
    """Order the columns in groups of each size, costliest first. The smallest keep their order."""
    order = torch.arange(len(costs), device=costs.device)[None]
    for size in sizes:
        parts = order.view(len(order), -1, size)
        ranks = costs[parts].sum(-1).argsort(descending=True, stable=True)
        order = parts.gather(1, ranks[..., None].expand_as(parts)).flatten(0, 1)
    return order.flatten()


def factorize_groups(hessian: Tensor, damping: float, scheme: Scheme) -> GroupFeedback:
    size, vector = group_size(scheme), blocks_of(scheme).vector
    columns = factorize(hessian, damping, group_order(hessian.diagonal(), size, vector))
    between, diagonal = _by_block(columns.weights, size)
    steps, vectors = _by_block(diagonal, vector)
    identity = torch.eye(size, device=hessian.device)
    within = solve_triangular(steps.flatten(1, 2), identity, upper=False, unitriangular=True)
    costs = columns.variances[columns.order].view(*vectors.shape[:2], 1, vector) @ vectors.square()
    return GroupFeedback(columns, between, within.contiguous(), costs.view(-1, size))


def _by_block(lower: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return bands of rows, each divided by its block on the diagonal, and those blocks."""
    bands = lower.unflatten(-2, (-1, size))
    diagonal = bands.unflatten(-1, (-1, size)).diagonal(dim1=-4, dim2=-2).movedim(-1, -3)
    return solve_triangular(diagonal, bands, upper=False).contiguous(), diagonal.contiguous()


def solve_groups(
    weight: Tensor, scheme: Scheme, feedback: GroupFeedback, search: Search
) -> tuple[Grid, Tensor]:
    """Return the grid, and the positions just before their rounding."""
    limit = 2 * blocks_of(scheme).rows_at_once(feedback.costs.shape[1], weight.device)
    parts = weight.tensor_split(-(-len(weight) // limit))
    largest = largest_of(weight, search)
    grids, positions = zip(
        *(_solve(rows, scheme, feedback, largest) for rows in parts), strict=True
    )
    return stack(list(grids)), torch.cat(positions)


def _solve(
    weight: Tensor, scheme: Scheme, feedback: GroupFeedback, largest: float
) -> tuple[Grid, Tensor]:
    kind, order, size = blocks_of(scheme), feedback.columns.order, feedback.costs.shape[1]
    frame = kind.frame(weight, scheme, largest).map(lambda field: field.T.contiguous())
    columns, groups = weight.T[order].contiguous(), order[::size] // size
    errors, grids = torch.empty_like(columns), []
    with torch.inference_mode():
        for index, group in enumerate(groups.tolist()):
            start, current = index * size, slice(index * size, (index + 1) * size)
            target = columns[current].addmm(feedback.between[index, :, :start], errors[:start])
            trials = frame.rows(group).trials(target)
            within, costs = feedback.within[index], feedback.costs[index]
            left = _round_in_turn(trials, trials.units(target), within, costs)
            grid, (left,) = trials.best(costs @ left.square(), left)
            values = target.addmm_(within, left.mul_(grid.scale), alpha=-1)
            torch.sub(columns[current], values, out=errors[current])
            columns[current] = values.add_(left) if kind.vector == 1 else values
            grids.append(grid.map(lambda field: field[None]))
    grid = stack(grids).map(lambda field: field[groups.argsort()].T.contiguous())
    return grid, grid.positions(columns[order.argsort()].T.contiguous())


def _round_in_turn(trials: Blocks, units: Tensor, within: Tensor, costs: Tensor) -> Tensor:
    """Overwrite [weights, n] values with what their rounding leaves over."""
    for start in range(0, len(units), PANEL):
        rows = slice(start, start + PANEL)
        panel = units[rows].addmm_(within[rows, :start], units[:start], alpha=-1)
        if trials.vector > 1:
            panel -= trials.nearest_levels(panel, costs[rows])
            continue
        for index, (values, weights) in enumerate(zip(panel, within[rows, rows], strict=True)):
            values.addmv_(panel[:index].T, weights[:index], alpha=-1)
            values -= trials.nearest_levels(values, costs)
    return units
