"""GPTQ (Frantar et al. 2022), with the scales fixed beforehand.

It is written in the equivalent form of Chee et al. 2023 (LDLQ), which inverts nothing. With
H = RRᵀ and R upper triangular, column k is rounded from w_k + Σ_{j<k} (w_j - ŵ_j) · R_jk / R_kk.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bitfold.core.batched import (
    Members,
    add_product_,
    add_rows_,
    by_member,
    columns_in,
    diagonal,
    from_columns,
    submatrix,
    take_rows,
)
from bitfold.core.replay import replayed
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
    retries: int  # how often a damping had to be raised

    def of(self, members: Members) -> "Feedback":
        parts = self.order[members], self.weights[members], self.variances[members]
        return Feedback(*parts, self.retries)


def factorize(hessian: Tensor, damping: float, order: Tensor | None = None) -> Feedback:
    """Factor H, or each of a batch, raising its damping until that succeeds."""
    if order is None:
        order = diagonal(hessian).argsort(descending=True, stable=True)
    # Factoring H back to front gives H = RRᵀ with R upper.
    backwards = order.flip(-1)
    level = diagonal(hessian).mean(-1, keepdim=True)
    level, dampings, retries = level.where(level != 0, 1.0), torch.full_like(level, damping), 0
    for _ in range(RETRIES):
        lower = submatrix(hessian, backwards).mT  # column-major, to be factored in place
        diagonal(lower).addcmul_(dampings, level)
        status = torch.zeros(order.shape[:-1], dtype=torch.int32, device=hessian.device)
        torch.linalg.cholesky_ex(lower, out=(lower, status))
        pivots = diagonal(lower).clone()
        failed = (status != 0) | ~lower.div_(pivots[..., None, :]).sum((-2, -1)).isfinite()
        if not (failures := int(failed.sum())):
            variances = pivots.square().gather(-1, backwards.argsort())
            return Feedback(order, lower.mT.flip(-2, -1).contiguous(), variances, retries)
        if not hessian.isfinite().all():
            raise BitfoldError("the calibration inputs are not finite: the model overflows on them")
        dampings = (10 * dampings).clamp_(min=1e-4).where(failed[..., None], dampings)
        retries += failures
    raise BitfoldError("GPTQ's Hessian cannot be factored at any damping; use rtn instead")


def compensate(weights: list[Tensor], grids: list[Grid], feedback: Feedback) -> list[Tensor]:
    """Run GPTQ, and return each matrix's positions just before their rounding.

    The matrices share an input and a scheme, so they are solved as one.
    """
    heights, order = [len(weight) for weight in weights], feedback.order
    columns, width = columns_in(order, torch.cat(weights)), order.shape[-1]
    by_group = stack(grids, heights).map(lambda f: by_member(order.shape[:-1], f).contiguous())
    groups = order // (width // by_group.scale.shape[-2])

    errors, round_block = torch.empty_like(columns), replayed(_round_block, columns.device)
    with torch.inference_mode():
        for start in range(0, width, COLUMNS_PER_BLOCK):
            block = slice(start, start + COLUMNS_PER_BLOCK)
            originals, passed = columns[..., block, :], feedback.weights[..., block, :]
            moving = add_product_(originals.clone(), passed[..., :start], errors[..., :start, :])
            grid = by_group.map(partial(take_rows, order=groups[..., block]))
            rounded = round_block(originals, moving, passed[..., block], grid)
            columns[..., block, :], errors[..., block, :] = rounded

    del errors
    moved = from_columns(order, columns).split(heights)
    return [grid.positions(matrix) for grid, matrix in zip(grids, moved, strict=True)]


def _round_block(
    originals: Tensor, moving: Tensor, passed: Tensor, grid: Grid
) -> tuple[Tensor, Tensor]:
    """Round [..., columns, rows] in turn. Return each column as it was rounded, and its errors."""
    errors = torch.zeros_like(moving)
    views = (t.unbind(-2) for t in (moving, originals, passed, errors))
    for column, original, from_earlier, error, own in zip(*views, grid.unbind(-2), strict=True):
        add_rows_(column, from_earlier, errors)
        position = own.locate(column)
        code = round_to_codes(position, own.scheme, out=position)
        torch.sub(original, own.value_(own.level_(code)), out=error)
    return moving, errors


def importance(costs: Tensor) -> Tensor:
    """Turn the cost of an error in each column into the weights of a search for scales."""
    return costs / costs.mean(-1, keepdim=True).clamp(min=1e-30) + 1e-6
