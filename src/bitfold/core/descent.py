"""Coordinate descent on tr(E H Eᵀ), after GPTQ has rounded a matrix.

GPTQ rounds each weight knowing only the errors before it. With all of them known, some codes are
better at a neighbouring level, as in CDQuant (Nair and Suggala 2024), and the scales can be fitted.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from bitfold.core.batched import chunks, diagonal, for_each_row, times
from bitfold.core.replay import replayed
from bitfold.devices import traits
from bitfold.formats.grid import Grid, grouped, round_to_codes

STILL_MOVING = 0.5  # With fewer of the rows than this, little is left to gain.
SEARCHED_TOGETHER = 32


def descend(weight: Tensor, grid: Grid, positions: Tensor, hessian: Tensor) -> Tensor:
    """Return the positions after each row has repeatedly moved the code that gains most."""
    most = max(1, traits(weight.device).weights_per_descent // weight.shape[1])
    moved, shared = torch.empty_like(positions), grid.scheme.group_size == "tensor"
    for rows, members in chunks(len(weight), hessian, most):
        part = grid if shared else grid.rows(rows)
        moved[rows] = _descend_rows(weight[rows], part, positions[rows], hessian[members])
    return moved


def _descend_rows(weight: Tensor, grid: Grid, positions: Tensor, hessian: Tensor) -> Tensor:
    scheme, codes = grid.scheme, round_to_codes(positions, grid.scheme)
    values = grid.decode(codes)
    slopes = times(weight - values, hessian)
    # A slope changes too little for the neighbour on its other side to pay.
    sides = (grouped(slopes, scheme) * grid.scale[..., None]).sign_().view_as(codes)
    others = round_to_codes(codes.add_(sides), scheme, out=codes)
    steps = grid.decode(others).sub_(values)
    return others.where(_moves(slopes, steps, hessian), positions)


def _moves(slopes: Tensor, steps: Tensor, hessian: Tensor) -> Tensor:
    """Return which of the `steps` to take. A move gains step · slope - step² · H_jj / 2."""
    first, steps, (rows, columns) = steps, steps.clone(), steps.shape
    costs = steps.square().mul_(for_each_row(diagonal(hessian) / -2, rows))
    gains, every = torch.empty_like(steps), traits(steps.device).steps_per_wait
    # torch finds a maximum far faster than its place, so that is sought in one part of a row.
    size = math.gcd(columns, SEARCHED_TOGETHER)
    parts, each = gains.view(rows, size, -1), torch.arange(rows, device=steps.device)
    all_rows = hessian.flatten(0, -2)  # of each member's H, one below the other
    offsets = each // (rows * columns // len(all_rows)) * columns

    def move() -> Tensor:
        """Take some steps, and return how many rows moved in the last one."""
        for _ in range(every):
            torch.addcmul(costs, steps, slopes, out=gains)
            gain, part = parts.amax(1).max(1)
            column = parts[each, :, part].argmax(1) * parts.shape[2] + part
            step = steps[each, column].mul_(moving := gain > 0)
            steps[each, column] -= 2 * step  # It may be taken back.
            moved = torch.index_select(all_rows, 0, offsets + column, out=gains)
            slopes.addcmul_(moved, step[:, None], value=-1)
        return moving.sum()

    moves = replayed(move, steps.device)
    for _ in range(0, columns, every):
        if moves() <= STILL_MOVING * rows:
            break
    return steps != first


def refit(weight: Tensor, grid: Grid, positions: Tensor, hessian: Tensor) -> Grid:
    """With the codes held, give one group after another the scale with the least tr(E H Eᵀ)."""
    scheme, scale = grid.scheme, grid.scale.clone()
    codes = round_to_codes(positions, scheme)
    slopes = times(weight - grid.decode(codes), hessian)
    levels = grid.over_groups().level_(grouped(codes, scheme)).view_as(weight)
    size = weight.shape[1] // scale.shape[1]
    for group in range(scale.shape[1]):
        columns = slice(group * size, (group + 1) * size)
        moved = times(levels[:, columns], hessian[..., columns, columns.start :])
        gain = (levels[:, columns] * slopes[:, columns]).view(len(scale), -1).sum(1)
        cost = (levels[:, columns] * moved[:, :size]).view(len(scale), -1).sum(1)
        before = scale[:, group].clone()
        share = (gain / cost / before).nan_to_num(0.0).clamp(-0.5, 1.0)
        scale[:, group] = grid.storable(before * (1 + share))
        slopes[:, columns.start :].addcmul_(moved, (before - scale[:, group])[:, None])
    return replace(grid, scale=scale)
