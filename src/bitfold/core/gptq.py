"""GPTQ (Frantar et al. 2022), with the scales fixed beforehand.

It is written in the equivalent form of Chee et al. 2023 (LDLQ), which inverts nothing. With
H = RRᵀ and R upper triangular, column k is rounded from w_k + Σ_{j<k} (w_j - ŵ_j) · R_jk / R_kk.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitfold.errors import BitfoldError
from bitfold.formats.grid import Grid, round_to_codes, stack

COLUMNS_PER_BLOCK = 64
RETRIES = 8


@dataclass(frozen=True)
class Feedback:
    """How one column's rounding error passes to the later ones."""

    order: Tensor  # of the columns; unless it is given, by falling diag(H)
    weights: Tensor  # R_jk / R_kk at [k, j], in that order
    variances: Tensor  # what a squared error in each column costs, once it is passed on
    retries: int  # how often the damping had to be raised


def factorize(hessian: Tensor, damping: float, order: Tensor | None = None) -> Feedback:
    """Factor H, raising the damping until that succeeds."""
    if not hessian.isfinite().all():
        raise BitfoldError("the calibration inputs are not finite: the model overflows on them")
    if order is None:
        order = hessian.diagonal().argsort(descending=True, stable=True)
    # Factoring H back to front gives H = RRᵀ with R upper.
    backwards = order.flip(0)
    level = float(hessian.diagonal().mean()) or 1.0
    for retries in range(RETRIES):
        lower = hessian[backwards[:, None], backwards].T  # column-major, to be factored in place
        lower.diagonal().add_(damping * level)
        failed = torch.zeros((), dtype=torch.int32, device=hessian.device)
        torch.linalg.cholesky_ex(lower, out=(lower, failed))
        pivots = lower.diagonal().clone()
        if not failed and lower.div_(pivots).isfinite().all():
            variances = pivots.square()[backwards.argsort()]
            return Feedback(order, lower.T.flip(0, 1).contiguous(), variances, retries)
        damping = max(10 * damping, 1e-4)
    raise BitfoldError("GPTQ's Hessian cannot be factored at any damping; use rtn instead")


def compensate(weights: list[Tensor], grids: list[Grid], feedback: Feedback) -> list[Tensor]:
    """Run GPTQ, and return each matrix's positions just before their rounding.

    The matrices share an input and a scheme, so they are solved as one.
    """
    heights, scheme = [len(weight) for weight in weights], grids[0].scheme
    columns = torch.cat(weights).T[feedback.order].contiguous()
    # The loop is bound by the count of calls, so each column's grid is made beforehand.
    by_group = stack(grids, heights).map(lambda field: field.T.contiguous())
    group_grids = [by_group.rows(group) for group in range(len(by_group.scale))]
    groups = feedback.order // (len(columns) // len(group_grids))
    column_grids = [group_grids[group] for group in groups.tolist()]

    errors = torch.zeros_like(columns)
    with torch.inference_mode():
        for start in range(0, len(columns), COLUMNS_PER_BLOCK):
            block = slice(start, start + COLUMNS_PER_BLOCK)
            originals, block_errors = columns[block].clone(), errors[block]
            columns[block].addmm_(feedback.weights[block, :start], errors[:start])
            so_far, within = block_errors.T, feedback.weights[block, block]
            views = columns[block], originals, within, block_errors, column_grids[block]
            for column, original, from_earlier, error, grid in zip(*views, strict=True):
                column.addmv_(so_far, from_earlier)
                position = grid.locate(column)
                code = round_to_codes(position, scheme, out=position)
                torch.sub(original, grid.value_(grid.level_(code)), out=error)

    moved = columns[feedback.order.argsort()].T.contiguous().split(heights)
    return [grid.positions(matrix) for grid, matrix in zip(grids, moved, strict=True)]


def importance(costs: Tensor) -> Tensor:
    """Turn the cost of an error in each column into the weights of a search for scales."""
    return costs / costs.mean().clamp(min=1e-30) + 1e-6
