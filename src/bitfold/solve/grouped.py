"""GPTQ for ggml's types: a group at a time, with its scale chosen by trial.

Scales that are fixed beforehand suit weights that the feedback has since moved. Here each of a
group's trial scales goes through the feedback, and the one with the least true error is kept.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from bitfold.formats.blocks import Blocks
from bitfold.formats.grid import Grid, format_of, stack
from bitfold.formats.scheme import TYPES, Scheme
from bitfold.solve.gptq import Feedback, factorize


def blocks_of(scheme: Scheme) -> type[Blocks]:
    found = format_of(scheme)
    assert issubclass(found, Blocks)
    return found


@dataclass(frozen=True)
class GroupFeedback:
    """H as a block LDL. All but `columns` are by group, in the order of rounding."""

    columns: Feedback
    between: Tensor  # how the errors of earlier groups move a group's weights, [size, columns]
    within: Tensor  # and those of the group's earlier vectors, [size, size]
    costs: Tensor  # of a squared error in each weight, given the rest of its vector
    roots: Tensor  # A group's errors e cost ‖roots @ e‖².


def group_order(costs: Tensor, *sizes: int) -> Tensor:
    """The dearest first at each size, and within the last size as they stand."""
    order = torch.arange(len(costs), device=costs.device)[None]
    for size in sizes:
        parts = order.view(len(order), -1, size)
        ranks = costs[parts].sum(-1).argsort(descending=True, stable=True)
        order = parts.gather(1, ranks[..., None].expand_as(parts)).flatten(0, 1)
    return order.flatten()


def factorize_groups(hessian: Tensor, damping: float, scheme: Scheme) -> GroupFeedback:
    size, vector = TYPES[scheme.type or ""].group_size, blocks_of(scheme).vector
    columns = factorize(hessian, damping, group_order(hessian.diagonal(), size, vector))
    between, own = _by_block(columns.weights, size)
    roots = columns.variances[columns.order].sqrt().view(-1, size, 1) * own
    within, _ = _by_block(own, vector)
    vectors = _by_block(roots, vector)[1]
    costs = vectors.square().sum(-2).view(-1, size)
    return GroupFeedback(columns, between, within.flatten(1, 2), costs, roots)


def _by_block(lower: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Bands of rows, each divided by its block on the diagonal; and those blocks."""
    bands = lower.unflatten(-2, (-1, size))
    own = bands.unflatten(-1, (-1, size)).diagonal(dim1=-4, dim2=-2).movedim(-1, -3)
    return solve_triangular(own, bands, upper=False).contiguous(), own.contiguous()


def solve_groups(weight: Tensor, scheme: Scheme, feedback: GroupFeedback) -> tuple[Grid, Tensor]:
    """The grid, and the positions just before their rounding."""
    limit = 2 * blocks_of(scheme).rows_at_once(feedback.costs.shape[1], weight.device)
    parts = weight.tensor_split(-(-len(weight) // limit))
    grids, positions = zip(*(_solve(rows, scheme, feedback) for rows in parts), strict=True)
    return stack(list(grids)), torch.cat(positions)


def _solve(weight: Tensor, scheme: Scheme, feedback: GroupFeedback) -> tuple[Grid, Tensor]:
    kind, order, size = blocks_of(scheme), feedback.columns.order, feedback.costs.shape[1]
    frame = kind.frame(weight, scheme).map(lambda field: field.T.contiguous())
    columns, groups = weight.T[order].contiguous(), order[::size] // size
    errors, grids = torch.empty_like(columns), []
    with torch.inference_mode():
        for index, group in enumerate(groups.tolist()):
            start, own = index * size, slice(index * size, (index + 1) * size)
            target = columns[own].addmm(feedback.between[index, :, :start], errors[:start])
            trials = frame.rows(group).trials(target)
            within = feedback.within[index]
            missed = _round_in_turn(trials, trials.units(target), within, feedback.costs[index])
            cost = (feedback.roots[index] @ missed).square_().sum(0)
            grid, (missed,) = trials.best(cost, missed)
            values = target.sub_(missed.mul_(grid.scale))
            torch.sub(columns[own], values, out=errors[own])
            columns[own] = values.addmm_(within, missed) if kind.vector == 1 else values
            grids.append(grid.map(lambda field: field[None]))
    grid = stack(grids).map(lambda field: field[groups.argsort()].T.contiguous())
    return grid, grid.positions(columns[order.argsort()].T.contiguous())


def _round_in_turn(trials: Blocks, units: Tensor, within: Tensor, costs: Tensor) -> Tensor:
    """Overwrites [weights, n] values with what their rounding leaves over."""
    vector = trials.vector
    views = units.split(vector), within.split(vector), costs.split(vector)
    for index, (values, weights, own) in enumerate(zip(*views, strict=True)):
        start = index * vector
        values -= trials.nearest_(values.addmm(weights[:, :start], units[:start]), own)
    return units
